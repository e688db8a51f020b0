#include "nic/objects/qp_plan.hpp"

#include <algorithm>
#include <array>

#include "nic/base/misuse.hpp"
#include "nic/base/refusal.hpp"
#include "nic/protocol/work.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint32_t rss_attributes = IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH;

void plan_receiving(const Caps& limits, const ibv_qp_init_attr_ex& wanted, ibv_qp_init_attr_ex& result) {
    if (wanted.recv_cq == nullptr) refuse_null("recv_cq");
    result.recv_cq = wanted.recv_cq;
    result.srq = wanted.srq;
    if (wanted.srq != nullptr) return;
    result.cap.max_recv_wr = wanted.cap.max_recv_wr;
    result.cap.max_recv_sge = std::max(wanted.cap.max_recv_sge, 1U);
    check_limit("max_recv_sge", result.cap.max_recv_sge, limits.max_recv_sge);
    check_limit("max_recv_wr", result.cap.max_recv_wr,
                limits.recv_descriptors != 0 ? limits.recv_descriptors / result.cap.max_recv_sge : limits.max_wr);
}

void plan_sending(const Caps& limits, const ibv_qp_init_attr_ex& wanted, ibv_qp_init_attr_ex& result) {
    check_limit("max_send_wr", wanted.cap.max_send_wr, limits.max_wr);
    check_limit("max_send_sge", wanted.cap.max_send_sge, limits.max_sge);
    check_limit("max_inline_data", wanted.cap.max_inline_data, limits.max_inline);
    if (wanted.send_cq == nullptr) refuse_null("send_cq");
    result.send_cq = wanted.send_cq;
    result.sq_sig_all = wanted.sq_sig_all;
    result.cap.max_send_wr = wanted.cap.max_send_wr;
    result.cap.max_send_sge = wanted.cap.max_send_sge;
    // Inline data may use the room of the gather list.
    result.cap.max_inline_data =
        std::max<std::uint32_t>(wanted.cap.max_inline_data, wanted.cap.max_send_sge * sizeof(ibv_sge));
}

void check_create_flags(std::uint32_t flags, QpKind kind) {
    // Padding only changes how the card writes to the bus.
    constexpr std::uint32_t of_datagrams = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB | IBV_QP_CREATE_PCI_WRITE_END_PADDING;
    constexpr std::uint32_t of_frames = of_datagrams | IBV_QP_CREATE_SCATTER_FCS | IBV_QP_CREATE_CVLAN_STRIPPING;
    const std::uint32_t others = flags & ~(kind == QpKind::raw                                  ? of_frames
                                           : kind == QpKind::ud || kind == QpKind::dc_initiator ? of_datagrams
                                                                                                : 0);
    if (kind == QpKind::ud && others == IBV_QP_CREATE_SOURCE_QPN)
        refuse(EOPNOTSUPP, "IBV_QP_CREATE_SOURCE_QPN is not supported");
    if (others != 0) refuse(EINVAL, "this type of queue pair cannot have the create_flags {:#x}", others);
}

void plan_raw_packets(const ibv_qp_init_attr_ex& wanted, QueuePairPlan& plan) {
    if (wanted.srq != nullptr) refuse(EOPNOTSUPP, "a raw packet queue pair cannot have a shared receive queue");
    if ((wanted.comp_mask & IBV_QP_INIT_ATTR_MAX_TSO_HEADER) != 0)
        check_limit("max_tso_header", plan.verbs.max_tso_header = wanted.max_tso_header, longest_tso_header);
    plan.options.frames.strips_vlan = (plan.verbs.create_flags & IBV_QP_CREATE_CVLAN_STRIPPING) != 0;
    plan.options.frames.scatters_fcs = (plan.verbs.create_flags & IBV_QP_CREATE_SCATTER_FCS) != 0;
}

void plan_rss(const ibv_qp_init_attr_ex& wanted, ibv_qp_init_attr_ex& result) {
    if ((wanted.comp_mask & rss_attributes) != rss_attributes || wanted.rwq_ind_tbl == nullptr)
        refuse(EINVAL, "RSS needs both rwq_ind_tbl and rx_hash_conf, with their bits in comp_mask");
    if (wanted.cap.max_send_wr != 0 || wanted.cap.max_recv_wr != 0 || wanted.cap.max_recv_sge != 0 ||
        wanted.srq != nullptr || (wanted.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0)
        refuse(
            EINVAL,
            "an RSS queue pair only receives, through its work queues. Give it no capacities, srq or send_ops_flags");
    result.rwq_ind_tbl = wanted.rwq_ind_tbl;
    result.rx_hash_conf = wanted.rx_hash_conf;
}

}  // namespace

void check_limit(const char* name, std::uint32_t value, std::uint32_t limit) {
    if (value > limit) throw OverLimit(EINVAL, fmt::format("{} is {}, over the limit of {}", name, value, limit));
}

QpKind standard_kind(const ibv_qp_init_attr_ex& wanted) {
    switch (wanted.qp_type) {
        case IBV_QPT_RC: return QpKind::rc;
        case IBV_QPT_UC: return QpKind::uc;
        case IBV_QPT_UD: return QpKind::ud;
        case IBV_QPT_XRC_SEND: return QpKind::xrc_send;
        case IBV_QPT_XRC_RECV: return QpKind::xrc_target;
        case IBV_QPT_RAW_PACKET: return (wanted.comp_mask & rss_attributes) != 0 ? QpKind::rss : QpKind::raw;
        case IBV_QPT_DRIVER:
            refuse(EOPNOTSUPP, "IBV_QPT_DRIVER needs mlx5dv_create_qp on an mlx5 device, or efadv_create_qp_ex on EFA");
        default:
            refuse(EINVAL, "there is no qp_type {}. Use IBV_QPT_RC, _UC, _UD, _XRC_SEND, _XRC_RECV or _RAW_PACKET",
                   static_cast<int>(wanted.qp_type));
    }
}

QueuePairPlan plan_common_part(const Device& device, const ibv_qp_init_attr_ex& wanted, QpKind kind) {
    const Caps& limits = device.caps();
    constexpr std::uint32_t known =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    constexpr std::uint32_t of_raw_packets = IBV_QP_INIT_ATTR_MAX_TSO_HEADER | rss_attributes;
    const bool is_raw = transport_of(kind) == TransportType::raw;
    if (is_raw) device.require_raw_packets();
    if (const std::uint32_t lacked = wanted.comp_mask & ~(known | (is_raw ? of_raw_packets : 0)); lacked != 0)
        refuse(EOPNOTSUPP, "this type of queue pair does not have comp_mask bits {:#x}", lacked);
    const auto has = [&](std::uint32_t bit) { return (wanted.comp_mask & bit) != 0; };

    QueuePairPlan plan{.verbs = {.qp_context = wanted.qp_context, .qp_type = wanted.qp_type}, .kind = kind};
    ibv_qp_init_attr_ex& result = plan.verbs;
    if (has(IBV_QP_INIT_ATTR_CREATE_FLAGS)) check_create_flags(result.create_flags = wanted.create_flags, kind);
    if (kind == QpKind::xrc_send && wanted.srq != nullptr)
        refuse(EINVAL, "an XRC sender does not receive: srq must be null");
    if (kind == QpKind::xrc_target) {
        if (!has(IBV_QP_INIT_ATTR_XRCD) || wanted.xrcd == nullptr) refuse(EINVAL, "an XRC target needs an XRC domain");
        result.xrcd = wanted.xrcd;
        return plan;
    }
    if (!has(IBV_QP_INIT_ATTR_PD) || wanted.pd == nullptr) refuse(EINVAL, "a queue pair needs a protection domain");
    result.comp_mask = wanted.comp_mask;
    result.pd = wanted.pd;
    if (kind == QpKind::rss) return plan_rss(wanted, result), plan;
    if (kind == QpKind::raw) plan_raw_packets(wanted, plan);
    if (kind != QpKind::dc_target) plan_sending(limits, wanted, result);
    if (kind != QpKind::xrc_send && kind != QpKind::dc_initiator) plan_receiving(limits, wanted, result);

    if (has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)) result.send_ops_flags = wanted.send_ops_flags;
    if (const std::uint64_t lacked = result.send_ops_flags & ~builder_flags(limits, transport_of(kind)); lacked != 0) {
        refuse(EOPNOTSUPP, "this type of queue pair does not have send_ops_flags {:#x}", lacked);
    }
    return plan;
}

}  // namespace anyverbs::nic
