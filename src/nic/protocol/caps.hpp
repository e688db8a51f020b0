// What a kind of NIC can do, and how it differs from the others, as data. Its behaviour is its Profile.
#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstdint>

#include "nic/protocol/numbers.hpp"

namespace anyverbs::nic {

// No device allows more than these.
inline constexpr std::uint32_t max_sge_count = 32;
inline constexpr std::uint32_t longest_message = 1U << 31;
inline constexpr std::uint32_t longest_datagram = 8928;
inline constexpr std::uint32_t deepest_read_queue = 16;
inline constexpr std::uint32_t longest_tso = 256 << 10;
inline constexpr std::uint32_t longest_tso_header = 960;
inline constexpr std::uint32_t largest_rss_table = 2048;
inline constexpr std::uint64_t rss_fields = (IBV_RX_HASH_IPSEC_SPI - 1) | std::uint64_t{IBV_RX_HASH_INNER};

// What a card's own code for an error depends on.
struct FailedWork {
    ibv_wc_status status;
    bool fills_memory;  // A receive, a read or an atomic.
    bool has_unknown_key;
};

// The defaults are those of an InfiniBand or RoCE card that keeps to the specification. Object counts are for each
// device in each process. A limit of zero means that the device lacks the feature.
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
    std::uint32_t max_wq = 65536;
    std::uint32_t max_rss_tables = 65536;
    std::uint32_t max_counters = 0;
    std::uint32_t max_wr = 32768;
    std::uint32_t max_srq_wr = 32768;
    std::uint32_t max_sge = 30;
    std::uint32_t max_rdma_sge = 30;
    std::uint32_t min_recv_sge = 0;
    std::uint32_t max_recv_sge = 30;
    std::uint32_t max_srq_sge = 30;
    std::uint32_t recv_descriptors = 0;  // If not zero, it limits max_recv_wr times max_recv_sge in place of max_wr.
    std::uint32_t max_inline = 1024;
    std::uint32_t max_cqe = (1 << 22) - 1;
    std::uint32_t max_rd_atomic = deepest_read_queue;
    std::uint32_t max_message = longest_message;
    std::uint32_t max_datagram = 4096;
    std::uint64_t max_region = UINT64_MAX;
    std::uint32_t max_device_memory = 256 * 1024;
    std::uint32_t max_multicast_groups = 8192;
    std::uint32_t max_group_members = 240;
    std::uint32_t completion_vectors = 4;

    std::uint32_t qpn_mask = low_24_bits;
    std::uint32_t access_flags = UINT32_MAX;     // Of a region.
    int qp_attributes = -1;                      // IBV_QP_*
    std::uint64_t send_operations = UINT64_MAX;  // IBV_QP_EX_WITH_*
    int errno_over_capacity = ENOMEM;            // For too many SGEs or inline bytes in a request.
    int errno_for_unknown_mask = EINVAL;         // For the comp_mask of a domain or a completion queue.
    std::uint32_t (*vendor_error)(FailedWork failed) noexcept = [](FailedWork) noexcept { return 0U; };
    // Puts in what the card reports besides these limits, or in their place.
    void (*amend)(ibv_device_attr_ex& reported) noexcept = [](ibv_device_attr_ex&) noexcept {};

    // It is neither InfiniBand nor RoCE. It has one GID and no LID, GRH or connection manager. A responder knows its
    // senders by its address handles, and outlives their errors.
    bool has_own_fabric = false;
    bool has_on_demand_paging = true;
    bool has_null_region = true;
    bool has_reregistration = true;
    bool has_clock = true;
    bool has_cq_resize = true;
    bool has_solicited_events = true;
    bool has_queue_events = true;
    bool has_queue_allocators = true;
    bool can_ignore_overrun = true;

    bool has_short_keys = false;         // Its rings hold only 24 bits of an lkey.
    bool has_readable_channels = false;  // Programs that drive its rings take completion events with read().
    bool has_vendor_rings = false;   // The program's allocator is for those alone, and one place in each stays empty.
    bool has_every_builder = false;  // Whichever send_ops_flags were asked for.
    // That library builds a WQE of whatever is posted, and leaves it to the card to find what is wrong. It takes no
    // send before RTS, looks at a full queue again under its completion queue's lock, and gives no length in the
    // completion of a send or a write.
    bool has_connectx_library = false;
    bool steers_multicast_last =
        false;                  // A flow rule for multicast alone comes after all others, whatever its priority.
    bool needs_setters = true;  // An ibv_wr_* request is complete only with its data, and its address if it needs one.
    bool pins_queues = true;    // They count for --memlock.
    bool checks_address_domain = true;   // An address handle must be of the queue pair's protection domain.
    bool needs_plain_requests = false;   // Each is signalled, has no other flag but inline, and that only on a send.
    bool takes_posts_in_error = true;    // It flushes them, even once the program knows of the state.
    bool frees_slots_late = false;       // An extended poll frees the slot of a completion only as it leaves that.
    bool describes_failed_work = false;  // Its error completions have the opcode, and the other fields too.
    bool purges_completions = true;      // Of a destroyed queue pair. Otherwise the poll that meets one fails.
};

}  // namespace anyverbs::nic
