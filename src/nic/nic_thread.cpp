#include "nic/nic_thread.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "nic/base/refusal.hpp"
#include "nic/base/valgrind.hpp"
#include "nic/engine.hpp"

namespace anyverbs::nic {
namespace {

constexpr int tick_ms = 1;
constexpr int slow_tick_ms = 100;
constexpr int long_sleep_ms = 1000;
constexpr std::uint64_t linger_ns = 60'000;
constexpr std::uint32_t longest_linger_backoff = 63;
constexpr std::uint32_t idle_polls_on_shared_core = 4;
constexpr std::uint64_t yield_to_nobody_ns = 3'000;

// From Linux 6.12, a thread with a short time slice preempts a spinning one when it wakes, and not a slice later.
void ask_for_prompt_wakeups() noexcept {
    struct {
        std::uint32_t size, policy;
        std::uint64_t flags;
        std::int32_t nice;
        std::uint32_t priority;
        std::uint64_t runtime_ns, deadline_ns, period_ns;
    } attributes{
        .size = sizeof attributes, .policy = SCHED_OTHER, .nice = getpriority(PRIO_PROCESS, 0), .runtime_ns = 100'000};
    if (sched_getscheduler(0) == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
    prctl(PR_SET_TIMERSLACK, 1'000UL, 0, 0, 0);  // The default is longer than a short nap.
}

// After pthread_exit() the main thread stays counted, as a zombie.
bool is_last_thread() noexcept {
    const Threads threads = count_threads();
    return threads.main_has_ended && threads.count == 2;
}

}  // namespace

void NicThread::start() {
    stopping_ = has_vouched_ = false;
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    // Blocked, a fault of this thread would kill the process without reaching the guard.
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    const int error = pthread_create(
        &thread_, nullptr,
        [](void* self) -> void* {
            static_cast<NicThread*>(self)->run();
            return nullptr;
        },
        this);
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    errno = error;
    if (error != 0) refuse_errno("start the NIC thread");
    // Peers that we meet from now on need its id.
    while (!has_vouched_) sleep_ns(10'000);
}

void NicThread::stop() noexcept {
    {
        const Guard guard(engine_.lock);
        stopping_ = true;
        announce(Attention::awake);
        engine_.reactor.wake();
    }
    pthread_join(thread_, nullptr);
}

void NicThread::run() noexcept {
    pthread_setname_np(pthread_self(), "anyverbs-nic");
    ask_for_prompt_wakeups();
    valgrind::keep_thread_reachable();
    engine_.link->vouch_with_this_thread();
    has_vouched_ = true;
    mlx5::DoorbellWatch watch(engine_.doorbells, engine_.reactor);
    for (int timeout = 0;;) {
        const bool woken = watch.wait(timeout);
        const bool program_polled = polled_.exchange(false, std::memory_order_relaxed);
        // Taking the lock here would end the polling thread's favour, a thousand times a second.
        if (!woken && program_polled && attention() == Attention::polled) {
            timeout = has_alarm_.load(std::memory_order_relaxed) ? slow_tick_ms : tick_ms;
            continue;
        }
        // A process ends with its last thread, and this one must not keep it alive and deaf to signals.
        if (!woken && timeout == long_sleep_ms && is_last_thread()) return;
        const Guard guard(engine_.lock);
        if (stopping_) return;
        timeout = turn(program_polled, watch);
    }
}

// Returns how long to wait before the next turn.
int NicThread::turn(bool program_polled, mlx5::DoorbellWatch& watch) noexcept {
    has_alarm_.store(false, std::memory_order_relaxed);
    const bool program_serves = program_polled && sleepers_ == 0;
    announce(program_serves ? Attention::polled : Attention::awake);
    program_waits_ = program_polled || sleepers_ != 0;
    const bool rung = engine_.doorbells.attend();
    engine_.reactor.dispatch();
    const bool busy = engine_.progress() || rung;
    if (busy) watch.note_work();
    if (program_serves) {
        owes_tick_ = true;
        return tick_ms;
    }
    if (keep_lingering(busy)) return 0;

    announce(Attention::asleep);
    if (engine_.progress()) return 0;
    // A peer that saw `polled` made no fence, so its work may have been invisible just now.
    return std::exchange(owes_tick_, false) ? tick_ms : long_sleep_ms;
}

// Waking this thread costs far more than a message, so it stays up a little after work. Where that brings nothing, as
// when it is only keeping the program off a core, it does so more and more rarely.
bool NicThread::keep_lingering(bool busy) noexcept {
    if (busy) {
        if (std::exchange(lingered_idle_, false)) linger_backoff_ = 0;
        linger_until_ns_ = lingers_to_skip_ == 0 ? now_ns() + linger_ns : 1;
        return true;
    }
    if (linger_until_ns_ == 0) return false;
    if (now_ns() < linger_until_ns_) return lingered_idle_ = true;
    if (lingers_to_skip_ == 0) {
        lingers_to_skip_ = linger_backoff_ = std::min(linger_backoff_ * 2 + 1, longest_linger_backoff);
    } else {
        --lingers_to_skip_;
    }
    linger_until_ns_ = 0;
    return lingered_idle_ = false;
}

Attention NicThread::attention() const noexcept {
    return attention_in(engine_.link->attention().load(std::memory_order_relaxed));
}

void NicThread::announce(Attention next) noexcept {
    if (next == attention()) return;
    if (next == Attention::asleep) ++sleeps_;
    if (engine_.wire) engine_.wire->set_polled(next == Attention::polled);
    engine_.link->attention().store(sleeps_ * attention_values + static_cast<std::uint32_t>(next),
                                    std::memory_order_relaxed);
    // Pairs with the fence in Peer::notify(): either the peer sees this, or our next look sees its work.
    std::atomic_thread_fence(std::memory_order_seq_cst);
}

void NicThread::wake_if_asleep() noexcept {
    if (attention() != Attention::asleep) return;
    announce(Attention::awake);
    engine_.reactor.wake();
}

void NicThread::run_later(Sender& sender) noexcept {
    engine_.runnable.push_back(sender);
    wake_if_asleep();
}

void NicThread::add_sleeper() noexcept {
    ++sleepers_;
    if (!engine_.link || attention() != Attention::polled) return;
    // The thread is between two ticks, so it needs no waking to go over to sleep.
    announce(Attention::asleep);
    if (engine_.progress()) wake_if_asleep();
}

// With more polling processes than cores, the one that we are waiting for may be waiting for this core.
void NicThread::offer_core() noexcept {
    const std::uint64_t before = now_ns();
    sched_yield();
    const bool taken = now_ns() - before > yield_to_nobody_ns;
    const std::uint32_t allowed = idle_polls_allowed_.load(std::memory_order_relaxed);
    idle_polls_allowed_.store(
        taken ? std::max(allowed / 4, idle_polls_on_shared_core) : std::min(allowed * 2, idle_polls_on_own_core),
        std::memory_order_relaxed);
    idle_polls_.store(0, std::memory_order_relaxed);
}

}  // namespace anyverbs::nic
