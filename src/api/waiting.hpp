// Deadlines and descriptors.
#pragma once

#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <initializer_list>
#include <optional>
#include <thread>
#include <utility>

#include "anyverbs/base/error.hpp"
#include "anyverbs/base/types.hpp"

namespace anyverbs::detail {

using Clock = std::chrono::steady_clock;

// How long a wait polls before it sleeps: several round trips, and about what a sleep and a wake-up cost.
inline constexpr std::chrono::microseconds spin_time{50};

// A language binding sets this as it loads, to let go of its interpreter's lock.
inline void (*on_waiting)() noexcept = nullptr;

// Comes before a call that has no timeout and yet can wait for a peer: one that takes memory or a queue from it.
inline void before_waiting() noexcept {
    if (on_waiting != nullptr) on_waiting();
}

class Deadline {
public:
    explicit Deadline(Timeout timeout, Clock::time_point now = Clock::now())
        : end_(timeout >= Clock::time_point::max() - now ? Clock::time_point::max()
                                                         : now + std::max(timeout, no_wait)) {}

    [[nodiscard]] Clock::time_point end() const { return end_; }
    [[nodiscard]] bool passed(Clock::time_point now = Clock::now()) const { return now >= end_; }
    [[nodiscard]] Timeout left() const { return std::max(end_ - Clock::now(), no_wait); }

private:
    Clock::time_point end_;
};

class Descriptor {
public:
    Descriptor() = default;
    // Takes the result of `call`, and throws if that failed.
    Descriptor(const char* call, int number);
    Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
    Descriptor& operator=(Descriptor&& other) noexcept {
        std::swap(number_, other.number_);
        return *this;
    }
    ~Descriptor() {
        if (number_ >= 0) ::close(number_);
    }

    [[nodiscard]] int get() const { return number_; }

private:
    int number_ = -1;
};

void make_nonblocking(int descriptor);

// An eventfd that never blocks.
Descriptor make_bell();
// An epoll, which is readable while any of its sources is.
Descriptor make_poller(std::initializer_list<int> sources);
void add_source(const Descriptor& poller, int source, void* tag = nullptr, std::uint32_t events = EPOLLIN);

// The program's signals are not for it, but its own faults are. Throws EAGAIN if there can be no more threads.
std::thread start_thread(std::function<void()> body);

// Sleeps until one of at most four descriptors is readable, a signal comes, or the deadline. False if that had passed.
bool sleep_on(std::initializer_list<int> descriptors, const Deadline& deadline);

// After a read of a non-blocking channel has failed: throws unless the channel was only empty.
void check_empty(const char* call);

template <class Value>
Value or_timeout(const char* call, std::optional<Value> value) {
    if (!value) throw_timeout(call);
    return std::move(*value);
}

}  // namespace anyverbs::detail
