// What a thread of the program does between polls that find nothing. None of it holds a lock.
#pragma once

#include <cstdint>

#include "nic/transport/worker.hpp"

namespace anyverbs::nic {

class Poller {
public:
    static void count_poll(bool busy) noexcept { state.idle_polls = busy ? 0 : state.idle_polls + 1; }
    // Before a poll and not after it, or "nothing" could be a whole time slice out of date when the program hears it.
    static void rest_if_idle(const WorkerUser& polled) noexcept {
        if (rarely(state.idle_polls >= state.idle_polls_allowed)) offer_core(polled);
    }
    // Counts a poll that has found its worker locked.
    static bool has_missed_often() noexcept { return ++state.misses % misses_before_waiting == 0; }
    // Makes progress for one more of the workers that this thread was the last to use. False if that found nothing.
    static bool help_another(Worker& own) noexcept { return rarely(own.has_others) && help(own); }

private:
    static constexpr std::uint32_t idle_polls_on_own_core = 2048;
    static constexpr std::uint32_t misses_before_waiting = 64;

    struct State {
        std::uint32_t idle_polls;
        std::uint32_t idle_polls_allowed;
        std::uint32_t misses;
        std::uint32_t helped;  // The index of a worker.
    };

    [[gnu::noinline]] static void offer_core(const WorkerUser& polled) noexcept;
    [[gnu::noinline]] static bool help(Worker& own) noexcept;

    [[gnu::tls_model("initial-exec")]] static inline constinit thread_local State state{0, idle_polls_on_own_core, 0,
                                                                                        0};
};

}  // namespace anyverbs::nic
