// Which queue pairs can be made, and which transitions, masks and values they accept.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "nic/device.hpp"
#include "nic/transport/request.hpp"

namespace anyverbs::nic {

Transport transport_of(ibv_qp_type type);

// Refuses what the device cannot make. In the result, whatever the type or comp_mask leaves out is zero, and the
// capacities are those that the queue pair will have.
ibv_qp_init_attr_ex checked_creation(const Device& device, const ibv_qp_init_attr_ex& wanted);

// Refuses a transition with a missing or surplus attribute. Returns the attributes that apply to this type.
int checked_mask(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to, int mask);

// Copies the attributes that `mask` names into `current`, and refuses any that is out of range.
void merge_attributes(const Device& device, const ibv_qp_attr& wanted, int mask, ibv_qp_attr& current);

const char* name_of(ibv_qp_state state) noexcept;

}  // namespace anyverbs::nic
