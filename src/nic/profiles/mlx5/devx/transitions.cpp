// The commands that change and read the state of a queue pair, as attributes for the rules that verbs have too.
#include <algorithm>
#include <array>
#include <bit>
#include <mutex>
#include <span>

#include "nic/base/explain.hpp"
#include "nic/profiles/mlx5/devx/handlers.hpp"
#include "nic/profiles/mlx5/work_rings.hpp"
#include "nic/profiles/mlx5/wqe_format.hpp"
#include "nic/protocol/causes.hpp"

namespace anyverbs::nic::mlx5::devx {
namespace {

// Bits of opt_param_mask.
enum Optional : std::uint32_t { read = 0x2, atomic = 0x4, write = 0x8, partition = 0x10, rnr_timer = 0x40 };

constexpr std::uint32_t plain_atomic_mode = 1;
constexpr std::uint32_t masked_atomic_mode = 3;

// By ibv_qp_state.
constexpr std::array<std::uint8_t, 7> state_codes{0, 1, 2, 3, 5, 4, 6};

struct Change {
    ibv_qp_attr attributes;
    int mask;
};

ibv_qp_attr attributes_of(QueuePair& queue_pair) {
    const Guard guard(queue_pair.lock_worker(), std::adopt_lock);
    queue_pair.check_not_inherited();
    queue_pair.worker().catch_up();
    ibv_qp_attr attributes = queue_pair.attributes();
    if (queue_pair.state() >= IBV_QPS_RTS) attributes.sq_psn = queue_pair.requester().psn();
    if (queue_pair.state() >= IBV_QPS_RTR) attributes.rq_psn = psn_at(queue_pair.record().position);
    return attributes;
}

void take_rights(Input context, std::uint32_t chosen, Change& change) {
    const auto take = [&](Optional bit, std::uint32_t all, std::uint32_t given) {
        if ((chosen & bit) == 0) return;
        change.attributes.qp_access_flags = (change.attributes.qp_access_flags & ~all) | given;
        change.mask |= IBV_QP_ACCESS_FLAGS;
    };
    take(read, IBV_ACCESS_REMOTE_READ, right_in(context, qpc::rre, IBV_ACCESS_REMOTE_READ));
    take(write, IBV_ACCESS_REMOTE_WRITE, right_in(context, qpc::rwe, IBV_ACCESS_REMOTE_WRITE));
    take(atomic, IBV_ACCESS_REMOTE_ATOMIC | only_plain_atomics, atomic_rights(context, qpc::rae, qpc::atomic_mode));
}

ibv_ah_attr address_in(const Device& device, Input path) {
    ibv_ah_attr address{.dlid = path.as<std::uint16_t>(ads::rlid), .sl = path.as<std::uint8_t>(ads::sl), .port_num = 1};
    if (!device.is_ethernet() && !path.has(ads::grh)) return address;
    address.is_global = 1;
    address.grh = {.flow_label = path.as<std::uint32_t>(ads::flow_label),
                   .sgid_index = static_cast<std::uint8_t>(path.within(ads::src_addr_index, 0, device.gid_count() - 1)),
                   .hop_limit = path.as<std::uint8_t>(ads::hop_limit),
                   .traffic_class = path.as<std::uint8_t>(ads::tclass)};
    path.copy(ads::rgid_rip, &address.grh.dgid);
    if (!device.is_ethernet()) return address;
    if (device.gid_type(address.grh.sgid_index) == IBV_GID_TYPE_ROCE_V2) {
        path.within(ads::udp_sport, first_roce_source_port, UINT16_MAX);
        address.grh.traffic_class = static_cast<std::uint8_t>(path.get(ads::dscp) << 2);
    }
    if (!path.has(ads::rmac))
        explain(
            "rmac is zero, and on hardware no packet would arrive. Copy it from the address vector of an address "
            "handle");
    return address;
}

void take_identity(Input context, Change& change) {
    const Input path = context.from(qpc::primary_address_path);
    change.attributes.pkey_index = static_cast<std::uint16_t>(path.within(ads::pkey_index, 0, 0));
    change.attributes.port_num = static_cast<std::uint8_t>(path.within(ads::vhca_port_num, 1, 1));
    change.mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT;
}

void take_responder(const QueuePair& queue_pair, Input context, Change& change) {
    ibv_qp_attr& attributes = change.attributes;
    attributes.path_mtu = static_cast<ibv_mtu>(context.within(qpc::mtu, IBV_MTU_256, queue_pair.device().mtu()));
    context.within(qpc::log_msg_max, 0, log_longest_message);
    change.mask |= IBV_QP_PATH_MTU;
    if (queue_pair.qp_kind() == QpKind::dc_initiator) return;
    attributes.ah_attr = address_in(queue_pair.device(), context.from(qpc::primary_address_path));
    attributes.dest_qp_num = context.as<std::uint32_t>(qpc::remote_qpn);
    attributes.rq_psn = context.as<std::uint32_t>(qpc::next_rcv_psn);
    attributes.max_dest_rd_atomic =
        static_cast<std::uint8_t>(1U << context.within(qpc::log_rra_max, 0, log_deepest_reads));
    attributes.min_rnr_timer = context.as<std::uint8_t>(qpc::min_rnr_nak);
    change.mask |= IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
}

void take_requester(Input context, Change& change) {
    ibv_qp_attr& attributes = change.attributes;
    attributes.sq_psn = context.as<std::uint32_t>(qpc::next_send_psn);
    attributes.timeout = context.from(qpc::primary_address_path).as<std::uint8_t>(ads::ack_timeout);
    attributes.retry_cnt = context.as<std::uint8_t>(qpc::retry_count);
    attributes.rnr_retry = context.as<std::uint8_t>(qpc::rnr_retry);
    attributes.max_rd_atomic = static_cast<std::uint8_t>(1U << context.within(qpc::log_sra_max, 0, log_deepest_reads));
    change.mask |= IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
}

void describe_path(const ibv_qp_attr& attributes, bool is_ethernet, Output path) noexcept {
    const ibv_ah_attr& address = attributes.ah_attr;
    path.set(ads::vhca_port_num, attributes.port_num);
    path.set(ads::ack_timeout, attributes.timeout);
    path.set(ads::rlid, is_ethernet ? 0 : address.dlid);
    path.set(ads::sl, address.sl);
    if (address.is_global == 0) return;
    path.set(ads::grh, is_ethernet ? 0 : 1);
    path.set(ads::src_addr_index, address.grh.sgid_index);
    path.set(ads::hop_limit, address.grh.hop_limit);
    path.set(ads::flow_label, address.grh.flow_label);
    path.set(is_ethernet ? ads::dscp : ads::tclass, address.grh.traffic_class >> (is_ethernet ? 2 : 0));
    path.copy(ads::rgid_rip, std::as_bytes(std::span(address.grh.dgid.raw)));
    if (const auto mac = mac_of(address.grh.dgid); is_ethernet) path.copy(ads::rmac, std::as_bytes(std::span(mac)));
}

std::uint32_t log_of_depth(std::uint8_t depth) noexcept { return std::bit_width(std::max<unsigned>(depth, 1)) - 1; }

}  // namespace

std::uint32_t atomic_rights(Input context, const Field& enable, const Field& mode) {
    if (!context.has(enable) || !context.has(mode)) return 0;
    return IBV_ACCESS_REMOTE_ATOMIC | (context.get(mode) == plain_atomic_mode ? only_plain_atomics : 0);
}

void change_state(QueuePair& queue_pair, Input input) {
    if (queue_pair.qp_kind() != QpKind::rc && queue_pair.qp_kind() != QpKind::dc_initiator)
        reject_unsupported(Status::bad_parameter, "DevX changes only RC queue pairs and DC initiators");
    const Input context = input.from(qp_command::qpc);
    auto chosen = input.as<std::uint32_t>(qp_command::opt_param_mask);
    Change change{attributes_of(queue_pair), IBV_QP_STATE};
    const auto go = [&state = change.attributes.qp_state](ibv_qp_state from, ibv_qp_state to) {
        if (state != from)
            reject(Status::bad_queue_pair_state, "it is for a queue pair in {}, and the state is {}", name_of(from),
                   name_of(state));
        state = to;
    };
    switch (input.opcode()) {
        case Opcode::reset_to_init:
            go(IBV_QPS_RESET, IBV_QPS_INIT);
            take_identity(context, change);
            chosen = read | write | atomic;
            break;
        case Opcode::init_to_init: go(IBV_QPS_INIT, IBV_QPS_INIT); break;
        case Opcode::init_to_rtr:
            go(IBV_QPS_INIT, IBV_QPS_RTR);
            take_responder(queue_pair, context, change);
            break;
        case Opcode::rtr_to_rts:
            go(IBV_QPS_RTR, IBV_QPS_RTS);
            take_requester(context, change);
            break;
        case Opcode::rts_to_rts: go(IBV_QPS_RTS, IBV_QPS_RTS); break;
        case Opcode::to_error:
            if (change.attributes.qp_state == IBV_QPS_RESET)
                reject(Status::bad_queue_pair_state, "a queue pair in RESET cannot go to ERR. Move it to INIT first");
            return queue_pair.modify_on_card({.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
        default: return queue_pair.modify_on_card({.qp_state = IBV_QPS_RESET}, IBV_QP_STATE);
    }
    if ((chosen & partition) != 0) context.from(qpc::primary_address_path).within(ads::pkey_index, 0, 0);
    if (queue_pair.qp_kind() == QpKind::rc) take_rights(context, chosen, change);
    if ((chosen & rnr_timer) != 0 && change.attributes.qp_state == IBV_QPS_RTS) {
        change.attributes.min_rnr_timer = context.as<std::uint8_t>(qpc::min_rnr_nak);
        change.mask |= IBV_QP_MIN_RNR_TIMER;
    }
    queue_pair.modify_on_card(change.attributes, change.mask);
    const Guard guard(queue_pair.lock_worker(), std::adopt_lock);
    if (input.opcode() == Opcode::init_to_rtr && queue_pair.rings() != nullptr)
        static_cast<QueuePairRings*>(queue_pair.rings())->limit_messages(1U << context.get(qpc::log_msg_max));
}

void query_queue_pair(QueuePair& queue_pair, Output output) {
    constexpr std::array<std::uint8_t, 7> services{0, 1, 2, 3, 3, 5, 5};  // By QpKind.
    constexpr std::uint32_t migrated = 3;
    const ibv_qp_attr attributes = attributes_of(queue_pair);
    const auto allows = [&](std::uint32_t right) { return (attributes.qp_access_flags & right) != 0 ? 1U : 0U; };
    const Output context = output.from(qp_command::qpc);
    context.set(qpc::state, state_codes[attributes.qp_state]);
    context.set(qpc::st, services[static_cast<std::size_t>(queue_pair.qp_kind())]);
    context.set(qpc::pm_state, migrated);
    context.set(qpc::pd, queue_pair.pdn());
    if (queue_pair.sends()) context.set(qpc::cqn_snd, queue_pair.send_completions().number());
    if (const ibv_cq* receives = queue_pair.verbs()->recv_cq)
        context.set(qpc::cqn_rcv, CompletionQueue::from(receives).number());
    context.set(qpc::mtu, attributes.path_mtu);
    const auto* rings = static_cast<const QueuePairRings*>(queue_pair.rings());
    context.set(qpc::log_msg_max,
                std::min<std::uint32_t>(rings != nullptr ? std::bit_width(rings->longest_message()) - 1 : 31,
                                        log_longest_message));
    context.set(qpc::remote_qpn, attributes.dest_qp_num);
    context.set(qpc::log_sra_max, log_of_depth(attributes.max_rd_atomic));
    context.set(qpc::log_rra_max, log_of_depth(attributes.max_dest_rd_atomic));
    context.set(qpc::retry_count, attributes.retry_cnt);
    context.set(qpc::rnr_retry, attributes.rnr_retry);
    context.set(qpc::min_rnr_nak, attributes.min_rnr_timer);
    context.set(qpc::next_send_psn, attributes.sq_psn);
    context.set(qpc::next_rcv_psn, attributes.rq_psn);
    context.set(qpc::rre, allows(IBV_ACCESS_REMOTE_READ));
    context.set(qpc::rwe, allows(IBV_ACCESS_REMOTE_WRITE));
    context.set(qpc::rae, allows(IBV_ACCESS_REMOTE_ATOMIC));
    context.set(qpc::atomic_mode, allows(IBV_ACCESS_REMOTE_ATOMIC) *
                                      (allows(only_plain_atomics) != 0 ? plain_atomic_mode : masked_atomic_mode));
    describe_path(attributes, queue_pair.device().is_ethernet(), context.from(qpc::primary_address_path));
}

}  // namespace anyverbs::nic::mlx5::devx
