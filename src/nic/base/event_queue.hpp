// Events for the program, behind a descriptor that it can poll, make non-blocking and be interrupted on.
#pragma once

#include <pthread.h>

#include <deque>

#include "nic/base/biased_lock.hpp"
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
    // Without a lock. Blocks unless the program has set O_NONBLOCK, and leaves it unreadable: raise it again if more is
    // left. False leaves the reason in errno. A cancellation point.
    [[nodiscard]] bool wait() const;
    // A child must not take its parent's events: gives the same number a new file.
    void renew_after_fork() noexcept;

private:
    Descriptor file_;
    bool is_raised_ = false;  // It may since have been read.
};

// All but wait() need the lock that wait() is given.
template <class Event>
class EventQueue {
public:
    [[nodiscard]] int fd() const noexcept { return descriptor_.fd(); }

    [[nodiscard]] bool empty() const noexcept { return events_.empty(); }

    void push(const Event& event) {
        events_.push_back(event);
        descriptor_.raise();
    }

    // Calls `deliver` with the next event, under the lock. False leaves the reason in errno.
    template <class Deliver>
    bool wait(BiasedLock& lock, Deliver deliver) {
        pthread_testcancel();
        for (bool has_waited = false;; has_waited = true) {
            if (const Guard guard(lock); !events_.empty()) {
                deliver(events_.front());
                events_.pop_front();
                if (events_.empty()) descriptor_.lower();
                if (!events_.empty() && has_waited) descriptor_.raise();
                return true;
            }
            if (!descriptor_.wait()) return false;
        }
    }

    template <class Predicate>
    void withdraw(Predicate matches) noexcept {
        if (std::erase_if(events_, matches) != 0 && events_.empty()) descriptor_.lower();
    }

    void renew_after_fork() noexcept {
        events_.clear();
        descriptor_.renew_after_fork();
    }

private:
    EventDescriptor descriptor_;
    std::deque<Event> events_;
};

}  // namespace anyverbs::nic
