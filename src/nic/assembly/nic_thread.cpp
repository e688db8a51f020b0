#include "nic/assembly/nic_thread.hpp"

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
#include <utility>

#include "nic/base/refusal.hpp"
#include "nic/base/threads.hpp"
#include "nic/base/valgrind.hpp"
#include "nic/inspect/probes.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint64_t millisecond = 1'000'000;
constexpr int tick_ms = 1;
constexpr int slow_tick_ms = 100;
constexpr int long_sleep_ms = 1000;
constexpr std::uint64_t least_stream = 64 * 1024;  // Bytes in a turn, after which more are likely to be waiting.
constexpr std::uint64_t linger_ns = 60'000;
constexpr std::uint32_t longest_linger_backoff = 63;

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

// Goes on while requests keep bringing bytes, since each turn costs a system call. False if there was nothing to do.
bool follow_stream(Worker& worker) noexcept {
    constexpr int most_rounds = 16;
    const std::uint64_t start = worker.bytes_copied;
    std::uint64_t before = start;
    const bool busy = worker.progress();
    for (int round = 1;
         round != most_rounds && worker.bytes_copied != before && worker.bytes_copied - start < max_segment / 4;
         ++round) {
        before = worker.bytes_copied;
        worker.progress();
    }
    return busy;
}

// After pthread_exit() the main thread stays counted, as a zombie.
bool is_last_thread() noexcept {
    const Threads threads = count_threads();
    return threads.main_has_ended && threads.count == 2;
}

}  // namespace

void NicThread::start(std::function<void()> first) {
    first_ = std::move(first);
    stopping_ = false;
    outranked_ = 0;
    visits_ = {};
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
    while (id_ == 0) sleep_ns(10'000);
    outrank_caller();
}

void NicThread::stop() noexcept {
    stopping_ = true;
    {
        const Guard guard(core_.control);
        core_.reactor.wake();
    }
    pthread_join(thread_, nullptr);
    id_ = 0;
}

// A real-time thread that spins keeps its core from every thread that does not outrank it. A card needs no core, so the
// NIC thread may then use any.
void NicThread::outrank_caller() noexcept {
    const int priority = real_time_priority();
    const pid_t id = id_;
    // It is at work and we run all the same, so it may be waiting for a lock whose holder we keep off this core.
    if (priority != 0 && is_at_work_) sleep_ns(50'000);
    if (id == 0 || priority <= outranked_) return;
    outranked_ = priority;
    const sched_param rank{priority + 1};
    cpu_set_t all;
    std::memset(&all, 0xff, sizeof all);
    sched_setaffinity(id, sizeof all, &all);
    sched_setscheduler(id, SCHED_FIFO, &rank);
}

void NicThread::run() noexcept {
    pthread_setname_np(pthread_self(), "anyverbs-nic");
    ask_for_prompt_wakeups();
    valgrind::keep_thread_reachable();
    first_();
    id_ = own_thread_id();
    DoorbellWatch watch(core_.doorbells, core_.reactor);
    Worker& control = core_.control;
    std::uint64_t next_count_ns = now_ns() + long_sleep_ms * millisecond;
    for (int timeout = 0; !stopping_;) {
        is_at_work_.store(false, std::memory_order_relaxed);
        const bool woken = watch.wait(timeout);
        is_at_work_.store(true, std::memory_order_relaxed);
        if (stopping_) return;
        const bool alarm = core_.reactor.take_alarm();
        const bool has_input = core_.reactor.has_ready_watch();
        std::uint64_t now = now_ns();
        // A process ends with its last thread, and this one must not keep it alive and deaf to signals.
        if (now >= next_count_ns) {
            const Guard guard(control);  // It opens a descriptor.
            if (is_last_thread()) return;
            review_setbacks(core_);
            next_count_ns = now + long_sleep_ms * millisecond;
        }
        if (has_input || control.timers.next_deadline() <= now) {
            const Guard guard(control);
            core_.reactor.dispatch();
            control.timers.run_due();
        }
        if (core_.topology.take_news()) core_.host.follow_topology();
        std::uint64_t next_visit = UINT64_MAX;
        std::uint64_t next_deadline = control.timers.next_deadline();
        core_.workers.for_each([&](Worker& worker) {
            std::atomic<bool>& wants_turn = worker.record->wants_turn;
            const bool is_wanted =
                (wants_turn && wants_turn.exchange(false)) || worker.timers.next_deadline() <= now ||
                (worker.index == 0 && woken && ((has_input && worker.wire) || core_.doorbells.any_rung()));
            std::uint64_t& next_ns = visits_[worker.index].next_ns;
            if (is_wanted || next_ns <= now) {
                const int pause_ms = visit(worker, is_wanted, watch);
                now = now_ns();
                next_ns = now + pause_ms * millisecond;
            }
            next_visit = std::min(next_visit, next_ns);
            next_deadline = std::min(next_deadline, worker.timers.next_deadline());
        });
        if (alarm && next_deadline != UINT64_MAX) core_.reactor.wake_at(next_deadline);
        timeout = static_cast<int>((next_visit - std::min(next_visit, now) + millisecond - 1) / millisecond);
    }
}

int NicThread::visit(Worker& worker, bool is_wanted, DoorbellWatch& watch) noexcept {
    const bool program_polled = worker.take_polled();
    // Taking the lock here would revoke the polling thread's bias, a thousand times a second.
    if (!is_wanted && program_polled && worker.poll_state() == PollState::polled)
        return worker.has_alarm.load(std::memory_order_relaxed) ? slow_tick_ms : tick_ms;
    const Guard guard(worker);
    return turn(worker, program_polled, watch);
}

int NicThread::turn(Worker& worker, bool program_polled, DoorbellWatch& watch) noexcept {
    Visits& visits = visits_[worker.index];
    worker.has_alarm.store(false, std::memory_order_relaxed);
    const bool has_sleepers = worker.has_sleepers();
    const bool program_serves = program_polled && !has_sleepers;
    worker.set_poll_state(program_serves ? PollState::polled : PollState::awake);
    worker.program_waits = program_polled || has_sleepers;
    const bool rung = worker.index == 0 && core_.doorbells.attend();
    worker.timers.run_due();
    const std::uint64_t copied_before = worker.bytes_copied;
    const bool busy = follow_stream(worker) || rung;
    visits.has_copied |= worker.bytes_copied != copied_before;
    using Turn = DoorbellWatch::Turn;
    const bool streams = worker.bytes_copied - copied_before >= least_stream || !worker.runnable.empty();
    const Turn light = busy ? Turn::busy : Turn::idle;
    if (worker.index == 0 && watch.keeps_awake(streams ? Turn::streaming : light) && !program_serves) return 0;
    if (program_serves) {
        visits.owes_tick = true;
        return tick_ms;
    }
    if (visits.keep_lingering(busy)) return 0;
    const int napping_cpu = std::exchange(visits.has_copied, false) ? sched_getcpu() + 1 : 0;
    visits.owes_tick |= (worker.record->napping_cpu.exchange(napping_cpu) | napping_cpu) != 0;
    worker.set_poll_state(PollState::asleep);
    if (worker.progress()) return 0;
    // A peer that saw `polled` or a nap made no fence, so its work may have been invisible just now.
    return std::exchange(visits.owes_tick, false) ? tick_ms : long_sleep_ms;
}

// Waking this thread costs far more than a message, so it stays up a little after work. Where that brings nothing, as
// when it is only keeping the program off a core, it does so more and more rarely.
bool NicThread::Visits::keep_lingering(bool busy) noexcept {
    if (busy) {
        if (std::exchange(lingered_idle, false)) linger_backoff = 0;
        linger_until_ns = lingers_to_skip == 0 ? now_ns() + linger_ns : 1;
        return true;
    }
    if (linger_until_ns == 0) return false;
    if (now_ns() < linger_until_ns) return lingered_idle = true;
    if (lingers_to_skip == 0) {
        lingers_to_skip = linger_backoff = std::min(linger_backoff * 2 + 1, longest_linger_backoff);
    } else {
        --lingers_to_skip;
    }
    linger_until_ns = 0;
    return lingered_idle = false;
}

}  // namespace anyverbs::nic
