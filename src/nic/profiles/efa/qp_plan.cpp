#include "nic/profiles/efa/qp_plan.hpp"

#include <bit>

#include "nic/base/misuse.hpp"
#include "nic/base/refusal.hpp"
#include "nic/profiles/efa/profile.hpp"

namespace anyverbs::nic::efa {

void refuse_no_receive_entries() {
    refuse_misuse(
        "max_recv_sge is 0, and on hardware EFA's library would crash by dividing by it. Ask for 1, even to only send");
}

QueuePairPlan plan_queue_pair(const Device& device, const ibv_qp_init_attr_ex& wanted, QpKind kind,
                              std::uint32_t flags) {
    constexpr std::uint32_t unsolicited_writes = 1;
    constexpr std::uint32_t inline_writes = 2;
    constexpr std::uint32_t known_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    if (kind != QpKind::ud && kind != QpKind::srd) {
        refuse(EOPNOTSUPP,
               "{} has no queue pairs but UD and SRD. Use one of those, or another kind of device with --nic",
               &device.name[0]);
    }
    if (const std::uint32_t unknown = flags & ~(unsolicited_writes | inline_writes); unknown != 0) {
        refuse(EOPNOTSUPP,
               "flags {:#x} are not supported: only EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV and _INLINE_WRITE are",
               unknown);
    }
    if ((wanted.comp_mask & ~known_mask) != 0)
        refuse(EOPNOTSUPP, "EFA does not have comp_mask bits {:#x}", wanted.comp_mask & ~known_mask);
    if (wanted.cap.max_recv_sge == 0) refuse_no_receive_entries();
    if (wanted.srq != nullptr) refuse(EINVAL, "EFA has no shared receive queues: srq must be null");

    QueuePairPlan plan = plan_common_part(device, wanted, kind);
    plan.options.unsolicited_writes = (flags & unsolicited_writes) != 0;
    plan.options.inline_writes = (flags & inline_writes) != 0;
    if (has_wide_entries(wanted.cap.max_inline_data, plan.options.inline_writes))
        check_limit("max_send_wr, with inline writes or more than 32 inline bytes,", wanted.cap.max_send_wr,
                    deepest_send_queue(true));
    ibv_qp_cap& granted = plan.verbs.cap;
    granted.max_send_wr = std::bit_ceil(granted.max_send_wr);
    if (granted.max_recv_wr != 0)
        granted.max_recv_wr = std::bit_ceil(granted.max_recv_wr * granted.max_recv_sge) / granted.max_recv_sge;
    granted.max_inline_data = wanted.cap.max_inline_data;
    return plan;
}

}  // namespace anyverbs::nic::efa
