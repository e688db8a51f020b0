// What a kind of NIC can do, and how it differs from the others, as data. Its behaviour is its Profile.
#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstdint>

#include "nic/protocol/numbers.hpp"

namespace anyverbs::nic {

inline constexpr std::uint32_t max_sge_count =
    32;  // No device's scatter/gather list, plus a routing header, is longer.
// No device allows more than these.
inline constexpr std::uint32_t longest_message = 1U << 31;
inline constexpr std::uint32_t longest_datagram = 8928;
inline constexpr std::uint32_t deepest_read_queue = 16;

// The defaults are those of an InfiniBand or RoCE card that keeps to the specification. Object counts are per process,
// over all its devices. A limit of zero means that the device lacks the feature.
struct Caps {
    const char* name = "this device";  // For explanations.
    std::uint32_t vendor_id = 0;
    std::uint32_t part_id = 0;

    std::uint32_t max_qp = max_queue_pairs;
    std::uint32_t max_srq = queues_per_node;
    std::uint32_t max_cq = 131072;
    std::uint32_t max_pd = 65536;
    std::uint32_t max_mr = 196608;
    std::uint32_t max_mw = 65535;
    std::uint32_t max_ah = 1 << 20;
    std::uint32_t max_wr = 32768;
    std::uint32_t max_srq_wr = 32768;
    std::uint32_t max_sge = 30;
    std::uint32_t max_rdma_sge = 30;
    std::uint32_t min_recv_sge = 0;
    std::uint32_t max_recv_sge = 30;
    std::uint32_t recv_descriptors = 0;  // If not zero, it limits max_recv_wr times max_recv_sge in place of max_wr.
    std::uint32_t max_inline = 1024;
    std::uint32_t max_cqe = (1 << 22) - 1;
    std::uint32_t max_rd_atomic = deepest_read_queue;
    std::uint32_t max_message = longest_message;
    std::uint32_t max_datagram = 4096;
    std::uint32_t max_device_memory = 256 * 1024;
    std::uint32_t max_multicast_groups = 8192;
    std::uint32_t max_group_members = 240;
    std::uint32_t completion_vectors = 4;

    std::uint32_t qpn_mask = low_24_bits;
    std::uint32_t access_flags = UINT32_MAX;                          // Of a region.
    int qp_attributes = -1;                                           // IBV_QP_*
    std::uint64_t send_operations = UINT64_MAX;                       // IBV_QP_EX_WITH_*
    int errno_over_capacity = ENOMEM;                                 // For too many SGEs or inline bytes in a request.
    std::uint32_t (*vendor_error)(ibv_wc_status) noexcept = nullptr;  // Of a receive that has failed.

    // It is neither InfiniBand nor RoCE. It has one GID and no LID, GRH or connection manager. A responder knows its
    // senders by its address handles, and outlives their errors.
    bool has_own_fabric = false;
    bool has_on_demand_paging = true;
    bool has_null_region = true;
    bool has_reregistration = true;
    bool has_clock = true;
    bool has_cq_resize = true;
    bool has_solicited_events = true;
    bool has_queue_allocators = true;
    bool can_ignore_overrun = true;

    bool has_vendor_rings = false;   // The program's allocator is for those alone, and one place in each stays empty.
    bool has_every_builder = false;  // Whichever send_ops_flags were asked for.
    bool pins_queues = true;         // They count for --memlock.
    bool checks_address_domain = true;  // An address handle must be of the queue pair's protection domain.
    bool needs_plain_requests = false;  // Each is signalled, has no other flag but inline, and that only on a send.
    bool takes_posts_in_error = true;   // It flushes them, even after the program has asked for ERR.
    bool purges_completions = true;     // Of a destroyed queue pair. Otherwise the poll that meets one fails.
};

}  // namespace anyverbs::nic
