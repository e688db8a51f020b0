// Which queue pairs can be made, and what they are given.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "nic/device.hpp"
#include "nic/transport/request.hpp"

namespace anyverbs::nic {

// As ibv_qp_type, with the meanings of IBV_QPT_DRIVER told apart.
enum class QpKind : std::uint8_t { rc, uc, ud, xrc_send, xrc_target, dc_initiator, dc_target, srd };

Transport transport_of(QpKind kind) noexcept;

// What vendors' creation calls add.
struct QpOptions {
    std::uint64_t dc_key = 0;
    std::uint32_t send_blocks = 0;     // Of ConnectX's send ring.
    std::uint16_t failed_streams = 0;  // With this many in error a DC initiator fails. Zero if it has no streams.
    std::uint8_t mlx5_operations = 0;  // MLX5DV_QP_EX_WITH_*
    bool scatters_receives = false;    // A small payload goes to the completion, and to its buffer when that is polled.
    bool scatters_responses = false;
    bool unsolicited_writes = false;
};

struct QueuePairPlan {
    ibv_qp_init_attr_ex verbs;  // What the kind or comp_mask leaves out is zero. The capacities are those granted.
    QpKind kind;
    QpOptions options;
};

// These refuse what the device cannot make. The first is for the standard calls, and includes the vendor's rules.
QueuePairPlan plan_queue_pair(const Device& device, const ibv_qp_init_attr_ex& wanted);
QueuePairPlan plan_common_part(const Device& device, const ibv_qp_init_attr_ex& wanted, QpKind kind);
QpKind standard_kind(ibv_qp_type type);

void check_limit(const char* name, std::uint32_t value, std::uint32_t limit);

}  // namespace anyverbs::nic
