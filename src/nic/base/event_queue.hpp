// Events for the program, behind a descriptor that it can poll, make non-blocking and be interrupted on.
#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <type_traits>

#include "nic/base/system.hpp"

namespace anyverbs::nic {

// Readable while it is raised. It is a timer, since that never polls as writable, and nor do the kernel's event files.
class EventDescriptor {
public:
    EventDescriptor();
    [[nodiscard]] int fd() const noexcept { return file_.get(); }

    // Each call wakes those who wait for an edge.
    void raise() noexcept;
    void lower() noexcept;
    // Without a lock. Blocks unless the program has set O_NONBLOCK, and leaves it unreadable until settle() is given
    // the result. Zero leaves the reason in errno. A cancellation point.
    [[nodiscard]] std::uint64_t wait() const;
    // Leaves it readable only if events are left, with a system call only where that changes something.
    void settle(std::uint64_t waited_for, bool any_left) noexcept;
    // A child must not take its parent's events: gives the same number a new file.
    void renew_after_fork() noexcept;

private:
    Descriptor file_;
    // Each raise has a number, which a wait reads. A timer that has simply expired reads as 1.
    std::uint64_t last_number_ = 1;
    bool is_raised_ = false;  // It may since have been read.
};

// In the child of a fork. A thread that has stayed with the parent may have been taking an event.
template <class Event>
void renew_with_its_lock(std::mutex& mutex, std::deque<Event>& events) noexcept {
    if (mutex.try_lock()) {
        events.clear();
        mutex.unlock();
    } else {
        new (&mutex) std::mutex;
        new (&events) std::deque<Event>;
    }
}

// For any thread. It takes no other lock while it holds its own.
template <class Event>
class EventQueue {
public:
    [[nodiscard]] int fd() const noexcept { return descriptor_.fd(); }
    [[nodiscard]] bool empty() noexcept {
        const std::lock_guard guard(mutex_);
        return events_.empty();
    }

    void push(const Event& event) {
        const std::lock_guard guard(mutex_);
        events_.push_back(event);
        descriptor_.raise();
    }

    // Calls `deliver` with the next event, before that can be withdrawn. If `deliver` gives false, the event stays.
    // False leaves the reason in errno.
    template <class Deliver>
    bool wait(Deliver deliver) {
        // Reading first keeps the system call out of the lock, where the NIC thread would wait for it.
        while (const std::uint64_t waited_for = descriptor_.wait()) {
            const std::lock_guard guard(mutex_);
            if (events_.empty()) continue;  // Withdrawn, or taken by another thread.
            if constexpr (std::is_void_v<decltype(deliver(events_.front()))>) {
                deliver(events_.front());
                events_.pop_front();
            } else if (deliver(events_.front())) {
                events_.pop_front();
            }
            descriptor_.settle(waited_for, !events_.empty());
            return true;
        }
        return false;
    }

    template <class Predicate>
    void withdraw(Predicate matches) noexcept {
        const std::lock_guard guard(mutex_);
        if (std::erase_if(events_, matches) != 0 && events_.empty()) descriptor_.lower();
    }

    void renew_after_fork() noexcept {
        renew_with_its_lock(mutex_, events_);
        descriptor_.renew_after_fork();
    }

private:
    std::mutex mutex_;
    EventDescriptor descriptor_;
    std::deque<Event> events_;
};

}  // namespace anyverbs::nic
