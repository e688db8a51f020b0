// Making an endpoint's queues, and restarting those that an error has stopped. Only here do the transports differ much.
#include "api/endpoint/queues.hpp"

#include <sys/random.h>

#include <algorithm>

#include "anyverbs/vendors/efa.hpp"
#include "anyverbs/vendors/mlx5.hpp"
#include "api/creation.hpp"
#include "api/wire.hpp"

namespace anyverbs {

using namespace detail;

namespace {

constexpr std::uint32_t unpolled_writes = 1024;  // Peers' writes with an immediate that can wait for a poll.
constexpr std::uint32_t most_initiators = 1024;
constexpr std::uint8_t retry_for_ever = 7;

// It tells an endpoint from an earlier one with the same queue pair number.
std::uint32_t random_key() {
    std::uint32_t key = 0;
    if (getrandom(&key, sizeof key, 0) != sizeof key) throw Error("getrandom", errno, "");
    return key & INT32_MAX;
}

void check_options(const EndpointOptions& options, const EndpointLimits& limits, const std::string& device) {
    constexpr const char* call = EndpointNode::name;
    if (options.send_depth == 0 || options.receive_depth == 0 || options.initiators == 0) {
        fail(call, EINVAL, "send_depth, receive_depth and initiators must each be at least 1");
    }
    check_limit(call, "send_depth", options.send_depth, limits.max_depth, device);
    check_limit(call, "receive_depth", options.receive_depth, limits.max_receive_depth, device);
    check_limit(call, "initiators", options.initiators, most_initiators, "an endpoint");
    check_limit(call, "rnr_retries", options.rnr_retries, retry_for_ever, "its field");
    if (options.rnr_retries != retry_for_ever && limits.transport == Transport::srd && !limits.rnr_retries) {
        fail(call, EOPNOTSUPP, "{} always retries for ever. Leave rnr_retries at 7", device);
    }
}

}  // namespace

EndpointLimits endpoint_limits(const Device& device, EndpointType type, std::uint8_t port) {
    const auto& node = node_of<DeviceNode>(device);
    const ibv_port_attr link = device.port(port);
    // A ConnectX counts its limit in blocks, of which a request takes several.
    const auto depth = static_cast<std::uint32_t>(std::min(node.limits.max_qp_wr, 4096));
    const std::uint32_t receive_depth = std::min(deepest_receive_queue(node), 8192U);
    const bool reliable = type == EndpointType::reliable;
    // A datagram's header takes one piece.
    const auto pieces =
        static_cast<std::uint32_t>(std::min<int>(EndpointLimits::max_pieces, node.limits.max_sge - (reliable ? 0 : 1)));
    if (efa::is_supported(device)) {
        const efa::Capabilities can = efa::capabilities(device);
        return {.transport = reliable ? Transport::srd : Transport::ud,
                .max_message = link.max_msg_sz,
                .max_read = reliable && can.read ? can.max_rdma_size : 0,
                .max_write = reliable && can.write ? can.max_rdma_size : 0,
                .max_inline = std::min(inline_limit, can.max_inline_size),
                .max_depth = depth,
                .max_receive_pieces = pieces,
                .rnr_retries = reliable && can.rnr_retry,
                .max_receive_depth = receive_depth};
    }
    if (!reliable) {
        return {.max_message = 128U << link.active_mtu,
                .max_inline = inline_limit,
                .max_depth = depth,
                .max_receive_pieces = pieces,
                .max_receive_depth = receive_depth};
    }
    if (!mlx5::is_supported(device)) {
        fail(EndpointNode::name, EOPNOTSUPP,
             "the reliable type needs SRD (an EFA device) or DC (an mlx5 device), and {} has neither. Use the "
             "datagram type or a Connection. {}",
             node.info.name, remedy_for_kind(node));
    }
    return {.transport = Transport::dc_target,
            .max_message = link.max_msg_sz - signature_size,
            .max_read = link.max_msg_sz,
            .max_write = link.max_msg_sz,
            .max_inline = inline_limit,
            .max_depth = depth,
            .rnr_retries = true,
            .max_receive_depth = receive_depth};
}

EndpointNode::EndpointNode(std::shared_ptr<PeersNode> table, const EndpointOptions& chosen, const EndpointParts& parts)
    : peers(std::move(table)), limits(peers->limits), options(chosen), is_dc(limits.transport == Transport::dc_target) {
    const Device device = peers->domain.device();
    check_options(options, limits, device.info().name);
    const bool is_ud = limits.transport == Transport::ud;
    address = {.transport = limits.transport,
               .gid = peers->local.source.gid,
               .lid = peers->local.port.lid,
               .key = is_ud ? 0 : random_key(),
               .names_senders = is_dc && options.names_senders};

    header_size = is_ud ? sizeof(ibv_grh) : address.names_senders ? signature_size : 0;
    reads_headers = header_size != 0 && options.names_senders && !peers->is_efa;
    headers.resize(header_offset(reads_headers ? options.receive_depth : 1));
    header_region = MemoryRegion(peers->domain, headers);
    header_memory = header_region.slice();
    for (std::uint32_t place = 0; reads_headers && place < options.receive_depth; ++place) {
        free_headers.push_back(place);
    }
    held_work.reserve(options.send_depth);
    held_sends.reserve(options.send_depth);
    held_requests.reserve(options.receive_depth);
    held_receives.reserve(options.receive_depth);

    completions = CompletionQueue(device, {.depth = options.send_depth + options.receive_depth + unpolled_writes + 1});
    lanes.reserve(is_dc ? options.initiators : 1);
    recent = &add_lane(is_dc ? Transport::dc_initiator : limits.transport, parts);
    address.number = recent->number;
    if (is_dc) open_message_target();
    if (limits.max_write != 0 && !options.writes_take_receives) open_write_target(parts);
    store(headers.data(), signature_of(address));

    const std::lock_guard guard(peers->mutex);
    peers->endpoints.push_back(this);
}

Lane& EndpointNode::add_lane(Transport transport, const EndpointParts& parts) {
    constexpr std::uint32_t pieces = EndpointLimits::max_pieces;
    const bool is_srd = transport == Transport::srd;
    QueuePair pair =
        make_idle_queue_pair(peers->domain, parts.send_completions != nullptr ? *parts.send_completions : completions,
                             parts.receive_completions != nullptr ? *parts.receive_completions : completions,
                             {.transport = transport,
                              .send_depth = options.send_depth,
                              .receive_depth = options.receive_depth,
                              .send_pieces = is_dc ? pieces + 1 : pieces,
                              .receive_pieces = limits.max_receive_pieces + (is_srd ? 0 : 1),
                              .inline_size = limits.max_inline + (is_dc ? signature_size : 0),
                              .key = address.key,
                              .path = peers->local.path,
                              .rnr_retries = options.rnr_retries});
    if (parts.on_made) parts.on_made(pair.raw(), false);
    pair.move_to(State::ready_to_send);
    const auto& made = node_of<QueuePairNode>(pair);
    Lane& lane = lanes.emplace_back(
        Lane{.number = made.raw->qp_num, .builders = made.builders, .mlx5_builders = made.mlx5_builders});
    lane.pair = std::move(pair);
    return lane;
}

QueuePair EndpointNode::dc_target(const SharedReceiveQueue& receives) const {
    return QueuePair(peers->domain, completions,
                     {.transport = Transport::dc_target,
                      .shared_receives = &receives,
                      .access = Access::remote_read | Access::remote_write,
                      .key = address.key,
                      .path = peers->local.path});
}

void EndpointNode::open_message_target() {
    const std::uint32_t pieces = EndpointLimits::max_pieces + (header_size != 0 ? 1 : 0);
    message_receives = SharedReceiveQueue(peers->domain, {.depth = options.receive_depth, .pieces = pieces});
    message_target = dc_target(message_receives);
    address.number = message_target.number();
}

// EFA could take such writes with no receive at all, but then nothing would keep them from overrunning `completions`.
void EndpointNode::open_write_target(const EndpointParts& parts) {
    if (is_dc) {
        write_receives = SharedReceiveQueue(peers->domain, {.depth = unpolled_writes});
        write_target = dc_target(write_receives);
    }
    while (!write_target || write_target.number() == 0) {  // EFA has that number, but in an address it means none.
        write_target = make_idle_queue_pair(peers->domain, completions, completions,
                                            {.transport = Transport::srd,
                                             .send_depth = 1,
                                             .receive_depth = unpolled_writes,
                                             .key = address.key,
                                             .path = peers->local.path});
    }
    if (parts.on_made) parts.on_made(write_target.raw(), true);
    if (!is_dc) write_target.move_to(State::ready_to_send);
    for (std::uint32_t i = 0; i < unpolled_writes; ++i) await_remote_write();
    address.write_number = write_target.number();
}

// There is room, since each replaces one that has been polled. EFA takes no receive without a piece.
void EndpointNode::await_remote_write() noexcept {
    ibv_sge nothing{header_memory.address, 0, header_memory.key};
    ibv_recv_wr request{.wr_id = remote_write_id, .sg_list = &nothing, .num_sge = is_dc ? 0 : 1};
    ibv_recv_wr* refused = nullptr;
    is_dc ? ibv_post_srq_recv(write_receives.raw(), &request, &refused)
          : ibv_post_recv(write_target.raw(), &request, &refused);
}

Lane* EndpointNode::find_lane(std::uint64_t peer) {
    Lane* idle = nullptr;
    for (Lane& lane : lanes) {
        if (lane.stopped) continue;
        if (lane.peer == peer) return recent = &lane;
        if (idle == nullptr && lane.under_way == 0) idle = &lane;
    }
    if (idle == nullptr && is_dc && lanes.size() < options.initiators) {
        try {
            idle = &add_lane(Transport::dc_initiator);
        } catch (const Error&) {  // The device has no more. Those that we have will come free.
            options.initiators = lanes.size();
        }
    }
    if (idle == nullptr) {
        if (fault && sends_under_way == 0) std::rethrow_exception(fault);
        return nullptr;
    }
    idle->peer = peer;
    return recent = idle;
}

// SRD and UD stop only for a fault at this end, and some devices then stop the receive queue too.
void EndpointNode::note_failure(Lane& lane, Status status) noexcept {
    if (lane.stopped || is_dc) {
        lane.stopped = true;
        return;
    }
    if (status >= Status::remote_invalid_request && status < Status::fatal_error) return;
    try {
        const State state = lane.pair.state();
        lane.stopped = state != State::ready_to_send;
        if (state == State::error) stop_receives();
    } catch (...) {
        lane.stopped = true;
    }
}

// Not every device flushes, unasked, what was posted after the error.
void EndpointNode::stop_receives() noexcept {
    receives_stopped = true;
    ibv_qp_attr error{.qp_state = IBV_QPS_ERR};
    before_waiting();
    chosen_table()->ibv_modify_qp(recent->pair.raw(), &error, IBV_QP_STATE);
}

// A reset forgets work and purges completions, so it waits until there are none.
void EndpointNode::restart_if_drained(Lane& lane) noexcept {
    if (lane.under_way != 0) return;
    try {
        if (is_dc) {
            lane.pair.move_to(State::reset);
        } else if (lane.pair.state() == State::error) {
            if (!receives_stopped) stop_receives();
            if (receives_under_way != 0) return;
        }
        lane.pair.move_to(State::ready_to_send);
        lane.stopped = receives_stopped = false;
        lane.peer = 0;  // Its peer may have another lane by now.
        fault = nullptr;
    } catch (...) {
        fault = std::current_exception();
    }
}

Endpoint detail::make_endpoint(const AddressTable& peers, const EndpointOptions& options, const EndpointParts& parts) {
    const std::shared_ptr<EndpointNode> node = std::make_unique<EndpointNode>(share<PeersNode>(peers), options, parts);
    linger_at_exit(node, ExitStage::last);
    Endpoint endpoint;
    Inside::set(endpoint, (node->is_dc ? node->message_target : node->recent->pair).raw(), node);
    return endpoint;
}

Endpoint::Endpoint(const AddressTable& peers, const EndpointOptions& options)
    : Endpoint(make_endpoint(peers, options, {})) {}

const EndpointAddress& Endpoint::address() const { return node_of<EndpointNode>(*this).address; }

const EndpointLimits& Endpoint::limits() const { return node_of<EndpointNode>(*this).limits; }

}  // namespace anyverbs
