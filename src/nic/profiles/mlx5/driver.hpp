// What ConnectX's driver and firmware make of attributes, and what they report.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "nic/protocol/caps.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic::mlx5 {

std::uint32_t vendor_error(FailedWork failed) noexcept;
void amend(ibv_device_attr_ex& reported) noexcept;

// As those of a Profile.
void adapt_address(const Device& device, ibv_ah_attr& address);
void adapt_change(const QpContext& owner, ibv_qp_attr& wanted, int mask);
void adapt_answer(const QpContext& owner, int mask, ibv_qp_attr& current);

}  // namespace anyverbs::nic::mlx5
