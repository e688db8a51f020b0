// Which queue pairs can be made, and what they are given.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "nic/protocol/device.hpp"
#include "nic/protocol/qp_plan.hpp"
#include "nic/protocol/request.hpp"

namespace anyverbs::nic {

// These refuse what the device cannot make. A profile adds its own rules to the first.
QueuePairPlan plan_common_part(const Device& device, const ibv_qp_init_attr_ex& wanted, QpKind kind);
QpKind standard_kind(const ibv_qp_init_attr_ex& wanted);

void check_limit(const char* name, std::uint32_t value, std::uint32_t limit);

}  // namespace anyverbs::nic
