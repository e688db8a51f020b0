// How queues are numbered.
#pragma once

#include <cstdint>

namespace anyverbs::nic {

// A queue pair or shared receive queue number is a node, which one process holds, and an index within it. The node sits
// between the index's two parts, so that the low indexes of the low nodes give the 16-bit numbers that EFA has.
inline constexpr std::uint32_t index_bits = 14;
inline constexpr std::uint32_t queues_per_node = 1U << index_bits;
inline constexpr std::uint32_t node_count = 1U << (24 - index_bits);
inline constexpr std::uint32_t low_indexes = 256;
inline constexpr std::uint32_t low_nodes = 256;
inline constexpr std::uint32_t multicast_qpn = 0xffffff;

constexpr std::uint32_t node_of(std::uint32_t number) noexcept { return (number >> 8) % node_count; }
constexpr std::uint32_t index_of(std::uint32_t number) noexcept { return (number & 0xff) | (number >> 10 & 0x3f00); }
constexpr std::uint32_t number_at(std::uint32_t node, std::uint32_t index = 0) noexcept {
    return (index & 0x3f00) << 10 | node << 8 | (index & 0xff);
}

inline constexpr std::uint32_t low_24_bits = 0xffffff;
inline constexpr std::uint32_t max_nodes_in_process = 4;
inline constexpr std::uint32_t max_queue_pairs = max_nodes_in_process * queues_per_node;

}  // namespace anyverbs::nic
