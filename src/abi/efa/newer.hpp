// The structs of libefa 65, which the oldest supported headers have in shorter forms or not at all. They have names of
// their own, so that this builds with any headers; tests/abi checks them against those of version 65.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>

namespace anyverbs::abi::newer {

// struct efadv_device_attr
struct EfaDevice {
    enum Capability : std::uint32_t {
        read = 1,
        rnr_retry = 2,
        source_gid = 4,
        write = 8,
        unsolicited_write = 16,
        completions_in_dma_buf = 32,
        counters = 64
    };

    std::uint64_t comp_mask;
    std::uint32_t max_sq_wr;
    std::uint32_t max_rq_wr;
    std::uint16_t max_sq_sge;
    std::uint16_t max_rq_sge;
    std::uint16_t inline_buf_size;
    std::uint16_t inline_buf_size_ex;
    std::uint32_t device_caps;
    std::uint32_t max_rdma_size;
};

// struct efadv_ah_attr
struct EfaAddress {
    std::uint64_t comp_mask;
    std::uint16_t ahn;
    std::array<std::uint8_t, 6> reserved;
};

// struct efadv_mr_attr
struct EfaRegion {
    std::uint64_t comp_mask;
    std::uint16_t ic_id_validity;
    std::array<std::uint16_t, 3> ic_ids;
};

// struct efadv_qp_init_attr
struct EfaQueuePair {
    static constexpr std::uint64_t with_hints = 1;

    std::uint64_t comp_mask;
    std::uint32_t driver_qp_type;
    std::uint16_t flags;
    std::uint8_t sl;
    std::uint8_t reserved;
    std::uint64_t wr_flags;
};

// struct efadv_qp
struct EfaSetters {
    std::uint64_t comp_mask;
    void (*wr_set_processing_hints)(EfaSetters* self, std::uint32_t hints);
};

// struct efadv_cq_init_attr
struct EfaCompletionQueue {
    enum Field : std::uint64_t { source_gid = 1, unsolicited = 2 };
    static constexpr std::uint64_t in_dma_buf = 1;

    std::uint64_t comp_mask;
    std::uint64_t wc_flags;
    std::uint64_t flags;
    struct {
        void* buffer;
        std::uint64_t length;
        std::uint64_t offset;
        std::int32_t fd;
    } ext_mem_dmabuf;
};

// struct efadv_cq
struct EfaReaders {
    std::uint64_t comp_mask;
    int (*wc_read_sgid)(EfaReaders* self, ibv_gid* gid);
    bool (*wc_is_unsolicited)(EfaReaders* self);
};

// struct efadv_wq_attr
struct EfaWorkRing {
    std::uint64_t comp_mask;
    void* buffer;
    std::uint32_t entry_size;
    std::uint32_t num_entries;
    std::uint32_t* doorbell;
    std::uint32_t max_batch;
    std::uint16_t caps;
};

// struct efadv_cq_attr
struct EfaCompletionRing {
    std::uint64_t comp_mask;
    void* buffer;
    std::uint32_t entry_size;
    std::uint32_t num_entries;
    std::uint32_t* doorbell;
};

// struct efadv_comp_cntr_init_attr
struct EfaCounter {
    enum Flag : std::uint32_t { with_successes = 1, with_errors = 2 };
    struct Place {
        void* ptr;
        struct {
            std::uint64_t offset;
            std::int32_t fd;
        } dmabuf;
        std::uint8_t type;  // 0 for an address, and 1 for a dma-buf.
    };

    std::uint64_t comp_mask;
    std::uint32_t flags;
    Place comp_cntr_ext_mem;
    Place err_cntr_ext_mem;
};

// struct efadv_sq_depth_attr
struct EfaSendDepth {
    static constexpr std::uint32_t with_inline_writes = 1;

    std::uint64_t comp_mask;
    std::uint32_t flags;
    std::uint32_t max_send_sge;
    std::uint32_t max_rdma_sge;
    std::uint32_t max_inline_data;
};

// struct efadv_rq_depth_attr
struct EfaReceiveDepth {
    std::uint64_t comp_mask;
    std::uint32_t max_recv_sge;
};

}  // namespace anyverbs::abi::newer
