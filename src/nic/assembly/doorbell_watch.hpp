// How the NIC thread waits while there are doorbells. For that thread alone, without the control lock.
//
// Soon after work it spins if it has a core to itself. If not, it shares one with a program that spins on its ring, and
// wakes at ticks that all processes have in common. So a request that one NIC thread finds at a tick is served by the
// peer's at the same tick, and nobody pays for waking another. The ticks get rarer the longer all stays quiet.
#pragma once

#include <cstdint>

#include "nic/base/reactor.hpp"
#include "nic/transport/doorbells.hpp"

namespace anyverbs::nic {

class DoorbellWatch {
public:
    DoorbellWatch(const Doorbells& doorbells, Reactor& reactor) noexcept : doorbells_(doorbells), reactor_(reactor) {}

    // As Reactor::wait(), but a doorbell ends the wait too.
    bool wait(int timeout_ms) noexcept;

    enum class Turn : std::uint8_t { idle, busy, streaming };
    // After each turn of the worker that has the doorbells. True if it must stay awake, and have its next turn after
    // the next wait.
    bool keeps_awake(Turn turn) noexcept;

private:
    [[nodiscard]] bool may_spin(std::uint64_t now) noexcept;
    bool nap_until_tick(std::uint64_t now, std::uint64_t period_ns) noexcept;
    [[nodiscard]] std::uint64_t shortest_period_ns() const noexcept;

    const Doorbells& doorbells_;
    Reactor& reactor_;
    bool is_resting_next_ = false;
    std::uint64_t last_work_ns_ = 0;
    std::uint64_t listen_until_ns_ = 0;  // For what peers send at this tick.
    // The median time from a tick until we run. It starts high, since naps too short to sleep in would keep it low.
    std::uint64_t lateness_ns_ = 20'000;
    std::uint64_t next_yield_ns_ = 0;
    std::uint64_t no_spinning_until_ns_ = 0;
    std::uint64_t penalty_ns_ = 0;
};

}  // namespace anyverbs::nic
