// The steps of making a queue pair, for the three makers (verbs, mlx5, EFA) and the connection manager.
#pragma once

#include "api/node.hpp"

namespace anyverbs::detail {

// Checks the options against the device, ties `node` to all that it needs, and gives the attributes to create with.
ibv_qp_init_attr_ex plan_queue_pair(QueuePairNode& node, const ProtectionDomain& domain, const CompletionQueue& sends,
                                    const CompletionQueue& receives, const QueuePairOptions& options);

// Whether it is of a kind to which mlx5 delivers small messages inside their completions, unless told not to. The CPU
// then copies them to the receive's address, and crashes if that is not host memory.
bool would_scatter(const QueuePairNode& node);

// These set the node's handle and builders.
void create_standard_queue_pair(QueuePairNode& node, ibv_qp_init_attr_ex& attributes);
void create_mlx5_queue_pair(QueuePairNode& node, ibv_qp_init_attr_ex& attributes);
void create_srd_queue_pair(QueuePairNode& node, ibv_qp_init_attr_ex& attributes);

// As the constructor, but leaves it in `reset`.
QueuePair make_idle_queue_pair(const ProtectionDomain& domain, const CompletionQueue& sends,
                               const CompletionQueue& receives, const QueuePairOptions& options);
// The state in which the constructor leaves it.
State first_state_of(Transport transport);

std::uint32_t deepest_receive_queue(const DeviceNode& device);

// Hands a created queue pair to its owner.
void finish_queue_pair(QueuePair& owner, const std::shared_ptr<QueuePairNode>& node, const ibv_qp_cap& granted);

// The ibv_mtu for a size in bytes. Throws EINVAL if there is none.
ibv_mtu mtu_code(std::uint32_t bytes);

// Throws EOPNOTSUPP, naming the feature, for any other kind of device.
void require_mlx5(const char* call, const DeviceNode& device, const char* feature);

// What the user can do about a device that is not of a kind.
inline const char* remedy_for_kind(const DeviceNode& device) {
    return device.info.software ? "Open the device of that profile, or choose it with use() or ANYVERBS_BACKEND"
                                : "The software NIC has one: choose its profile with use() or ANYVERBS_BACKEND";
}

}  // namespace anyverbs::detail
