#include "nic/base/explain.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <memory>
#include <mutex>
#include <new>
#include <span>
#include <utility>

#include "nic/base/held.hpp"
#include "nic/base/system.hpp"
#include "nic/base/work_causes.hpp"

namespace anyverbs::nic {
namespace {

using settings::Explain;

std::atomic<Explain> level{Explain::off};

struct Cause {
    std::array<char, sizeof(Line)> text;
    bool fresh;
};

// Not a thread_local: the fault guard puts all of ours in the loader's small reserve, which dlopen must find room in.
constinit pthread_key_t cause_key{};

[[gnu::constructor(101)]] void make_cause_key() noexcept {
    pthread_key_create(&cause_key, [](void* cause) { delete static_cast<Cause*>(cause); });
}

// Null if there is no memory.
Cause* last_cause(bool make) noexcept {
    auto* cause = static_cast<Cause*>(pthread_getspecific(cause_key));
    if (cause != nullptr || !make) return cause;
    std::unique_ptr<Cause> fresh(new (std::nothrow) Cause{});
    return pthread_setspecific(cause_key, fresh.get()) == 0 ? fresh.release() : nullptr;
}

class Repeats {
public:
    // False if it has been counted instead.
    bool is_worth_printing(std::string_view line) noexcept {
        const std::uint64_t shape = shape_of(line);
        const std::lock_guard guard(mutex_);
        Kind* kind = std::find_if(kinds_.begin(), kinds_.begin() + used_, [&](Kind& k) { return k.shape == shape; });
        if (kind == kinds_.end()) return true;
        if (kind == kinds_.begin() + used_) {
            kinds_[used_++] = {.shape = shape};
            line.copy(kind->start.data(), kind->start.size() - 1);
        }
        const std::size_t digest = std::hash<std::string_view>()(line);
        if (kind->printed == kind->digests.size() || std::ranges::count(kind->digests, digest) != 0) {
            ++kind->repeats;
            return false;
        }
        kind->digests[kind->printed++] = digest;
        return true;
    }

    void sum_up() noexcept {
        // exit() may come from a signal handler that interrupted the holder.
        const std::unique_lock guard(mutex_, std::try_to_lock);
        if (!guard) return;
        for (const Kind& kind : std::span(kinds_).first(std::exchange(used_, 0))) {
            if (kind.repeats == 0) continue;
            const std::string_view start = kind.start.data();
            warn("{} more like \"{}{}\"", kind.repeats, start, start.size() == kind.start.size() - 1 ? "..." : "");
        }
    }

    void after_fork_child() noexcept {
        new (&mutex_) std::mutex;
        used_ = 0;
    }

private:
    struct Kind {
        std::uint64_t shape;
        std::uint64_t repeats;
        std::size_t printed;
        std::array<std::size_t, 3> digests;
        std::array<char, 96> start;
    };

    std::mutex mutex_;
    std::size_t used_ = 0;
    std::array<Kind, 256> kinds_{};
};
constinit Repeats repeats;

[[gnu::constructor(101)]] void start_afresh_after_forks() noexcept {
    pthread_atfork(nullptr, nullptr, [] { repeats.after_fork_child(); });
}

[[gnu::destructor(101)]] void sum_up_last_of_all() noexcept { repeats.sum_up(); }

}  // namespace

std::uint64_t shape_of(std::string_view line) noexcept {
    std::uint64_t shape = 0;
    bool in_number = false;
    for (const char letter : line) {
        in_number =
            (letter >= '0' && letter <= '9') || (in_number && (letter == 'x' || (letter >= 'a' && letter <= 'f')));
        if (!in_number) shape = (shape ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
    }
    return shape;
}

// One write from the stack: lines of different processes stay whole, and it works when memory has run out.
void print_line(fmt::string_view text, fmt::format_args arguments) noexcept {
    const int saved_errno = errno;
    ShortText<1000> words;
    ShortText<1024> line;
    line.add("anyverbs[{}]: {}\n", getpid(), words.add_formatted(text, arguments).view());
    write_bytes(STDERR_FILENO, line.view().data(), line.view().size());
    errno = saved_errno;
}

void enable_explanations(Explain wanted) noexcept { level = wanted; }

Explain explanation_level() noexcept { return level; }

void print_explanation(fmt::string_view cause, fmt::format_args arguments, bool keep) noexcept {
    if (!keep && level == Explain::off) return;
    Line line;
    line.add_formatted(cause, arguments);
    if (keep) {
        keep_cause(line.view());
        keep_work_cause(line.view());
    }
    if (level == Explain::failures && Routine::hold(line.view())) return;
    if (level != Explain::off && repeats.is_worth_printing(line.view())) warn("{}", line.view());
}

void keep_cause(std::string_view cause) noexcept {
    Cause* last = last_cause(true);
    if (last == nullptr) return;
    last->text[cause.copy(last->text.data(), last->text.size() - 1)] = '\0';
    last->fresh = true;
}

const char* take_last_cause() noexcept {
    Cause* last = last_cause(false);
    return last != nullptr && std::exchange(last->fresh, false) ? last->text.data() : "";
}

void complain(std::string_view text) noexcept {
    static std::atomic<std::uint64_t> quiet_until_ns{0};
    if (now_ns() < quiet_until_ns) return;
    quiet_until_ns = now_ns() + 10'000'000'000;
    warn("{}", text);
}

}  // namespace anyverbs::nic
