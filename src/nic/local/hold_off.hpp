// Keeps a polling loop off a cache line for a moment. Looking takes the line from the process that is about to write
// it, whose next stores then queue behind fetching it back.
#pragma once

#include <cstdint>

#include "nic/base/system.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::local {

class HoldOff {
public:
    void start(std::uint32_t duration_ns) noexcept { until_ns_ = now_ns() + duration_ns; }

    // By the clock and not by counting looks, so that a program that polls rarely never misses anything.
    bool skips(Look look) noexcept {
        if (until_ns_ == 0) return false;
        if (look == Look::quick && now_ns() < until_ns_) return true;
        until_ns_ = 0;
        return false;
    }

private:
    std::uint64_t until_ns_ = 0;
};

}  // namespace anyverbs::nic::local
