// The pieces of efadv.h that the oldest supported headers lack, under names of their own.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace anyverbs::detail::newer {

inline constexpr std::uint32_t efa_can_write = 1U << 3U;              // EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE
inline constexpr std::uint32_t efa_can_write_unsolicited = 1U << 4U;  // ..._UNSOLICITED_WRITE_RECV
inline constexpr std::uint32_t efa_can_count = 1U << 6U;              // ..._COMP_CNTR

// The first 16 bytes of struct efadv_qp_init_attr, whose last four were reserved in version 44.
struct EfaQueuePairAttributes {
    static constexpr std::uint16_t unsolicited_write_receive = 1;

    std::uint64_t comp_mask;
    std::uint32_t driver_qp_type;
    std::uint16_t flags;
    std::uint8_t service_level;
    std::uint8_t reserved;
};

// struct efadv_wq_attr, up to max_batch
struct EfaWorkRing {
    std::uint64_t comp_mask;
    std::byte* buffer;
    std::uint32_t entry_size;
    std::uint32_t num_entries;
    std::uint32_t* doorbell;
    std::uint32_t max_batch;
    std::uint32_t reserved;
};

// struct efadv_cq_attr, up to num_entries
struct EfaCompletionRing {
    std::uint64_t comp_mask;
    std::byte* buffer;
    std::uint32_t entry_size;
    std::uint32_t num_entries;
};

// Its ext_mem_dmabuf, in struct efadv_cq_init_attr.
struct EfaRingPlace {
    void* buffer;
    std::uint64_t length;
    std::uint64_t offset;
    std::int32_t fd;
    std::uint32_t reserved;
};

// struct efadv_comp_cntr_init_attr
struct EfaCounterAttributes {
    // struct efadv_memory_location
    struct Place {
        void* ptr;
        std::uint64_t offset;
        std::int32_t fd;
        std::uint32_t reserved;
        std::uint64_t type;
    };

    std::uint64_t comp_mask;
    std::uint32_t flags;
    std::uint32_t reserved;
    Place successes;
    Place errors;
};

// struct efadv_mr_attr
struct EfaRegionAttributes {
    std::uint64_t comp_mask;
    std::array<std::uint16_t, 4> interconnects;
};

}  // namespace anyverbs::detail::newer
