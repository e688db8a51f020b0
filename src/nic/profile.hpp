// A kind of NIC, as data: what it calls itself and how much it allows.
#pragma once

#include <cstdint>

#include "settings/settings.hpp"

namespace anyverbs::nic {

// A queue pair or shared receive queue number is a node, which is one process, and an index within it. The node sits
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

inline constexpr std::uint32_t max_pieces = 32;  // No profile's scatter/gather list, plus a routing header, is longer.

// Object counts are per process, over all its devices. A limit of zero means that the device lacks the feature.
struct Profile {
    settings::NicKind kind;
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
    std::uint32_t max_srq_wr;
    std::uint32_t max_sge;
    std::uint32_t max_rdma_sge;
    std::uint32_t max_inline;
    std::uint32_t max_cqe;
    std::uint32_t max_rd_atomic;
    std::uint32_t max_message;
    std::uint32_t max_datagram;
    std::uint32_t max_device_memory;
    std::uint32_t max_multicast_groups;
    std::uint32_t max_group_members;
    std::uint32_t completion_vectors;

    [[nodiscard]] constexpr bool is_mlx5() const noexcept { return kind == settings::NicKind::mlx5; }
    [[nodiscard]] constexpr bool is_efa() const noexcept { return kind == settings::NicKind::efa; }
};

inline constexpr Profile generic_profile{
    .kind = settings::NicKind::generic,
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
    .max_srq_wr = 32768,
    .max_sge = 30,
    .max_rdma_sge = 30,
    .max_inline = 1024,
    .max_cqe = (1 << 22) - 1,
    .max_rd_atomic = 16,
    .max_message = 1U << 31,
    .max_datagram = 4096,
    .max_device_memory = 256 * 1024,
    .max_multicast_groups = 8192,
    .max_group_members = 240,
    .completion_vectors = 4,
};

// ConnectX-6.
inline constexpr Profile mlx5_profile = [] {
    Profile profile = generic_profile;
    profile.kind = settings::NicKind::mlx5;
    profile.vendor_id = 0x02c9;
    profile.part_id = 0x101b;
    profile.max_srq_wr = 32767;
    profile.max_inline = 988;  // What the longest WQE holds behind the shortest header. Most queue pairs get less.
    profile.max_message = 1U << 30;
    profile.max_device_memory = 128 * 1024;
    return profile;
}();

// The newest part that all perftest versions know, with the abilities of later ones.
inline constexpr Profile efa_profile{
    .kind = settings::NicKind::efa,
    .vendor_id = 0x1d0f,
    .part_id = 0xefa1,
    .max_qp = low_indexes,
    .max_cq = generic_profile.max_cq,
    .max_pd = generic_profile.max_pd,
    .max_mr = generic_profile.max_mr,
    .max_ah = generic_profile.max_ah,
    .max_wr = 4096,
    .max_sge = 2,
    .max_rdma_sge = 1,
    .max_inline = 32,
    .max_cqe = 1 << 20,
    .max_message = 1U << 30,
    .max_datagram = 8928,
    .completion_vectors = 4,
};
inline constexpr std::uint32_t efa_max_receive_sge = 3;
inline constexpr std::uint32_t efa_receive_descriptors = 32768;  // A receive takes one for each of max_recv_sge.

constexpr const Profile& profile_of(settings::NicKind kind) noexcept {
    if (kind == settings::NicKind::generic) return generic_profile;
    return kind == settings::NicKind::mlx5 ? mlx5_profile : efa_profile;
}

}  // namespace anyverbs::nic
