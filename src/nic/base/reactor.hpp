// What the NIC thread waits for: descriptors and deadlines. Handlers run on that thread, under the engine's lock, and
// everything here but wait(), nap() and wake() needs that lock.
#pragma once

#include <sys/epoll.h>

#include <array>
#include <cstdint>
#include <functional>
#include <unordered_map>

#include "nic/base/intrusive_list.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic {

class Reactor;

// Calls its handler while the descriptor is readable or hung up, and now and then when it is not: never block on it.
// The handler may destroy its Watch. Destroy the Watch before closing the descriptor.
class Watch {
public:
    Watch(Reactor& reactor, int fd, std::function<void()> handler);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    void set_enabled(bool enabled) noexcept;

private:
    friend class Reactor;
    Reactor& reactor_;
    std::function<void()> handler_;
    int fd_;
    bool enabled_ = true;
};

// Calls its handler once, no sooner than asked. The handler may restart or destroy its Timer.
class Timer : public ListLink<Timer> {
public:
    Timer(Reactor& reactor, std::function<void()> handler) : reactor_(reactor), handler_(std::move(handler)) {}

    void start(std::uint64_t delay_ns) noexcept;
    void cancel() noexcept { unlink(); }
    [[nodiscard]] bool running() const noexcept { return linked(); }

private:
    friend class Reactor;
    Reactor& reactor_;
    std::function<void()> handler_;
    std::uint64_t deadline_ns_ = 0;
};

class Reactor {
public:
    void open();
    // Leaves the kernel's objects as they are, which a parent process may still be using, and forgets all handlers.
    void close() noexcept;

    // These two are true if there is something to dispatch. A negative timeout is for ever. NIC thread only.
    bool wait(int timeout_ms) noexcept;
    bool nap(std::uint64_t duration_ns) noexcept;
    void dispatch() noexcept;
    // Ends a wait, from any thread.
    void wake() noexcept;
    // Before Descriptor::renumber(), while both numbers are open.
    void renumber(int from, int to) noexcept;

private:
    friend class Watch;
    friend class Timer;
    void run_timers();
    void set_alarm(std::uint64_t deadline_ns) noexcept;

    Descriptor epoll_;
    Descriptor wake_;
    Descriptor alarm_;
    std::uint64_t alarm_ns_ = 0;  // Zero when it is not set.
    std::unordered_map<int, Watch*> watches_;
    IntrusiveList<Timer> timers_;  // Soonest first.
    std::array<epoll_event, 64> ready_{};
    int ready_count_ = 0;
};

}  // namespace anyverbs::nic
