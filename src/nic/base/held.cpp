#include "nic/base/held.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <new>
#include <span>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/base/supervised.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic {
namespace {

using Recovery = Setback::Recovery;

constexpr std::uint64_t patience_ns = 2'000'000'000;
constexpr std::uint32_t spinning_repeats = 10'000;  // In a second.

thread_local const Routine* current_routine = nullptr;

struct Held {
    Line line;
    std::uint64_t shape;
    Setback setback;
    std::uint64_t since_ns;
    std::uint64_t ticket;  // Of its copy in the run's record, or zero.
    std::uint32_t repeats;
    bool was_spinning;

    [[nodiscard]] bool awaits_recovery() const noexcept { return setback.recovery != Recovery::none; }

    // The supervisor can still show it after a kill, or an _exit().
    void copy_to_run() noexcept {
        if (settings::RunRecord* record = run_record()) ticket = record->held.put(ticket, getpid(), line.view());
    }
    void withdraw_from_run() const noexcept {
        if (ticket != 0) run_record()->held.withdraw(ticket);
    }
};

// One line of each shape, oldest first.
struct Store {
    std::mutex mutex;
    std::array<Held, 6> lines;
    std::atomic<std::size_t> count{0};
    std::array<std::uint64_t, 32> recovered_shapes{};  // A search may well end with a refusal.
    std::size_t next_recovered = 0;

    std::span<Held> all() noexcept { return std::span(lines).first(count); }

    template <class Predicate>
    void remove_if(Predicate chosen) noexcept {
        std::size_t kept = 0;
        for (Held& held : all()) {
            if (chosen(held)) {
                held.withdraw_from_run();
            } else {
                lines[kept++] = held;
            }
        }
        count = kept;
    }

    Held& add() noexcept {
        if (count == lines.size()) {
            const auto idle = std::ranges::find_if_not(lines, &Held::awaits_recovery);
            const std::uint64_t shape = (idle != lines.end() ? *idle : lines.front()).shape;
            remove_if([shape](const Held& held) { return held.shape == shape; });
        }
        return lines[count++] = {};
    }
};

Store only_store;                        // Not a static of a function, whose guard could stay taken in a forked child.
std::atomic<Store*> the_store{nullptr};  // Null until a line has been held.

void on_exit_with(int status, void* /*unused*/) {
    Store& store = *the_store;
    // exit() may come from a signal handler that interrupted the holder.
    const std::unique_lock guard(store.mutex, std::try_to_lock);
    if (status != 0) return print_held();
    if (guard) store.remove_if([](const Held&) { return true; });
}

[[gnu::constructor(101)]] void forget_lines_after_forks() noexcept {
    pthread_atfork(nullptr, nullptr, [] {
        if (Store* store = the_store) new (store) Store{};
    });
}

Store& obtain_store() noexcept {
    if (the_store == nullptr && the_store.exchange(&only_store) == nullptr) on_exit(on_exit_with, nullptr);
    return only_store;
}

// The wait for a recovery must not start again with each try, nor with each other queue pair that has the same trouble.
bool replaces(const Setback& fresh, const Held& held) noexcept {
    if (!held.awaits_recovery()) return true;
    return fresh.qpn == held.setback.qpn && fresh.count != held.setback.count;
}

}  // namespace

Routine::Routine(const Setback& setback) noexcept : setback_(setback), outer_(std::exchange(current_routine, this)) {}

Routine::~Routine() { current_routine = outer_; }

bool Routine::hold(std::string_view line) noexcept {
    if (current_routine == nullptr) return false;
    Setback setback = current_routine->setback_;
    const std::uint64_t shape = shape_of(line);
    Store& store = obtain_store();
    const std::lock_guard guard(store.mutex);
    if (std::ranges::count(store.recovered_shapes, shape) != 0) setback.recovery = Recovery::none;
    const auto found = std::ranges::find(store.all(), shape, &Held::shape);
    Held& held = found != store.all().end() ? *found : store.add();
    ++held.repeats;
    if (!replaces(setback, held)) return true;
    held.line = Line().add("{}", line);
    held.shape = shape;
    held.setback = setback;
    held.since_ns = now_ns();
    if (setback.qpn != 0) held.repeats = 0;  // Its queue pair has moved on.
    held.copy_to_run();
    return true;
}

bool holds_any() noexcept {
    const Store* store = the_store;
    return store != nullptr && store->count != 0;
}

void revise_held(const std::function<Fate(const Setback&)>& judge) noexcept {
    if (!holds_any()) return;
    Store& store = *the_store;
    const std::lock_guard guard(store.mutex);
    store.remove_if([&](Held& held) {
        const Fate fate = judge(held.setback);
        if (fate == Fate::drop && held.awaits_recovery())
            store.recovered_shapes[store.next_recovered++ % store.recovered_shapes.size()] = held.shape;
        if (fate == Fate::excuse) {
            held.setback.recovery = Recovery::none;
            held.repeats = 0;
        }
        return fate == Fate::drop;
    });
}

void print_overdue() noexcept {
    if (!holds_any()) return;
    Store& store = *the_store;
    const std::lock_guard guard(store.mutex);
    store.remove_if([](Held& held) {
        const bool is_spinning = std::exchange(held.repeats, 0) >= spinning_repeats;
        const bool is_stuck = held.awaits_recovery() ? now_ns() - held.since_ns > patience_ns
                                                     : std::exchange(held.was_spinning, is_spinning) && is_spinning;
        if (is_stuck) remark("for two seconds the program has not got past this: {}", held.line.view());
        return is_stuck;
    });
}

void print_held() noexcept {
    Store* store = the_store;
    if (store == nullptr) return;
    for (const Held& held : std::span(store->lines).first(store->count.exchange(0))) {
        held.withdraw_from_run();
        if (held.awaits_recovery() && held.setback.call != nullptr) {
            warn("{}", held.line.view());
        } else {
            warn("possibly unrelated, {} ms before the process failed: {}", (now_ns() - held.since_ns) / 1'000'000,
                 held.line.view());
        }
    }
}

std::optional<long> on_raise(const SystemCall& call) noexcept {
    const auto signal = static_cast<int>(call.arguments[2]);
    const bool is_crash = signal == SIGABRT || signal == SIGSEGV || signal == SIGBUS;
    if (is_crash && holds_any() && is_own_process() && static_cast<pid_t>(call.arguments[0]) == getpid()) print_held();
    return std::nullopt;
}

}  // namespace anyverbs::nic
