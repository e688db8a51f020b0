#include "nic/profiles/mlx5/qp_plan.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <string_view>

#include "nic/base/misuse.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/system.hpp"
#include "nic/objects/completion_queue.hpp"
#include "nic/profiles/mlx5/wqe_format.hpp"

namespace anyverbs::nic::mlx5 {
namespace {

constexpr std::uint32_t out_of_order_placement = 1 << 7;  // MLX5DV_QP_CREATE_OOO_DP, in newer headers.
constexpr std::uint32_t most_send_blocks = 32768;

bool has(const mlx5dv_qp_init_attr& extras, std::uint64_t bit) noexcept { return (extras.comp_mask & bit) != 0; }

QpKind kind_of(const ibv_qp_init_attr_ex& wanted, const mlx5dv_qp_init_attr& extras) {
    if (has(extras, MLX5DV_QP_INIT_ATTR_MASK_DC) != (wanted.qp_type == IBV_QPT_DRIVER))
        refuse(EINVAL, "IBV_QPT_DRIVER and mlx5dv_create_qp's MLX5DV_QP_INIT_ATTR_MASK_DC each need the other");
    if (wanted.qp_type != IBV_QPT_DRIVER) return standard_kind(wanted);
    if (extras.dc_init_attr.dc_type == MLX5DV_DCTYPE_DCI) return QpKind::dc_initiator;
    if (extras.dc_init_attr.dc_type == MLX5DV_DCTYPE_DCT) return QpKind::dc_target;
    refuse(EINVAL, "dc_type is {}, and must be MLX5DV_DCTYPE_DCT or MLX5DV_DCTYPE_DCI",
           static_cast<int>(extras.dc_init_attr.dc_type));
}

void check_target(const ibv_qp_init_attr_ex& wanted, const mlx5dv_qp_init_attr& extras) {
    if (wanted.comp_mask != IBV_QP_INIT_ATTR_PD ||
        has(extras, MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS | MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS)) {
        refuse(EINVAL,
               "a DC target does not send: give it no send-ops flags or streams, and IBV_QP_INIT_ATTR_PD alone");
    }
    if (wanted.srq == nullptr) refuse(EINVAL, "a DC target receives through a shared receive queue, and srq is null");
}

void check_flags(std::uint32_t flags, QpKind kind) {
    constexpr std::uint32_t for_raw_packets = MLX5DV_QP_CREATE_TUNNEL_OFFLOADS |
                                              MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_UC |
                                              MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_MC;
    const auto set = [flags](std::uint32_t bits) { return (flags & bits) != 0; };
    if (flags >= 2 * out_of_order_placement) refuse(EINVAL, "create_flags {:#x} have unknown bits", flags);
    if (set(MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE) && set(MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE))
        refuse(EINVAL, "create_flags both disable and allow scatter to CQE");
    if (set(MLX5DV_QP_CREATE_SIG_PIPELINING)) refuse(EOPNOTSUPP, "there is no signature offload, and so no pipelining");
    if (set(out_of_order_placement)) refuse(EOPNOTSUPP, "the device does not place data out of order");
    if (set(for_raw_packets) && transport_of(kind) != TransportType::raw)
        refuse(EINVAL, "create_flags {:#x} are only for raw packet queue pairs", flags & for_raw_packets);
    if (set(MLX5DV_QP_CREATE_PACKET_BASED_CREDIT_MODE) && kind != QpKind::rc)
        refuse(EINVAL, "MLX5DV_QP_CREATE_PACKET_BASED_CREDIT_MODE is only for RC");
    if (set(MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE) && kind == QpKind::dc_target)
        refuse(EINVAL,
               "MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE is for what a sender fetches, and a DC target only receives");
}

void plan_scatter(QueuePairPlan& plan, std::uint32_t flags, bool has_builders) noexcept {
    const char* variable = std::getenv("MLX5_SCATTER_TO_CQE");
    const bool allowed = (flags & MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE) != 0;
    if (!allowed && ((flags & MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE) != 0 ||
                     (variable != nullptr && std::string_view(variable) == "0")))
        return;
    const QpKind kind = plan.kind;
    const auto room_in = [](const ibv_cq* cq) {
        return static_cast<std::uint8_t>(CompletionQueue::from(cq).payload_room());
    };
    // A DC target can only use the first half of a 128-byte entry.
    if (kind == QpKind::rc || kind == QpKind::uc ||
        (kind == QpKind::dc_target && CompletionQueue::from(plan.verbs.recv_cq).entry_size() == 128))
        plan.options.receive_scatter = room_in(plan.verbs.recv_cq);
    if ((kind == QpKind::rc || (kind == QpKind::dc_initiator && !has_builders)) &&
        (allowed || plan.verbs.sq_sig_all != 0))
        plan.options.response_scatter = room_in(plan.verbs.send_cq);
}

std::uint8_t checked_operations(std::uint64_t wanted, QpKind kind) {
    std::uint64_t offered = MLX5DV_QP_EX_WITH_RAW_WQE;
    if (kind == QpKind::rc || kind == QpKind::dc_initiator) offered |= MLX5DV_QP_EX_WITH_MEMCPY;
    if (kind == QpKind::rc) offered |= key_operations;
    if ((wanted & ~offered) != 0) {
        refuse(EOPNOTSUPP,
               "this type of queue pair does not have mlx5 send_ops_flags {:#x}. Indirect keys need RC, and memcpy RC "
               "or DC",
               wanted & ~offered);
    }
    return static_cast<std::uint8_t>(wanted);
}

// The most that comes before the data in a WQE of this queue pair.
std::uint32_t longest_header(const QueuePairPlan& plan) noexcept {
    constexpr std::uint64_t with_windows = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
    constexpr std::uint64_t atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    constexpr std::uint64_t rdma =
        IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ;
    const TransportType transport = transport_of(plan.kind);
    const std::uint64_t operations = (plan.verbs.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0
                                         ? plan.verbs.send_ops_flags
                                     : transport == TransportType::ud ? 0
                                                                      : with_windows;
    if (transport == TransportType::raw)
        return wqe_unit + sizeof(mlx5_wqe_eth_seg) + round_up<std::uint32_t>(plan.verbs.max_tso_header, wqe_unit);
    const std::uint32_t address = is_addressed(transport)           ? sizeof(mlx5_wqe_av)
                                  : transport == TransportType::xrc ? wqe_unit
                                                                    : 0;
    if ((operations & with_windows) != 0 || (plan.options.vendor_operations & key_operations) != 0)
        return address + umr_header + wqe_block;
    return address + wqe_unit * ((operations & atomics) != 0 ? 3 : (operations & rdma) != 0 ? 2 : 1);
}

void plan_sizes(QueuePairPlan& plan, const ibv_qp_cap& wanted) {
    ibv_qp_cap& granted = plan.verbs.cap;
    if (granted.max_recv_wr == 0) {
        granted.max_recv_sge = 0;
    } else {
        granted.max_recv_sge = std::bit_ceil(granted.max_recv_sge);
        granted.max_recv_wr =
            std::max(std::bit_ceil(granted.max_recv_wr), wqe_block / (granted.max_recv_sge * wqe_unit));
    }
    if (granted.max_send_wr == 0) return;

    constexpr std::uint32_t inline_header = sizeof(mlx5_wqe_inl_data_seg);
    const std::uint32_t header = longest_header(plan);
    check_limit("max_inline_data, for a queue pair with these operations,", wanted.max_inline_data,
                longest_entry - header - inline_header);
    check_limit("max_send_sge, for a queue pair with these operations,", granted.max_send_sge,
                (longest_entry - header) / wqe_unit);
    const std::uint32_t data = std::max(granted.max_send_sge * wqe_unit,
                                        wanted.max_inline_data != 0 ? wanted.max_inline_data + inline_header : 0);
    const std::uint32_t entry = round_up(header + data, wqe_block);
    const std::uint32_t size = std::bit_ceil(granted.max_send_wr * entry);
    if (size > most_send_blocks * wqe_block) {
        refuse(EINVAL,
               "{} requests of {} bytes do not fit the largest send ring, of {} bytes. Lower max_send_wr to {}, or "
               "max_send_sge and max_inline_data",
               granted.max_send_wr, entry, most_send_blocks * wqe_block, most_send_blocks * wqe_block / entry);
    }
    granted.max_send_wr = size / entry;
    granted.max_inline_data = std::max(entry, header + inline_header) - header - inline_header;
    plan.options.send_blocks = size / wqe_block;
}

}  // namespace

QueuePairPlan plan_queue_pair(const Device& device, const ibv_qp_init_attr_ex& wanted,
                              const mlx5dv_qp_init_attr& extras) {
    if (extras.comp_mask >= 2 * MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS)
        refuse(EINVAL, "the comp_mask {:#x} of the mlx5 attributes has unknown bits", extras.comp_mask);
    const QpKind kind = kind_of(wanted, extras);
    if (kind == QpKind::dc_target) check_target(wanted, extras);
    const std::uint32_t flags = has(extras, MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS) ? extras.create_flags : 0;
    check_flags(flags, kind);

    if (kind == QpKind::dc_initiator && (wanted.cap.max_recv_wr != 0 || wanted.cap.max_recv_sge != 0))
        refuse(EINVAL, "a DC initiator does not receive: max_recv_wr and max_recv_sge must be 0");

    QueuePairPlan plan = plan_common_part(device, wanted, kind);
    plan.options.frames.sees_tunnels = (flags & MLX5DV_QP_CREATE_TUNNEL_OFFLOADS) != 0;
    plan.options.frames.hears_own_unicast = (flags & MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_UC) != 0;
    plan.options.frames.hears_own_multicast = (flags & MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_MC) != 0;
    if (transport_of(kind) == TransportType::dc) {
        plan.idle_cq = kind == QpKind::dc_target ? wanted.send_cq : wanted.recv_cq;
        if (plan.idle_cq == nullptr) refuse_null(kind == QpKind::dc_target ? "send_cq" : "recv_cq");
    }
    const bool has_operations = has(extras, MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS);
    if (has_operations) plan.options.vendor_operations = checked_operations(extras.send_ops_flags, kind);
    if (plan.options.vendor_operations != 0) plan.options.longest_wqe = longest_wqe;
    plan_scatter(plan, flags, has_operations || (wanted.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0);
    if (kind == QpKind::dc_target) plan.options.dc_key = extras.dc_init_attr.dct_access_key;
    if (kind == QpKind::dc_initiator && has(extras, MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS)) {
        const mlx5dv_dci_streams& streams = extras.dc_init_attr.dci_streams;
        check_limit("log_num_concurent", streams.log_num_concurent, stream_limits.max_log_num_concurent);
        check_limit("log_num_errored", streams.log_num_errored, stream_limits.max_log_num_errored);
        plan.options.failed_streams = static_cast<std::uint16_t>(1U << streams.log_num_errored);
    }
    plan_sizes(plan, wanted.cap);
    return plan;
}

std::optional<Strides> plan_strides(const mlx5dv_wq_init_attr& extras) {
    if (extras.comp_mask > MLX5DV_WQ_INIT_ATTR_MASK_STRIDING_RQ)
        refuse(EINVAL, "the comp_mask {:#x} of the mlx5 attributes has unknown bits", extras.comp_mask);
    if (extras.comp_mask == 0) return std::nullopt;
    const auto power = [](const char* name, std::uint32_t log, std::uint32_t least, std::uint32_t most) {
        if (log < least || log > most) refuse(EINVAL, "{} is {}, and must be {} to {}", name, log, least, most);
        return 1U << log;
    };
    const mlx5dv_striding_rq_init_attr& wanted = extras.striding_rq_attrs;
    return Strides{
        power("single_stride_log_num_of_bytes", wanted.single_stride_log_num_of_bytes,
              stride_limits.min_single_stride_log_num_of_bytes, stride_limits.max_single_stride_log_num_of_bytes),
        power("single_wqe_log_num_of_strides", wanted.single_wqe_log_num_of_strides,
              stride_limits.min_single_wqe_log_num_of_strides, stride_limits.max_single_wqe_log_num_of_strides),
        wanted.two_byte_shift_en != 0 ? 2U : 0U};
}

}  // namespace anyverbs::nic::mlx5
