// Does something once in a process. The guard of a static stays taken in a child that is forked meanwhile, and
// ThreadSanitizer's pthread_once stays taken after an exception. This starts again in both cases.
#pragma once

#include <unistd.h>

#include <atomic>

#include "nic/base/system.hpp"

namespace anyverbs::nic {

class Once {
public:
    template <class Action>
    void run(Action action) {
        // The acquire loads pair with the stores below.
        for (pid_t seen = 0; (seen = state_.load(std::memory_order_acquire)) != done;) {
            if (seen == getpid() || !state_.compare_exchange_strong(seen, getpid())) {
                sleep_ns(pause_ns);
                continue;
            }
            try {
                action();
            } catch (...) {
                state_ = 0;
                throw;
            }
            state_ = done;
        }
    }

private:
    static constexpr pid_t done = -1;
    static constexpr long pause_ns = 100'000;

    std::atomic<pid_t> state_{0};  // Otherwise the process in which a thread is at it.
};

}  // namespace anyverbs::nic
