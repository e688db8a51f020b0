// A kind of NIC, as data: what it calls itself and how much it allows.
#pragma once

#include <cstdint>

#include "settings/settings.hpp"

namespace anyverbs::nic {

// A queue pair or shared receive queue number is a node, which is one process, and an index within it.
inline constexpr std::uint32_t index_bits = 14;
inline constexpr std::uint32_t queues_per_node = 1U << index_bits;
inline constexpr std::uint32_t node_count = 1U << (24 - index_bits);
inline constexpr std::uint32_t multicast_qpn = 0xffffff;

constexpr std::uint32_t node_of(std::uint32_t number) noexcept { return (number >> index_bits) % node_count; }
constexpr std::uint32_t index_of(std::uint32_t number) noexcept { return number % queues_per_node; }

inline constexpr std::uint32_t max_pieces = 32;  // No profile's scatter/gather list, plus a routing header, is longer.
inline constexpr std::uint32_t port_mtu = 4096;

// Object counts are per process, over all its devices.
struct Profile {
    std::uint32_t vendor_id;
    std::uint32_t part_id;
    std::uint32_t max_qp;
    std::uint32_t max_srq;
    std::uint32_t max_cq;
    std::uint32_t max_pd;
    std::uint32_t max_mr;
    std::uint32_t max_mw;
    std::uint32_t max_ah;
    std::uint32_t max_wr;
    std::uint32_t max_sge;
    std::uint32_t max_inline;
    std::uint32_t max_cqe;
    std::uint32_t max_rd_atomic;
    std::uint32_t max_message;
    std::uint32_t max_device_memory;
    std::uint32_t max_multicast_groups;
    std::uint32_t max_group_members;
    std::uint32_t completion_vectors;
};

inline constexpr Profile generic_profile{
    .vendor_id = 0x02616e,  // A locally administered OUI: no vendor's special cases apply to us.
    .part_id = 1,
    .max_qp = queues_per_node,
    .max_srq = queues_per_node,
    .max_cq = 65536,
    .max_pd = 65536,
    .max_mr = 196608,
    .max_mw = 65535,
    .max_ah = 1 << 20,
    .max_wr = 32768,
    .max_sge = 30,
    .max_inline = 1024,
    .max_cqe = (1 << 22) - 1,
    .max_rd_atomic = 16,
    .max_message = 1U << 31,
    .max_device_memory = 256 * 1024,
    .max_multicast_groups = 8192,
    .max_group_members = 240,
    .completion_vectors = 4,
};

constexpr const Profile& profile_of(settings::NicKind /*kind*/) noexcept { return generic_profile; }

}  // namespace anyverbs::nic
