// Events for the program, behind a descriptor that it can poll, make non-blocking and be interrupted on.
#pragma once

#include <deque>

#include "nic/base/biased_lock.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic {

// A descriptor that is readable while it holds tokens.
class TokenDescriptor {
public:
    TokenDescriptor();
    [[nodiscard]] int fd() const noexcept { return file_.get(); }

    void add() noexcept;
    // Blocks unless the program has set O_NONBLOCK. False leaves the reason in errno. A cancellation point.
    [[nodiscard]] bool take() const;
    void take_if_any() noexcept;
    // A child must not take its parent's tokens: gives the same number a new, empty file.
    void renew_after_fork() noexcept;

private:
    Descriptor file_;
};

// All but wait() need the lock that wait() is given.
template <class Event>
class EventQueue {
public:
    [[nodiscard]] int fd() const noexcept { return tokens_.fd(); }

    [[nodiscard]] bool empty() const noexcept { return events_.empty(); }

    void push(const Event& event) {
        events_.push_back(event);
        tokens_.add();
    }

    // Calls `deliver` with the next event, under the lock. False leaves the reason in errno.
    template <class Deliver>
    bool wait(BiasedLock& lock, Deliver deliver) {
        while (tokens_.take()) {
            const Guard guard(lock);
            if (events_.empty()) continue;  // Withdrawn after we took its token.
            deliver(events_.front());
            events_.pop_front();
            return true;
        }
        return false;
    }

    template <class Predicate>
    void withdraw(Predicate matches) noexcept {
        for (auto count = std::erase_if(events_, matches); count > 0; --count) tokens_.take_if_any();
    }

    void renew_after_fork() noexcept {
        events_.clear();
        tokens_.renew_after_fork();
    }

private:
    TokenDescriptor tokens_;
    std::deque<Event> events_;
};

}  // namespace anyverbs::nic
