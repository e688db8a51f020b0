// Keeps a polling loop off a cache line for a moment. Looking takes the line from the process that is about to write
// it, whose next stores then queue behind fetching it back.
#pragma once

#include <cstdint>

#include "nic/base/system.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::shm {

class HoldOff {
public:
    void start(std::uint32_t duration_ns) noexcept {
        since_ns_ = rough_ns();
        duration_ns_ = duration_ns;
    }

    [[nodiscard]] std::uint64_t age_ns() const noexcept { return rough_ns() - since_ns_; }

    // By the clock and not by counting looks, so that a program that polls rarely never misses anything.
    bool skips(PollMode mode) noexcept {
        if (duration_ns_ == 0) return false;
        if (mode == PollMode::quick && rough_ns() - since_ns_ < duration_ns_) return true;
        duration_ns_ = 0;
        return false;
    }

private:
    std::uint64_t since_ns_ = 0;
    std::uint32_t duration_ns_ = 0;
};

}  // namespace anyverbs::nic::shm
