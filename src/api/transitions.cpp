// The states of a queue pair, and the attributes that each transport needs to reach them.
#include <algorithm>

#include "anyverbs/vendors/efa.hpp"
#include "anyverbs/verbs/queue_pair.hpp"
#include "api/creation.hpp"
#include "api/route.hpp"

namespace anyverbs {

using namespace detail;

namespace {

// The mask of each step, besides IBV_QP_STATE.
struct Masks {
    int init;
    int ready_to_receive;
    int ready_to_send;
};

Masks masks_of(Transport transport) {
    constexpr int port = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    constexpr int guarded = port | IBV_QP_ACCESS_FLAGS;
    constexpr int peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    constexpr int responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    constexpr int requester =
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    switch (transport) {
        case Transport::rc: return {guarded, peer | responder, requester};
        case Transport::uc: return {guarded, peer, IBV_QP_SQ_PSN};
        case Transport::xrc_initiator: return {guarded, peer, requester};
        case Transport::xrc_target: return {guarded, peer | responder, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT};
        case Transport::dc_initiator: return {port, IBV_QP_AV | IBV_QP_PATH_MTU, requester};
        case Transport::dc_target: return {guarded, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER, 0};
        case Transport::raw_packet: return {IBV_QP_PORT, 0, 0};
        default: return {port | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN};
    }
}

bool is_connected(Transport transport) { return (masks_of(transport).ready_to_receive & IBV_QP_DEST_QPN) != 0; }

Transport partner_of(Transport transport) {
    if (transport == Transport::xrc_initiator) return Transport::xrc_target;
    return transport == Transport::xrc_target ? Transport::xrc_initiator : transport;
}

Access remote_rights(const QueuePairNode& node) {
    Access possible = Access::remote_write;
    if (node.options.transport != Transport::uc) {
        possible = possible | Access::remote_read;
        if (node.device->limits.atomic_cap != IBV_ATOMIC_NONE) possible = possible | Access::remote_atomic;
    }
    return node.options.access.value_or(possible) & possible;
}

// Every attribute that any step needs. A transport with no peer takes its port and GID from a route to itself.
ibv_qp_attr attributes_of(const QueuePairNode& node, const Address& own) {
    const QueuePairOptions& options = node.options;
    const Address& peer = node.peer ? *node.peer : own;
    const int most_reads = std::min<int>({own.reads, peer.reads, node.device->limits.max_qp_init_rd_atom});
    const bool has_path = (masks_of(options.transport).ready_to_receive & IBV_QP_AV) != 0;
    return {.path_mtu = has_path ? mtu_code(std::min(own.mtu, peer.mtu)) : ibv_mtu{},
            .qkey = static_cast<std::uint32_t>(options.key),
            .rq_psn = peer.psn,
            .sq_psn = own.psn,
            .dest_qp_num = peer.number,
            .qp_access_flags = static_cast<unsigned>(remote_rights(node)),
            .ah_attr = LocalEnd(owner_of<Device>(node.device), options.path).route_to(peer),
            .max_rd_atomic = static_cast<std::uint8_t>(most_reads),
            .max_dest_rd_atomic = own.reads,
            .min_rnr_timer = options.rnr_timer,
            .port_num = options.path.port,
            .timeout = options.ack_timeout,
            .retry_cnt = options.retries,
            .rnr_retry = options.rnr_retries};
}

}  // namespace

std::string to_string(State state) {
    constexpr std::array names{"reset",      "init", "ready_to_receive", "ready_to_send", "send_drained",
                               "send_error", "error"};
    const auto index = static_cast<std::size_t>(state);
    return index < names.size() ? names[index] : fmt::format("state {}", index);
}

State QueuePair::state() const {
    const auto& node = node_of<QueuePairNode>(*this);
    // A DC target has nothing on the device to ask before it is ready.
    if (node.options.transport == Transport::dc_target && node.raw->state < IBV_QPS_RTR) {
        return static_cast<State>(node.raw->state);
    }
    ibv_qp_attr result{};
    ibv_qp_init_attr initial{};
    check("ibv_query_qp", verbs().ibv_query_qp(node.raw, &result, IBV_QP_STATE, &initial));
    return static_cast<State>(result.qp_state);
}

ibv_qp_attr QueuePair::attributes() const {
    const auto& node = node_of<QueuePairNode>(*this);
    // Some devices refuse to be asked for what a transport does not have.
    const Masks masks = masks_of(node.options.transport);
    int mask = IBV_QP_STATE | masks.init | masks.ready_to_receive | masks.ready_to_send;
    if (node.options.transport != Transport::dc_target) mask |= IBV_QP_CAP;
    ibv_qp_attr result{};
    ibv_qp_init_attr initial{};
    check("ibv_query_qp", verbs().ibv_query_qp(node.raw, &result, mask, &initial));
    return result;
}

void QueuePair::modify(const ibv_qp_attr& attributes, int mask) {
    const auto& node = node_of<QueuePairNode>(*this);
    ibv_qp_attr copy = attributes;
    const auto from = static_cast<State>(node.raw->state);
    before_waiting();
    const int error = verbs().ibv_modify_qp(node.raw, &copy, mask);
    if (error == 0) return;
    const State to = (mask & IBV_QP_STATE) != 0 ? static_cast<State>(attributes.qp_state) : from;
    const bool unreachable = error == ETIMEDOUT || error == ENETUNREACH || error == EHOSTUNREACH;
    refused("ibv_modify_qp", error,
            fmt::format("{} queue pair {:#x} cannot go from {} to {} with mask {:#x}{}",
                        to_string(node.options.transport), node.raw->qp_num, to_string(from), to_string(to), mask,
                        unreachable ? ": the peer's GID is out of reach. Try another Path::gid_index" : ""));
}

void QueuePair::connect(const Address& peer) {
    constexpr const char* call = "QueuePair::connect";
    auto& node = node_of<QueuePairNode>(*this);
    const Transport transport = node.options.transport;
    if (!is_connected(transport)) {
        fail(call, EINVAL, "{} has no connections. Give each request a destination {}", to_string(transport),
             transport == Transport::raw_packet ? "in its Ethernet header" : "with Work::to()");
    }
    if (peer.transport != partner_of(transport)) {
        fail(call, EINVAL, "{} connects to {}, but the peer is {}", to_string(transport),
             to_string(partner_of(transport)), to_string(peer.transport));
    }
    if (const State now = state(); now != State::reset && now != State::init && now != State::error) {
        fail(call, EISCONN, "it is {} already. Move it to reset first", to_string(now));
    }
    node.peer = peer;
    move_to(State::ready_to_send);
}

void QueuePair::move_to(State goal) {
    constexpr const char* call = "QueuePair::move_to";
    const auto& node = node_of<QueuePairNode>(*this);
    const Transport transport = node.options.transport;
    State now = state();
    if (now == goal) return;
    if (goal < State::reset || goal > State::error || goal == State::send_error) {
        fail(call, EINVAL, "a queue pair cannot be moved to {}", to_string(goal));
    }
    if (transport == Transport::dc_target && (goal > State::ready_to_receive || goal < now)) {
        fail(call, EINVAL, "a DC target works in ready_to_receive, and cannot leave it. Close it instead");
    }
    const bool needs_peer = goal > State::init && goal != State::error && is_connected(transport);
    const bool is_sending = now >= State::ready_to_send && now != State::error;
    if (needs_peer && !node.peer && !(is_sending && goal >= State::ready_to_send)) {
        fail(call, ENOTCONN, "{} needs a peer. Call connect()", to_string(goal));
    }

    ibv_qp_attr attributes{};
    const auto step = [&](State next, int mask = 0) {
        attributes.qp_state = static_cast<ibv_qp_state>(next);
        modify(attributes, IBV_QP_STATE | mask);
        now = next;
    };
    if (goal == State::reset || (goal == State::error && now != State::reset)) return step(goal);

    Masks masks = masks_of(transport);
    if (transport == Transport::srd && efa::capabilities(owner_of<Device>(node.device)).rnr_retry) {
        masks.ready_to_send |= IBV_QP_RNR_RETRY;
    }
    attributes = transport == Transport::raw_packet ? ibv_qp_attr{.port_num = node.options.path.port}
                                                    : attributes_of(node, address());
    const bool must_start_over =
        now == State::error || (now == State::send_error && transport == Transport::raw_packet);
    if (must_start_over || (goal < now && goal < State::ready_to_send)) step(State::reset);
    if (now == State::reset) step(State::init, masks.init);
    if (goal == State::error) return step(goal);
    if (now == State::init && goal > now) step(State::ready_to_receive, masks.ready_to_receive);
    if (now == State::ready_to_receive && goal > now) step(State::ready_to_send, masks.ready_to_send);
    // A driver may not know that the card has stopped the send queue.
    attributes.cur_qp_state = static_cast<ibv_qp_state>(now);
    if (now > State::ready_to_send) step(State::ready_to_send, now == State::send_error ? IBV_QP_CUR_STATE : 0);
    if (now != goal) step(goal);
}

}  // namespace anyverbs
