// Events that the program may also take with a plain read(), each as one address. It costs two descriptors.
#pragma once

#include <cstddef>
#include <deque>
#include <mutex>

#include "nic/base/descriptor.hpp"

namespace anyverbs::nic {

// For any thread. It takes no other lock while it holds its own.
class EventPipe {
public:
    // Nothing tells us of a read, so `on_taken` hears of an event only during a later call.
    explicit EventPipe(void (*on_taken)(void* event) noexcept);

    [[nodiscard]] int fd() const noexcept { return programs_end_.get(); }
    [[nodiscard]] bool empty() noexcept;
    void push(void* event);
    // Blocks unless the program has set O_NONBLOCK. Null leaves the reason in errno. A cancellation point.
    void* wait();
    // Reports what has been read.
    void catch_up() noexcept;
    // The same, and takes back each copy of `event` that has not.
    void withdraw(const void* event) noexcept;
    // A child must not take its parent's events: gives the same number a new pipe.
    void renew_after_fork() noexcept;

private:
    // These three with the lock.
    [[nodiscard]] std::size_t count_in_pipe() const noexcept;
    void report_all_but(std::size_t unread) noexcept;
    void fill() noexcept;

    void (*on_taken_)(void*) noexcept;
    std::mutex mutex_;
    Descriptor programs_end_;
    Descriptor own_end_;  // It can read too, and never blocks, whatever the program makes of the other.
    std::deque<void*> events_;
    std::size_t written_ = 0;  // Of those. The rest wait for room in the pipe.
};

}  // namespace anyverbs::nic
