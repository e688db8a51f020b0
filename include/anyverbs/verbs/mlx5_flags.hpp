// The flags that QueuePairOptions passes to an mlx5 (ConnectX) device. The rest of mlx5 is in vendors/mlx5.hpp.
#pragma once

#include <cstdint>
#include <string>

#include "anyverbs/base/types.hpp"

namespace anyverbs {
namespace mlx5 {

// The values are those of mlx5dv_qp_create_flags.
enum class CreateFlags : std::uint32_t {
    none = 0,
    tunnel_offloads = 1,  // The first three are only for Transport::raw_packet and RSS.
    allow_self_loopback_unicast = 2,
    allow_self_loopback_multicast = 4,
    disable_scatter_to_cqe = 8,
    allow_scatter_to_cqe = 16,
    packet_based_credits = 32,
    signature_pipelining = 64,
    out_of_order_placement = 128,
};

// The values are those of mlx5dv_qp_create_send_ops_flags. The last three are posted through raw handles.
enum class SendOps : std::uint64_t {
    none = 0,
    interleaved_layout = 1,
    list_layout = 2,
    configure_key = 4,
    raw_wqe = 8,
    memcpy = 16,
};

std::string to_string(CreateFlags flags);
std::string to_string(SendOps operations);

using anyverbs::operator|;
using anyverbs::operator&;

}  // namespace mlx5

template <>
inline constexpr bool detail::is_flags<mlx5::CreateFlags> = true;
template <>
inline constexpr bool detail::is_flags<mlx5::SendOps> = true;

}  // namespace anyverbs
