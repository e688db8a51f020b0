// How the NIC thread waits while there are doorbells: it spins soon after work if it has a core to itself, and
// otherwise naps, for longer the longer they have been quiet. For that thread alone, without the control lock.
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
    void note_work() noexcept { worked_ = true; }

private:
    bool spin(std::uint64_t start) noexcept;

    const Doorbells& doorbells_;
    Reactor& reactor_;
    bool worked_ = true;
    std::uint64_t last_work_ns_ = 0;
    std::uint64_t no_spinning_until_ns_ = 0;
    std::uint64_t penalty_ns_ = 0;
};

}  // namespace anyverbs::nic
