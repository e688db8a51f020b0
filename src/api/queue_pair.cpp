// Making queue pairs. Their states are in transitions.cpp, and their work in posting.cpp.
#include "anyverbs/verbs/queue_pair.hpp"

#include <algorithm>
#include <bit>

#include "api/creation.hpp"
#include "api/route.hpp"
#include "api/waiting.hpp"

namespace anyverbs {

using namespace detail;

namespace {

constexpr const char* creating = "ibv_create_qp";

ibv_qp_type type_of(Transport transport) {
    switch (transport) {
        case Transport::rc: return IBV_QPT_RC;
        case Transport::uc: return IBV_QPT_UC;
        case Transport::ud: return IBV_QPT_UD;
        case Transport::raw_packet: return IBV_QPT_RAW_PACKET;
        case Transport::xrc_initiator: return IBV_QPT_XRC_SEND;
        case Transport::xrc_target: fail(creating, EINVAL, "an XRC target is made from its XrcDomain");
        case Transport::dc_initiator:
        case Transport::dc_target:
        case Transport::srd: return IBV_QPT_DRIVER;
    }
    fail(creating, EINVAL, "there is no {}", to_string(transport));
}

bool has_send_queue(Transport transport) {
    return transport != Transport::xrc_target && transport != Transport::dc_target;
}

bool can_receive(Transport transport) {
    return transport != Transport::xrc_initiator && transport != Transport::dc_initiator;
}

void check_options(const DeviceNode& device, const QueuePairOptions& options) {
    const std::string& name = device.info.name;
    check_limit(creating, "send_depth", options.send_depth, device.limits.max_qp_wr, name);
    check_limit(creating, "receive_depth", options.receive_depth, deepest_receive_queue(device), name);
    check_limit(creating, "send_pieces", options.send_pieces, device.limits.max_sge, name);
    check_limit(creating, "receive_pieces", options.receive_pieces, device.limits.max_sge, name);
    check_limit(creating, "reads", options.reads.value_or(0), device.limits.max_qp_rd_atom, name);
    check_limit(creating, "ack_timeout", options.ack_timeout, 31, "its field");
    check_limit(creating, "retries", options.retries, 7, "its field");
    check_limit(creating, "rnr_retries", options.rnr_retries, 7, "its field");
    check_limit(creating, "rnr_timer", options.rnr_timer, 31, "its field");
    if (options.transport == Transport::ud || options.transport == Transport::srd) {
        check_limit(creating, "key", options.key, INT32_MAX, "a Q_Key");
    }
    if (options.mtu != 0) mtu_code(options.mtu);
    if (options.unsolicited_writes && options.transport != Transport::srd) {
        fail(creating, EINVAL, "unsolicited_writes is only for SRD");
    }
    if ((options.strips_vlan || options.scatters_fcs || options.header_size != 0) &&
        options.transport != Transport::raw_packet)
        fail(creating, EINVAL, "strips_vlan, scatters_fcs and header_size are only for raw packets");
}

void remember(QueuePairNode& node, const QueuePairOptions& options) {
    check_options(*node.device, options);
    node.options = options;
    node.options.shared_receives = nullptr;
    // It need only differ from that of an earlier queue pair with the same number.
    node.psn = static_cast<std::uint32_t>(Clock::now().time_since_epoch().count()) & 0xffffffU;
}

ibv_gid raw_gid(const Gid& gid) { return std::bit_cast<ibv_gid>(gid); }

}  // namespace

void detail::create_standard_queue_pair(QueuePairNode& node, ibv_qp_init_attr_ex& attributes) {
    ibv_context* context = node.device->raw;
    ibv_qp* made = nullptr;
    if (attributes.comp_mask == IBV_QP_INIT_ATTR_PD) {
        made = verbs().ibv_create_qp(attributes.pd, reinterpret_cast<ibv_qp_init_attr*>(&attributes));
    } else if (const verbs_context* extended = verbs_get_ctx_op(context, create_qp_ex)) {
        made = extended->create_qp_ex(context, &attributes);
    } else {
        errno = EOPNOTSUPP;
    }
    if (const int error = errno; made == nullptr) {
        const std::string& name = node.device->info.name;
        refused(creating, error,
                error == EPERM ? "raw packets need CAP_NET_RAW"
                : error == EOPNOTSUPP
                    ? fmt::format("{} has no {} queue pairs", name, to_string(node.options.transport))
                    : fmt::format("perhaps {} has no room for these depths and pieces with an inline_size of {}", name,
                                  node.options.inline_size));
    }
    node.own(creating, made, verbs().ibv_destroy_qp);
}

ibv_mtu detail::mtu_code(std::uint32_t bytes) {
    if (!std::has_single_bit(bytes) || bytes < 256 || bytes > 4096) {
        fail("QueuePair", EINVAL, "mtu is {}, but must be 256, 512, 1024, 2048 or 4096", bytes);
    }
    return static_cast<ibv_mtu>(std::countr_zero(bytes) - 7);
}

ibv_qp_init_attr_ex detail::plan_queue_pair(QueuePairNode& node, const ProtectionDomain& domain,
                                            const CompletionQueue& sends, const CompletionQueue& receives,
                                            const QueuePairOptions& options) {
    remember(node, options);
    ibv_qp_init_attr_ex attributes{.send_cq = depend<CompletionsNode>(node, sends),
                                   .recv_cq = depend<CompletionsNode>(node, receives),
                                   .qp_type = type_of(options.transport),
                                   .comp_mask = IBV_QP_INIT_ATTR_PD,
                                   .pd = depend<DomainNode>(node, domain)};
    if (options.transport == Transport::raw_packet) {
        attributes.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_MAX_TSO_HEADER;
        attributes.create_flags = (options.strips_vlan ? IBV_QP_CREATE_CVLAN_STRIPPING : 0) |
                                  (options.scatters_fcs ? IBV_QP_CREATE_SCATTER_FCS : 0);
        attributes.max_tso_header = options.header_size;
    } else if (node_of<CompletionsNode>(sends).has_frames || node_of<CompletionsNode>(receives).has_frames) {
        fail(creating, EINVAL, "a completion queue with `frames` is only for raw packets");
    }
    if (has_send_queue(options.transport)) {
        attributes.cap.max_send_wr = options.send_depth;
        attributes.cap.max_send_sge = options.send_pieces;
        attributes.cap.max_inline_data = options.inline_size;
    }
    if (options.shared_receives != nullptr) {
        if (!can_receive(options.transport)) fail(creating, EINVAL, "an initiator cannot have shared_receives");
        attributes.srq = depend<SharedReceivesNode>(node, *options.shared_receives);
    } else if (options.transport == Transport::dc_target) {
        fail(creating, EINVAL, "a DC target needs shared_receives");
    } else if (can_receive(options.transport)) {
        attributes.cap.max_recv_wr = options.receive_depth;
        attributes.cap.max_recv_sge = std::max(options.receive_pieces, 1U);  // EFA's library divides by it.
    }
    return attributes;
}

void detail::finish_queue_pair(QueuePair& owner, const std::shared_ptr<QueuePairNode>& node,
                               const ibv_qp_cap& granted) {
    QueuePairOptions& options = node->options;
    options.send_depth = granted.max_send_wr;
    options.receive_depth = granted.max_recv_wr;
    options.send_pieces = granted.max_send_sge;
    options.receive_pieces = granted.max_recv_sge;
    options.inline_size = granted.max_inline_data;

    const Transport transport = options.transport;
    Inside::Kind direct = Inside::Kind::none;
    if (transport == Transport::ud || transport == Transport::srd) direct = Inside::Kind::datagram;
    if (transport == Transport::rc || transport == Transport::uc || transport == Transport::xrc_initiator ||
        transport == Transport::raw_packet) {
        direct = Inside::Kind::ordinary;
    }
    give(owner, node);
    Inside::route(owner, direct, can_receive(transport) && has_send_queue(transport) && node->raw->srq == nullptr);
}

QueuePairNode::~QueuePairNode() {
    if (mutex.is_torn()) {
        abandon(groups);
        abandon(flows);
    }
    if (!may_destroy()) return;
    for (const auto& [group, lid] : groups) {
        const ibv_gid gid = raw_gid(group);
        chosen_table()->ibv_detach_mcast(raw, &gid, lid);
    }
}

QueuePair detail::make_idle_queue_pair(const ProtectionDomain& domain, const CompletionQueue& sends,
                                       const CompletionQueue& receives, const QueuePairOptions& options) {
    auto node = std::make_shared<QueuePairNode>(node_of<DomainNode>(domain).device);
    ibv_qp_init_attr_ex attributes = plan_queue_pair(*node, domain, sends, receives, options);
    const bool is_dc = options.transport == Transport::dc_initiator || options.transport == Transport::dc_target;
    if (is_dc || would_scatter(*node) || options.mlx5_flags != mlx5::CreateFlags::none ||
        options.mlx5_send_ops != mlx5::SendOps::none) {
        create_mlx5_queue_pair(*node, attributes);
    } else if (options.transport == Transport::srd) {
        create_srd_queue_pair(*node, attributes);
    } else {
        create_standard_queue_pair(*node, attributes);
    }
    QueuePair pair;
    finish_queue_pair(pair, node, attributes.cap);
    return pair;
}

State detail::first_state_of(Transport transport) {
    if (transport == Transport::dc_target) return State::ready_to_receive;
    const bool needs_no_peer = transport == Transport::ud || transport == Transport::srd ||
                               transport == Transport::dc_initiator || transport == Transport::raw_packet;
    return needs_no_peer ? State::ready_to_send : State::init;
}

QueuePair::QueuePair(const ProtectionDomain& domain, const CompletionQueue& sends, const CompletionQueue& receives,
                     const QueuePairOptions& options)
    : QueuePair(make_idle_queue_pair(domain, sends, receives, options)) {
    move_to(first_state_of(options.transport));
}

QueuePair::QueuePair(const XrcDomain& domain, const QueuePairOptions& options) {
    auto node = std::make_shared<QueuePairNode>(node_of<XrcDomainNode>(domain).device);
    remember(*node, options);
    node->options.transport = Transport::xrc_target;
    ibv_qp_init_attr_ex attributes{
        .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = depend<XrcDomainNode>(*node, domain)};
    create_standard_queue_pair(*node, attributes);
    finish_queue_pair(*this, node, {});
    move_to(State::init);
}

std::uint32_t QueuePair::number() const { return node_of<QueuePairNode>(*this).raw->qp_num; }

const QueuePairOptions& QueuePair::options() const { return node_of<QueuePairNode>(*this).options; }

Address QueuePair::address() const {
    const auto& node = node_of<QueuePairNode>(*this);
    if (node.options.transport == Transport::raw_packet)
        fail("QueuePair::address", EOPNOTSUPP,
             "raw packets go by their own headers. The port's MAC is ethernet::mac()");
    const LocalEnd local(owner_of<Device>(node.device), node.options.path);
    const auto port_mtu = static_cast<std::uint16_t>(128U << local.port.active_mtu);
    return {.transport = node.options.transport,
            .gid = local.source.gid,
            .lid = local.port.lid,
            .number = node.raw->qp_num,
            .key = node.options.key,
            .psn = node.psn,
            .mtu = node.options.mtu != 0 ? std::min(node.options.mtu, port_mtu) : port_mtu,
            .reads = node.options.reads.value_or(std::min(node.device->limits.max_qp_rd_atom, UINT8_MAX))};
}

void QueuePair::attach(const Gid& group, std::uint16_t lid) {
    auto& node = node_of<QueuePairNode>(*this);
    const std::lock_guard guard(node.mutex);
    if (node.is_inherited()) fail_inherited(QueuePairNode::name);
    if (std::ranges::count(node.groups, std::pair(group, lid)) != 0) return;
    node.groups.reserve(node.groups.size() + 1);
    const ibv_gid gid = raw_gid(group);
    check("ibv_attach_mcast", verbs().ibv_attach_mcast(raw(), &gid, lid));
    node.groups.emplace_back(group, lid);
}

void QueuePair::detach(const Gid& group, std::uint16_t lid) {
    auto& node = node_of<QueuePairNode>(*this);
    const std::lock_guard guard(node.mutex);
    if (node.is_inherited()) fail_inherited(QueuePairNode::name);
    const ibv_gid gid = raw_gid(group);
    check("ibv_detach_mcast", verbs().ibv_detach_mcast(raw(), &gid, lid));
    std::erase(node.groups, std::pair(group, lid));
}

}  // namespace anyverbs
