// EFA's rules for making a queue pair.
#pragma once

#include <cstdint>

#include "nic/objects/qp_plan.hpp"

namespace anyverbs::nic::efa {

// `flags` are EFADV_QP_FLAGS_*.
QueuePairPlan plan_queue_pair(const Device& device, const ibv_qp_init_attr_ex& wanted, QpKind kind,
                              std::uint32_t flags);

[[noreturn]] void refuse_no_receive_entries();

}  // namespace anyverbs::nic::efa
