// The pieces of efadv.h that the oldest supported headers lack, under names of their own.
#pragma once

#include <cstdint>

namespace anyverbs::detail::newer {

inline constexpr std::uint32_t efa_can_write = 1U << 3U;              // EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE
inline constexpr std::uint32_t efa_can_write_unsolicited = 1U << 4U;  // ..._UNSOLICITED_WRITE_RECV

// The first 16 bytes of struct efadv_qp_init_attr, whose last four were reserved in version 44.
struct EfaQueuePairAttributes {
    static constexpr std::uint16_t unsolicited_write_receive = 1;

    std::uint64_t comp_mask;
    std::uint32_t driver_qp_type;
    std::uint16_t flags;
    std::uint8_t service_level;
    std::uint8_t reserved;
};

}  // namespace anyverbs::detail::newer
