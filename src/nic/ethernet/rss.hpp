// Receive-side scaling: the Toeplitz hash of a frame's addresses and ports.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>

#include "nic/ethernet/headers.hpp"

namespace anyverbs::nic::ethernet {

class RssHash {
public:
    // Refuses what a card cannot hash, for a table of so many entries.
    RssHash(const ibv_rx_hash_conf& wanted, std::size_t table_size, bool sees_tunnels);

    // Fields that the frame lacks are left out, so one that has none of them gives zero.
    [[nodiscard]] std::uint32_t of(const Headers& headers) const noexcept;

private:
    static constexpr std::size_t longest_input = 36;

    std::uint64_t fields_;
    // What each value of each four bits of the input adds.
    std::array<std::array<std::uint32_t, 16>, 2 * longest_input> terms_{};
};

}  // namespace anyverbs::nic::ethernet
