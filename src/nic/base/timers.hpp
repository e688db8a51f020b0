// Deadlines. The NIC thread calls their handlers, under the lock that guards their queue.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>

#include "nic/base/reactor.hpp"

namespace anyverbs::nic {

class Timer;

class TimerQueue {
public:
    explicit TimerQueue(Reactor& reactor) noexcept : reactor_(reactor) {}

    // Without the lock. No timer is due before it.
    [[nodiscard]] std::uint64_t next_deadline() const noexcept { return next_deadline_; }
    void run_due() noexcept;
    void cancel_all() noexcept;

private:
    friend class Timer;
    using Order = std::multimap<std::uint64_t, Timer*>;

    Reactor& reactor_;
    Order running_;
    std::atomic<std::uint64_t> next_deadline_{UINT64_MAX};
};

// Calls its handler once, no sooner than asked. The handler may restart or destroy its Timer.
class Timer {
public:
    Timer(TimerQueue& queue, std::function<void()> handler);
    Timer(const Timer&) = delete;
    Timer& operator=(const Timer&) = delete;
    ~Timer() { cancel(); }

    void start(std::uint64_t delay_ns) noexcept;
    void cancel() noexcept {
        if (running()) node_ = queue_.running_.extract(place_);
    }
    [[nodiscard]] bool running() const noexcept { return node_.empty(); }

private:
    friend class TimerQueue;

    TimerQueue& queue_;
    std::function<void()> handler_;
    TimerQueue::Order::node_type node_;  // Kept between runs, so that starting allocates nothing.
    TimerQueue::Order::iterator place_;
};

}  // namespace anyverbs::nic
