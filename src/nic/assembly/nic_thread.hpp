// The one thread that does whatever the program's own calls do not.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>

#include "nic/assembly/doorbell_watch.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic {

class NicThread {
public:
    explicit NicThread(Core& core) noexcept : core_(core) {}

    // Returns once the thread has called `first`.
    void start(std::function<void()> first);
    // These two without a lock. The second does something only if the caller is a real-time thread.
    void stop() noexcept;
    void outrank_caller() noexcept;
    void after_fork_child() noexcept { id_ = 0; }

private:
    // What the thread keeps about a worker.
    struct Visits {
        std::uint64_t next_ns = 0;
        bool owes_tick = false;
        bool has_copied = false;  // Since it last slept.
        std::uint64_t linger_until_ns = 0;
        bool lingered_idle = false;
        std::uint32_t linger_backoff = 0;
        std::uint32_t lingers_to_skip = 0;

        bool keep_lingering(bool busy) noexcept;
    };

    void run() noexcept;
    // These two return how many milliseconds may pass before the next.
    int visit(Worker& worker, bool is_wanted, DoorbellWatch& watch) noexcept;
    int turn(Worker& worker, bool program_polled, DoorbellWatch& watch) noexcept;

    Core& core_;
    pthread_t thread_{};
    std::function<void()> first_;
    std::atomic<pid_t> id_{0};
    std::atomic<int> outranked_{0};  // The highest real-time priority that it has been set above.
    std::atomic<bool> stopping_{false};
    std::atomic<bool> is_at_work_{false};
    std::array<Visits, max_workers> visits_;
};

}  // namespace anyverbs::nic
