// The one thread that does whatever the program's own calls do not, and the rules for when it must be woken.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

#include "nic/mlx5/doorbell_watch.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic {

class Engine;

// Needs the engine's lock, except where it says otherwise.
class NicThread {
public:
    explicit NicThread(Engine& engine) noexcept : engine_(engine) {}

    void start();
    // Without the lock.
    void stop() noexcept;

    // For a requester that could go on, but has had its share of this call.
    void run_later(Sender& sender) noexcept;
    // The program may be asleep, and so not polling, while any completion queue is armed.
    void add_sleeper() noexcept;
    void remove_sleeper() noexcept { --sleepers_; }

    // The reactor will wake the thread within two ticks of the program's last poll, so until then it need not tick.
    void rely_on_alarm() noexcept { has_alarm_.store(true, std::memory_order_relaxed); }

    // For a timer's handler: the program has just polled in vain, or may be asleep.
    [[nodiscard]] bool program_waits() const noexcept { return program_waits_; }

    // These three are for the program's polls, with or without the lock.
    void note_poll() noexcept { polled_.store(true, std::memory_order_relaxed); }
    void count_poll(bool busy) noexcept {
        idle_polls_.store(busy ? 0 : idle_polls_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    }
    // Before a poll and not after it, or "nothing" could be a whole time slice out of date when the program hears it.
    void rest_if_idle() noexcept {
        if (rarely(idle_polls_.load(std::memory_order_relaxed) >= idle_polls_allowed_.load(std::memory_order_relaxed)))
            offer_core();
    }

private:
    static constexpr std::uint32_t idle_polls_on_own_core = 2048;

    void run() noexcept;
    int turn(bool program_polled, mlx5::DoorbellWatch& watch) noexcept;
    bool keep_lingering(bool busy) noexcept;
    [[nodiscard]] Attention attention() const noexcept;
    void announce(Attention attention) noexcept;
    void wake_if_asleep() noexcept;
    [[gnu::noinline]] void offer_core() noexcept;

    std::atomic<bool> polled_{false};
    std::atomic<bool> has_alarm_{false};
    std::atomic<std::uint32_t> idle_polls_{0};
    std::atomic<std::uint32_t> idle_polls_allowed_{idle_polls_on_own_core};

    Engine& engine_;
    pthread_t thread_{};
    std::atomic<bool> has_vouched_{false};
    bool stopping_ = false;
    std::uint32_t sleepers_ = 0;
    std::uint32_t sleeps_ = 0;
    bool owes_tick_ = false;
    bool program_waits_ = false;

    std::uint64_t linger_until_ns_ = 0;
    bool lingered_idle_ = false;
    std::uint32_t linger_backoff_ = 0;
    std::uint32_t lingers_to_skip_ = 0;
};

}  // namespace anyverbs::nic
