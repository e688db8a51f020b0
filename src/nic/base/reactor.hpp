// What the NIC thread waits for: descriptors and an alarm. Handlers run on that thread under the control lock, and
// everything here needs that lock, except where it says otherwise.
#pragma once

#include <sys/epoll.h>

#include <array>
#include <cstdint>
#include <functional>
#include <mutex>
#include <unordered_map>

#include "nic/base/intrusive_list.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic {

class Reactor;

// Calls its handler while the descriptor is readable or hung up, and now and then when it is not: never block on it.
// The handler may destroy its Watch. Destroy the Watch before closing the descriptor.
class Watch {
public:
    // With `for_edges`, only each write to the descriptor counts.
    Watch(Reactor& reactor, int fd, std::function<void()> handler, bool for_edges = false);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    void set_enabled(bool enabled) noexcept;

private:
    friend class Reactor;
    Reactor& reactor_;
    std::function<void()> handler_;
    int fd_;
    std::uint32_t events_;
    bool enabled_ = true;
};

class Reactor {
public:
    void open();
    // Leaves the kernel's objects as they are, which a parent process may still be using, and forgets all handlers.
    void close() noexcept;

    // These are for the NIC thread, without the lock. The first two are true if the wait was ended early.
    bool wait(int timeout_ms) noexcept;
    bool nap(std::uint64_t duration_ns) noexcept;
    // Whether a descriptor has ended the last wait, so that dispatch() has a handler to call.
    [[nodiscard]] bool has_ready_watch() const noexcept;
    // Whether the alarm has. It is then no longer set.
    bool take_alarm() noexcept;

    void dispatch() noexcept;
    // Makes sure that a wait ends by that time, from any thread.
    void wake_at(std::uint64_t deadline_ns) noexcept;
    // Ends a wait, from any thread.
    void wake() noexcept;
    // Before Descriptor::renumber(), while both numbers are open.
    void renumber(int from, int to) noexcept;

private:
    friend class Watch;

    Descriptor epoll_;
    Descriptor wake_;
    Descriptor alarm_;
    std::mutex setting_alarm_;
    std::uint64_t alarm_ns_ = 0;  // Zero when it is not set.
    std::unordered_map<int, Watch*> watches_;

    std::array<epoll_event, 64> ready_{};
    int ready_count_ = 0;
};

// Calls a copy, because a handler may destroy its owner. Explains what it throws.
void call_handler(const std::function<void()>& handler) noexcept;

}  // namespace anyverbs::nic
