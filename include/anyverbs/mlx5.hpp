// What only mlx5 (ConnectX) devices have. DC is in QueuePair: see Transport. On any other device these throw
// EOPNOTSUPP.
#pragma once

#include <cstdint>

#include "anyverbs/memory.hpp"
#include "anyverbs/work.hpp"

struct mlx5dv_mkey;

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

struct Capabilities {
    std::uint64_t flags = 0;  // mlx5dv_context_flags
    std::uint32_t tunnel_offloads = 0;
    std::uint32_t max_dynamic_doorbells = 0;
    std::uint8_t lag_ports = 0;
    std::uint8_t log_max_dc_streams = 0;
    std::uint64_t max_memcpy_length = 0;
};

bool is_supported(const Device& device);
Capabilities capabilities(const Device& device);

// One entry of an interleaved layout: each round takes `first.length` bytes, and then skips `skip`.
struct Stride {
    Slice first;
    std::uint32_t skip = 0;
};

// A key that presents scattered memory as one buffer, whose addresses start at 0. A layout is given to it through an
// RC queue pair that has the matching SendOps; Work::invalidate(remote().key) must come between two layouts. The
// regions behind a layout must stay open while it is used.
class IndirectKey : public Owner<mlx5dv_mkey> {
public:
    IndirectKey() = default;
    // An interleaved layout takes one entry more than it has strides.
    IndirectKey(const ProtectionDomain& domain, std::uint16_t max_entries);

    // The work that sets a layout. The list is not copied, and must last until the work has been posted.
    [[nodiscard]] Work list(std::span<const Slice> pieces, Access access);
    [[nodiscard]] Work interleave(std::span<const Stride> strides, std::uint32_t rounds, Access access);

    // Of the latest layout.
    [[nodiscard]] std::uint64_t size() const;
    [[nodiscard]] Slice slice(std::uint64_t offset = 0, std::uint64_t length = rest) const;
    [[nodiscard]] RemoteBuffer remote(std::uint64_t offset = 0, std::uint64_t length = rest) const;
};

}  // namespace mlx5

template <>
inline constexpr bool detail::is_flags<mlx5::CreateFlags> = true;
template <>
inline constexpr bool detail::is_flags<mlx5::SendOps> = true;

}  // namespace anyverbs
