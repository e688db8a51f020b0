// A worker does the work of the queue pairs that share completion queues or a shared receive queue. It has its own
// lock, timers, counters and channels, so threads on different workers have nothing in common.
//
// Workers that come to share a queue form a group: they all take the lock of its leader, and a poll of one serves all.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "locks/biased_lock.hpp"
#include "nic/base/timers.hpp"
#include "nic/memory/key_table.hpp"
#include "nic/transport/counters.hpp"
#include "nic/transport/frame_switch.hpp"
#include "nic/transport/hooks.hpp"

namespace anyverbs::nic {

class Core;
class CqContext;

// All of it needs the lock, except where it says otherwise.
class alignas(apart) Worker {
public:
    Worker(Core& of, std::uint8_t place);
    ~Worker();

    void lock() noexcept {
        if (rarely(!lock_biased())) lock_leader();
    }
    // Gives way to threads that are waiting.
    bool try_lock() noexcept;
    void unlock() noexcept {
        if (rarely(!own_lock_.unlock_biased())) leader_.load(std::memory_order_relaxed)->own_lock_.unlock();
    }
    // As those of its lock. A worker that follows another is never biased.
    bool lock_biased() noexcept { return own_lock_.lock_biased(); }
    void leave_biased() noexcept { own_lock_.leave_biased(); }
    // With or without the lock.
    [[nodiscard]] bool is_held_by_caller() const noexcept { return leader_.load()->own_lock_.is_held_by_caller(); }
    [[nodiscard]] bool shares_lock_with(const Worker& other) const noexcept { return leader_ == other.leader_; }
    template <class Action>
    void for_each_in_group(Action action) {
        Worker* member = this;
        do {
            action(*member);
        } while ((member = member->next_in_group_) != this);
    }

    // One bounded round of whatever is waiting. False if nothing was.
    bool progress(PollMode mode = PollMode::thorough) noexcept {
        return rarely(!is_plain_) ? progress_group(mode) : finish_turn(local->poll(mode));
    }
    // Takes in what has already happened, before a control call changes what it would mean.
    void catch_up() noexcept;
    // Before a receive is posted: a message that has already found none must not get it.
    void judge_arrivals(const ReceiveQueue& queue, const Device& device) noexcept {
        if (rarely(local && (local->may_outnumber(queue.fetched()) || device.is_on_wire())))
            judge_closely(queue, device);
    }
    // The same for a queue that takes frames. This worker shares the first one's lock.
    void judge_frames(const ReceiveQueue& queue) const noexcept;
    // For a sender that could go on, but has had its share of this call.
    void run_later(Sender& sender) noexcept;
    void announce_completions() noexcept;

    // The way to a queue pair at the end of a path, or null if there is none.
    [[nodiscard]] Route* route_to(const QpContext& from, const Path& path, std::uint32_t qpn) const noexcept {
        return (rarely(path.destination == wire_port) ? *wire : *local).route(from, path, qpn);
    }
    // As those of a Link, for all the links of this worker, and also for a proxy.
    bool try_revoke(const Revoked& revoked) noexcept;
    // These two wait. A control call first waits in the same way without the lock, so that they need not.
    void revoke(const Revoked& revoked) noexcept;
    void recall(std::uint32_t qpn) noexcept;

    // The program may be asleep, and so not polling, while any completion queue is armed.
    void add_sleeper() noexcept;
    void remove_sleeper() noexcept { --sleepers_; }
    [[nodiscard]] bool has_sleepers() noexcept;
    void set_poll_state(PollState next) noexcept;
    // These need no lock.
    [[nodiscard]] PollState poll_state() const noexcept {
        return poll_state_in(record->poll_state.load(std::memory_order_relaxed));
    }
    void note_poll() noexcept { polled_.store(true, std::memory_order_relaxed); }
    bool take_polled() noexcept { return polled_.exchange(false, std::memory_order_relaxed); }
    void note_user() noexcept;
    [[nodiscard]] bool was_last_used_by_caller() const noexcept {
        return user_.load(std::memory_order_relaxed) == __builtin_thread_pointer();
    }

    // Has the NIC thread look at this worker, unless it is going to.
    void wake_thread() noexcept;

    // After the links, the hooks or the group have changed.
    void refresh() noexcept;

private:
    friend class Workers;

    [[gnu::noinline]] void lock_leader() noexcept;
    bool try_lock_for(int pauses, long pause_ns) noexcept;
    bool finish_turn(bool busy) noexcept {
        if (rarely(!unannounced.empty())) announce_completions();
        return runnable.empty() ? busy : run_senders();
    }
    [[gnu::noinline]] bool progress_group(PollMode mode) noexcept;
    [[gnu::noinline]] bool run_senders() noexcept;
    [[gnu::noinline]] void judge_closely(const ReceiveQueue& queue, const Device& device) noexcept;

    locks::BiasedLock own_lock_;
    std::atomic<Worker*> leader_{this};
    Worker* next_in_group_ = this;
    bool is_plain_ = false;  // It has the local link, and no other link, hooks or group.
    std::atomic<bool> polled_{false};
    std::uint32_t sleepers_ = 0;
    std::uint32_t sleeps_ = 0;
    std::uint32_t users_ = 0;

public:
    Core& core;
    const std::uint8_t index;
    std::atomic<bool> has_others{false};  // The process has more workers than this group.
    PlainKeys keys;
    Hooks* hooks = nullptr;
    WorkerRecord* record;  // In the directory, while there is one.
    IntrusiveList<Sender> runnable;
    IntrusiveList<CqContext> unannounced;  // Empty whenever the lock is free.
    TimerQueue timers;
    std::unique_ptr<LocalLink> local;     // Null until the core has started, and always for the control worker.
    std::unique_ptr<Link> wire;           // Only the first worker has one, and only with --net.
    std::unique_ptr<FrameSwitch> frames;  // The same, once the process has made a raw packet queue pair.
    Counters& counters;
    std::uint64_t bytes_copied = 0;  // By the slow path. It bounds a turn.
    // The reactor will wake the NIC thread within two ticks of the program's last poll, so until then it need not tick.
    std::atomic<bool> has_alarm{false};
    bool program_waits = false;  // For a timer's handler: the program has just polled in vain, or may be asleep.

private:
    alignas(apart) std::atomic<const void*> user_{nullptr};  // A thread. Others read it in each empty poll.
};

using Guard = std::lock_guard<Worker>;

// A queue that a worker serves. Until it is given one, that is the control worker.
class WorkerUser {
public:
    [[nodiscard]] Worker& worker() const noexcept {
        return *worker_.load(std::memory_order_acquire);
    }  // Pairs with Workers::bind().
    [[nodiscard]] Core& core() const noexcept { return core_; }

    // For a thread of the program, which then counts as the worker's user.
    [[nodiscard]] Worker& lock_worker() const noexcept {
        Worker& present = worker();
        return rarely(!present.lock_biased()) ? lock_slowly() : present;
    }
    [[nodiscard]] Worker* try_lock_worker() const noexcept;

protected:
    explicit WorkerUser(Core& core) noexcept;
    virtual ~WorkerUser() = default;

    virtual void on_moved(Worker& /*from*/) noexcept {}

private:
    friend class Workers;

    [[nodiscard, gnu::noinline]] Worker& lock_slowly() const noexcept;

    std::atomic<Worker*> worker_;
    Core& core_;
};

}  // namespace anyverbs::nic
