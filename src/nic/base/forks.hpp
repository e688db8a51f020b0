// Fork handlers for objects that are made on first use.
//
// pthread_atfork would not do for them. A fork that another thread has begun skips handlers that are registered
// meanwhile, and its child would then find the new object's locks taken for ever.
#pragma once

#include <mutex>

namespace anyverbs::nic {

struct ForkHandlers {
    void (*before)();
    void (*in_parent)();
    void (*in_child)();
};

// Waits for a fork that is under way, and holds up any other. So a child has all of what is made meanwhile, or none
// of it. Take it before any other lock.
[[nodiscard]] std::unique_lock<std::mutex> hold_up_forks();

// Only while forks are held up. As with pthread_atfork, `before` runs newest first, and the others oldest first.
void follow_forks(const ForkHandlers& handlers) noexcept;

}  // namespace anyverbs::nic
