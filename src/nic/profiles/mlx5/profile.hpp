// ConnectX-6.
#pragma once

#include <cstdint>

#include "nic/objects/profile.hpp"
#include "nic/profiles/mlx5/driver.hpp"
#include "nic/protocol/caps.hpp"
#include "nic/protocol/device.hpp"

namespace anyverbs::nic::mlx5 {

inline constexpr Caps caps{
    .name = "ConnectX",
    .vendor_id = 0x02c9,
    .part_id = 0x101b,
    .max_srq_wr = 32767,
    .max_recv_sge = 32,
    .max_srq_sge = 31,
    .max_inline = 1004,  // What the longest WQE holds behind the shortest header. Most queue pairs get less.
    .max_message = 1U << 30,
    .max_device_memory = 128 * 1024,
    .send_operations = ~std::uint64_t{IBV_QP_EX_WITH_ATOMIC_WRITE},
    .vendor_error = vendor_error,
    .amend = amend,
    .has_vendor_rings = true,
    .has_every_builder = true,
    .has_connectx_library = true,
    .steers_multicast_last = true,
    .checks_address_domain = false,  // The address is copied into the WQE, where it belongs to nobody.
};

const Profile& profile();
inline bool is_mlx5(const Device& device) noexcept { return &device.caps() == &caps; }

}  // namespace anyverbs::nic::mlx5
