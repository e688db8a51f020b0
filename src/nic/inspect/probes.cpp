#include "nic/inspect/probes.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <new>

#include "nic/base/explain.hpp"
#include "nic/base/system.hpp"
#include "nic/base/threads.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint64_t timeout_ns = 2'000'000'000;
constexpr long tick_ns = 20'000'000;
constexpr std::array crashes{SIGABRT, SIGSEGV};

struct Held {
    Line line;
    Probe probe;
    bool is_due;  // An attempt of a shape that has not turned out to be a probe.
    std::uint64_t since_ns;
};

struct State {
    State* parents = nullptr;  // So that no leak checker reports it.
    std::mutex mutex;
    std::array<Held, 4> held;  // The newest are kept.
    std::atomic<std::size_t> count{0};
    std::array<std::uint64_t, 32> excused_shapes{};  // A search may well end with a refusal.
    std::size_t next_excused = 0;
    bool has_waiter = false;
};

std::atomic<State*>& current_state() noexcept {
    static State first;
    static std::atomic<State*> current = &first;
    return current;
}

State& state() noexcept { return *current_state(); }

// Another thread may have been using the parent's.
void start_afresh_in_child() noexcept {
    if (auto* fresh = new (std::nothrow) State{.parents = &state()}) {
        current_state() = fresh;
    } else {
        new (&state()) State{};
    }
}

// Takes no lock, and lets the signal have its usual effect.
void on_crash(int signal) {
    for (std::size_t i = 0, count = state().count.exchange(0); i < count; ++i) warn("{}", state().held[i].line.view());
    std::signal(signal, SIG_DFL);
    raise(signal);
}

// A handler of the program's is left alone.
void replace_crash_handlers(void (*from)(int), void (*to)(int)) noexcept {
    for (const int signal : crashes) {
        struct sigaction now {};
        if (sigaction(signal, nullptr, &now) == 0 && now.sa_handler == from) std::signal(signal, to);
    }
}

// False if nothing is left that time will make due.
template <class Predicate>
bool print_where(Predicate chosen) noexcept {
    State& all = state();
    const auto end = std::remove_if(all.held.begin(), all.held.begin() + all.count, [&](const Held& held) {
        if (chosen(held)) remark("{}", held.line.view());
        return chosen(held);
    });
    all.count = end - all.held.begin();
    return std::any_of(all.held.begin(), end, [](const Held& held) { return held.is_due; });
}

void on_exit_with(int status, void* /*unused*/) {
    const std::unique_lock guard(state().mutex, std::try_to_lock);
    if (guard) print_where([status](const Held& held) { return status != 0 || held.is_due; });
}

void* wait_out(void* /*unused*/) {
    for (;;) {
        sleep_ns(tick_ns);
        const std::lock_guard guard(state().mutex);
        const std::uint64_t now = now_ns();
        state().has_waiter =
            print_where([now](const Held& held) { return held.is_due && now - held.since_ns > timeout_ns; });
        if (!state().has_waiter) return nullptr;
    }
}

}  // namespace

void hold_explanation(Probe probe, std::string_view line) noexcept {
    State& all = state();
    [[maybe_unused]] static const int once =
        on_exit(on_exit_with, nullptr) | pthread_atfork(nullptr, nullptr, start_afresh_in_child);
    const std::lock_guard guard(all.mutex);
    if (all.count == all.held.size()) {
        if (all.held.front().is_due && probe == Probe::question) return;
        std::shift_left(all.held.begin(), all.held.end(), 1);
        --all.count;
    }
    const bool is_due = probe != Probe::question && std::ranges::count(all.excused_shapes, shape_of(line)) == 0;
    all.held[all.count] = {Line().add("{}", line), probe, is_due, now_ns()};
    ++all.count;
    replace_crash_handlers(SIG_DFL, on_crash);
    if (is_due && !all.has_waiter) all.has_waiter = start_passing_thread(wait_out, nullptr);
}

void excuse_probes() noexcept {
    State& all = state();
    if (all.count == 0) return;
    const std::lock_guard guard(all.mutex);
    for (std::size_t i = 0, count = all.count.exchange(0); i < count; ++i) {
        if (all.held[i].is_due)
            all.excused_shapes[all.next_excused++ % all.excused_shapes.size()] = shape_of(all.held[i].line.view());
    }
    replace_crash_handlers(on_crash, SIG_DFL);
}

void end_surveys() noexcept {
    State& all = state();
    if (all.count == 0) return;
    const std::lock_guard guard(all.mutex);
    for (std::size_t i = 0; i < all.count; ++i) {
        if (all.held[i].probe == Probe::survey) all.held[i].is_due = false;
    }
}

}  // namespace anyverbs::nic
