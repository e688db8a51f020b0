// AWS EFA.
#pragma once

#include <cstdint>

#include "nic/objects/profile.hpp"
#include "nic/profiles/efa/vendor_error.hpp"
#include "nic/protocol/caps.hpp"
#include "nic/protocol/device.hpp"

namespace anyverbs::nic::efa {

void amend(ibv_device_attr_ex& reported) noexcept;

// The newest part that all perftest versions know, with the abilities of later ones.
inline constexpr Caps caps{
    .name = "EFA",
    .vendor_id = 0x1d0f,
    .part_id = 0xefa1,
    .max_qp = low_indexes,
    .max_srq = 0,
    .max_cq = 512,
    .max_pd = 256,
    .max_mr = key_slots - 1,
    .max_mw = 0,
    .max_counters = 512,
    .max_wr = 4096,
    .max_srq_wr = 0,
    .max_sge = 2,
    .max_rdma_sge = 1,
    .min_recv_sge = 1,
    .max_recv_sge = 3,
    .recv_descriptors = 32768,
    .max_inline = 80,
    .max_cqe = 32768,
    .max_rd_atomic = 0,
    .max_message = 1U << 30,
    .max_datagram = longest_datagram,
    .max_region = 96ULL << 30,
    .max_device_memory = 0,
    .max_multicast_groups = 0,
    .max_group_members = 0,
    .qpn_mask = 0xffff,
    .access_flags = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    .qp_attributes = IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                     IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY,
    .errno_over_capacity = EINVAL,
    .errno_for_unknown_mask = EOPNOTSUPP,
    .vendor_error = [](FailedWork failed) noexcept { return static_cast<std::uint32_t>(local_status(failed.status)); },
    .amend = amend,
    .has_own_fabric = true,
    .has_on_demand_paging = false,
    .has_null_region = false,
    .has_reregistration = false,
    .has_clock = false,
    .has_cq_resize = false,
    .has_solicited_events = false,
    .has_queue_events = false,
    .has_queue_allocators = false,
    .can_ignore_overrun = false,
    .has_short_keys = true,
    .has_readable_channels = true,
    .needs_setters = false,
    .pins_queues = false,  // They are the kernel's own memory, or the device's.
    .needs_plain_requests = true,
    .takes_posts_in_error = false,
    .frees_slots_late = true,
    .describes_failed_work = true,
    .purges_completions = false,
};

// With more inline data than this, or inline writes, a send queue has wide entries, and only half as many.
inline constexpr std::uint32_t narrow_inline = 32;
constexpr bool has_wide_entries(std::uint32_t max_inline, bool inline_writes) noexcept {
    return max_inline > narrow_inline || inline_writes;
}
constexpr std::uint32_t deepest_send_queue(bool wide) noexcept { return wide ? caps.max_wr / 2 : caps.max_wr; }

const Profile& profile();
inline bool is_efa(const Device& device) noexcept { return &device.caps() == &caps; }

}  // namespace anyverbs::nic::efa
