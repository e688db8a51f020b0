// Which transitions, masks and values a queue pair accepts.
#pragma once

#include <infiniband/verbs.h>

#include <string>

#include "nic/objects/qp_plan.hpp"
#include "nic/protocol/device.hpp"

namespace anyverbs::nic {

// "IBV_QP_STATE | IBV_QP_PORT".
std::string names_in(int mask);

// What the kernel checks before it looks at the queue pair.
void check_in_any_state(const Device& device, const ibv_qp_attr& wanted, int mask);

// Refuses a transition with a missing or surplus attribute. Returns the attributes that apply to this kind.
int checked_mask(const Device& device, QpKind kind, ibv_qp_state from, ibv_qp_state to, int mask);

// Copies the attributes that `mask` names into `current`, and refuses any that is out of range.
void merge_attributes(const Device& device, const ibv_qp_attr& wanted, int mask, ibv_qp_attr& current);

}  // namespace anyverbs::nic
