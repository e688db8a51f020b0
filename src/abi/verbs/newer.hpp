// The pieces of libibverbs 45 to 65 that we serve and the oldest supported headers lack. They have names of their own,
// so that this builds with any headers; tests/abi checks them against those of version 65.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>

namespace anyverbs::abi::newer {

// struct ibv_mr_init_attr
struct RegionAttributes {
    enum Mask : std::uint64_t { with_iova = 1, with_address = 2, with_fd = 4, with_fd_offset = 8, with_buffer = 32 };

    std::size_t length;
    int access;
    std::uint64_t comp_mask;
    std::uint64_t iova;
    void* address;
    int fd;
    std::uint64_t fd_offset;
    void* dma_handle;
    void* buffer;
};

// struct ibv_comp_cntr_caps
struct CounterLimits {
    std::uint64_t max_value;
    std::uint32_t max_counters;
    std::uint32_t supported_qp_attach_ops;
};

// struct ibv_comp_cntr_init_attr
struct CounterAttributes {
    std::uint32_t comp_mask;
    std::uint32_t type;  // Zero to count requests.
    std::uint32_t flags;
};

// struct ibv_qp_attach_comp_cntr_attr
struct CounterAttachment {
    std::uint32_t comp_mask;
    std::uint32_t op_mask;
};

// That struct holds a mutex, whose size depends on the processor.
inline constexpr std::size_t wr_flush_offset = offsetof(ibv_qp_ex, wr_atomic_write) + sizeof(void*);
inline constexpr std::size_t active_speed_ex_offset = 52;  // In struct ibv_port_attr.

}  // namespace anyverbs::abi::newer

// Defines the symbol `name` without declaring that name, which newer headers do with types of their own.
#define ANYVERBS_NEWER_ENTRY(result, name, parameters)       \
    extern "C" result anyverbs_##name parameters asm(#name); \
    result anyverbs_##name parameters
