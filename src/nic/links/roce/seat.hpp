// A process's seat among those of its host.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "nic/base/system.hpp"
#include "nic/links/roce/steering.hpp"

namespace anyverbs::nic::roce {

// The first that `claim` gets. Starting at random makes it unlikely that a new process gets the packets of one that has
// just died.
inline std::optional<std::uint32_t> take_any_seat(const std::function<bool(std::uint32_t)>& claim) {
    const std::uint64_t start = random_bits() % seats;
    for (std::uint32_t tries = 0; tries < seats; ++tries) {
        const auto seat = static_cast<std::uint32_t>((start + tries) % seats);
        if (seat != common_seat && claim(seat)) return seat;
    }
    return std::nullopt;
}

}  // namespace anyverbs::nic::roce
