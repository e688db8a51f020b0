// An id's life: the steps of listening, connecting and joining, and the waits of a synchronous id.
#include <algorithm>
#include <cstring>

#include "api/cm/nodes.hpp"
#include "api/waiting.hpp"

namespace anyverbs {

using namespace detail;

void RawId::leave_groups() noexcept {
    if (mutex.is_torn()) abandon(groups);
    for (sockaddr_storage& group : groups) chosen_table()->rdma_leave_multicast(raw, generic(group));
    groups.clear();
}

RawId::~RawId() {
    if (mutex.is_torn()) abandon(groups);
    if (raw == nullptr || !may_destroy()) return;
    before_waiting();
    const std::lock_guard guard(channel->fetching);
    leave_groups();
    chosen_table()->rdma_destroy_id(raw);
}

// No lock guards what a step changes, and a thread of the parent may have been in one.
IdNode::~IdNode() {
    if (!is_inherited()) return;
    abandon(goal);
    abandon(last);
    abandon(unawaited);
}

namespace cm {
namespace {

using Step = IdNode::Step;

constexpr int resolution_ms = 2000;

void create_id(Id& owner, std::shared_ptr<EventChannelNode> channel, PortSpace space, bool synchronous) {
    auto node = std::make_shared<IdNode>();
    node->id = std::make_shared<RawId>(std::move(channel));
    node->synchronous = synchronous;
    RawId& id = *node->id;
    check("rdma_create_id", verbs().rdma_create_id(id.channel->raw, &id.raw, &id, static_cast<rdma_port_space>(space)));
    Inside::set(owner, id.raw, node);
}

IdNode& synchronous_node(const Id& id, const char* call) {
    auto& node = node_of<IdNode>(id);
    if (!node.synchronous) fail(call, EINVAL, "this id is event-driven. Take its events from its EventChannel");
    return node;
}

IdNode& idle_node(const Id& id, const char* call) {
    auto& node = node_of<IdNode>(id);
    if (node.step != Step::none) fail(call, EALREADY, "'{}' is still under way. Call try_finish()", node.goal);
    return node;
}

bool ends_step(Step step, EventType type) {
    if (step == Step::none || type == EventType::address_change || type == EventType::timewait_exit) return false;
    const bool is_multicast = type == EventType::multicast_join || type == EventType::multicast_error;
    return type == EventType::device_removal || is_multicast == (step == Step::join);
}

// Takes the events of a synchronous id until `done` holds.
template <class Done>
bool follow(IdNode& node, Timeout timeout, const Done& done) {
    const Deadline deadline(timeout);
    while (!done()) {
        if (auto event = take_event(node.id->channel, true); !event) {
            if (!sleep_on({node.id->channel->raw->fd}, deadline)) return false;
        } else if (ends_step(node.step, event->type)) {
            node.step = Step::none;
            node.last = std::move(event);
            node.reported = false;
        } else {
            node.unawaited.push_back(std::move(*event));
        }
    }
    return true;
}

void await_step(Id& id, Step step, std::string goal, Timeout timeout) {
    auto& node = node_of<IdNode>(id);
    if (!node.synchronous) return;
    node.step = step;
    node.goal = std::move(goal);
    if (timeout > no_wait && !id.try_finish(timeout)) throw_timeout(node.goal.c_str());
}

void check_private_data(const char* call, const rdma_cm_id& id, std::size_t size, std::size_t connected,
                        std::size_t datagram) {
    check_limit(call, "the size of private_data", size, id.qp_type == IBV_QPT_UD ? datagram : connected, "this call");
}

rdma_conn_param translate(const char* call, const Id& id, const Parameters& parameters) {
    const Device opened = id.device();
    const auto& device = node_of<DeviceNode>(opened);
    if (id.raw()->qp == nullptr && parameters.queue_pair == 0 && id.raw()->qp_type != IBV_QPT_UD) {
        fail(call, EINVAL, "the id has no queue pair. Call create_queue_pair(), or set Parameters::queue_pair");
    }
    if (parameters.responder_resources != RDMA_MAX_RESP_RES) {
        check_limit(call, "responder_resources", parameters.responder_resources, device.limits.max_qp_rd_atom,
                    device.info.name);
    }
    if (parameters.initiator_depth != RDMA_MAX_INIT_DEPTH) {
        check_limit(call, "initiator_depth", parameters.initiator_depth, device.limits.max_qp_init_rd_atom,
                    device.info.name);
    }
    check_limit(call, "retries", parameters.retries, 7, "its field");
    check_limit(call, "rnr_retries", parameters.rnr_retries, 7, "its field");
    return {.private_data = parameters.private_data.data(),
            .private_data_len = static_cast<std::uint8_t>(parameters.private_data.size()),
            .responder_resources = parameters.responder_resources,
            .initiator_depth = parameters.initiator_depth,
            .flow_control = 1,
            .retry_count = parameters.retries,
            .rnr_retry_count = parameters.rnr_retries,
            .qp_num = parameters.queue_pair};
}

bool has_address(PortSpace space, const std::string& host) {
    const Id trial(space);
    sockaddr_storage address = look_up("Id::bind", host, 0, true);
    return verbs().rdma_bind_addr(trial.raw(), generic(address)) == 0;
}

template <class Value>
void set_id_option(const Id& id, int name, Value value) {
    rdma_cm_id* raw = node_of<IdNode>(id).id->raw;
    check("rdma_set_option", verbs().rdma_set_option(raw, RDMA_OPTION_ID, name, &value, sizeof value));
}

}  // namespace

Id::Id(PortSpace space) { create_id(*this, EventChannelNode::open(), space, true); }

Id::Id(const EventChannel& channel, PortSpace space) { create_id(*this, own_channel(channel), space, false); }

void Id::bind(std::string_view host, std::uint16_t port) {
    rdma_cm_id* id = node_of<IdNode>(*this).id->raw;
    sockaddr_storage address = look_up("Id::bind", host, port, true);
    if (verbs().rdma_bind_addr(id, generic(address)) == 0) return;
    int error = errno;
    const SocketAddress wanted = describe(address);
    // Linux says this of a taken port too, where a wildcard is involved.
    if (error == EADDRNOTAVAIL && port != 0 && has_address(port_space(), wanted.host)) error = EADDRINUSE;
    refused("rdma_bind_addr", error, fmt::format("{} is taken, or no RDMA device has that address", to_string(wanted)));
}

void Id::listen(int backlog) {
    auto& node = node_of<IdNode>(*this);
    check("rdma_listen", verbs().rdma_listen(raw(), backlog));
    node.listening = true;
}

Id Id::next_request(Timeout timeout) { return or_timeout("Id::next_request", try_next_request(timeout)); }

std::optional<Id> Id::try_next_request(Timeout timeout) {
    const IdNode& node = synchronous_node(*this, "Id::next_request");
    if (!node.listening) fail("Id::next_request", EINVAL, "the id is not listening. Call bind() and listen()");
    // It changes nothing else in the node, so that several threads can wait here.
    const Deadline deadline(timeout);
    do {
        while (auto event = take_event(node.id->channel, true)) {
            if (event->type == EventType::device_removal) {
                node.is_removed = true;
                break;
            }
            check_event(*event, "Id::next_request");
            if (event->type != EventType::connect_request) continue;
            Id request = std::move(event->request);
            node_of<IdNode>(request).last = std::move(event);
            return request;
        }
        if (node.is_removed) fail("Id::next_request", ENODEV, "the device has been removed. Close the id");
    } while (sleep_on({descriptor()}, deadline));
    return std::nullopt;
}

void Id::accept(const Parameters& parameters, Timeout timeout) {
    constexpr const char* call = "rdma_accept";
    check_private_data(call, *idle_node(*this, call).id->raw, parameters.private_data.size(), 196, 136);
    rdma_conn_param offer = translate(call, *this, parameters);
    check(call, verbs().rdma_accept(raw(), &offer));
    if (raw()->qp_type != IBV_QPT_UD) await_step(*this, Step::accept, "accept " + to_string(peer_address()), timeout);
}

void Id::reject(Bytes private_data) {
    constexpr const char* call = "rdma_reject";
    check_private_data(call, *idle_node(*this, call).id->raw, private_data.size(), 148, 136);
    check(call, verbs().rdma_reject(raw(), private_data.data(), static_cast<std::uint8_t>(private_data.size())));
}

void Id::resolve_address(std::string_view host, std::uint16_t port, Timeout timeout) {
    constexpr const char* call = "rdma_resolve_addr";
    idle_node(*this, call);
    sockaddr_storage address = look_up("Id::resolve_address", host, port, false);
    check(call, verbs().rdma_resolve_addr(raw(), nullptr, generic(address), resolution_ms));
    await_step(*this, Step::address, "resolve " + to_string(describe(address)), timeout);
}

void Id::resolve_route(Timeout timeout) {
    constexpr const char* call = "rdma_resolve_route";
    idle_node(*this, call);
    if (raw()->verbs == nullptr) fail(call, EINVAL, "the id has no destination yet. Call resolve_address()");
    check(call, verbs().rdma_resolve_route(raw(), resolution_ms));
    await_step(*this, Step::route, "find a route to " + to_string(peer_address()), timeout);
}

void Id::connect(const Parameters& parameters, Timeout timeout) {
    constexpr const char* call = "rdma_connect";
    check_private_data(call, *idle_node(*this, call).id->raw, parameters.private_data.size(), 56, 180);
    rdma_conn_param offer = translate(call, *this, parameters);
    check(call, verbs().rdma_connect(raw(), &offer));
    await_step(*this, Step::connect, "connect to " + to_string(peer_address()), timeout);
}

void Id::establish() {
    rdma_cm_id* id = node_of<IdNode>(*this).id->raw;
    if (id->qp != nullptr) fail("rdma_establish", EINVAL, "it is only for an id with an external queue pair");
    check("rdma_establish", verbs().rdma_establish(id));
}

void Id::disconnect() {
    if (node_of<IdNode>(*this).id->raw->verbs == nullptr) fail("rdma_disconnect", EINVAL, "the id is not connected");
    before_waiting();
    check("rdma_disconnect", verbs().rdma_disconnect(raw()));
}

void Id::join_multicast(std::string_view group, bool send_only, Timeout timeout) {
    constexpr const char* call = "rdma_join_multicast";
    RawId& id = *idle_node(*this, call).id;
    if (id.raw->verbs == nullptr) fail(call, EINVAL, "the id has no device. Bind it to one address first");
    sockaddr_storage address = look_up("Id::join_multicast", group, 0, false);
    std::unique_lock lock(id.mutex);
    id.groups.reserve(id.groups.size() + 1);
    rdma_cm_join_mc_attr_ex attributes{
        .comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
        .join_flags = send_only ? RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER : RDMA_MC_JOIN_FLAG_FULLMEMBER,
        .addr = generic(address)};
    check(call, verbs().rdma_join_multicast_ex(id.raw, &attributes, nullptr));
    id.groups.push_back(address);
    lock.unlock();
    await_step(*this, Step::join, "join " + describe(address).host, timeout);
}

void Id::leave_multicast(std::string_view group) {
    RawId& id = *idle_node(*this, "rdma_leave_multicast").id;
    sockaddr_storage address = look_up("Id::leave_multicast", group, 0, false);
    const auto joined = std::ranges::find(id.groups, describe(address), describe);
    if (joined == id.groups.end()) fail("rdma_leave_multicast", EADDRNOTAVAIL, "the id has not joined {}", group);
    const std::lock_guard changing(id.mutex);
    const std::lock_guard guard(id.channel->fetching);
    id.groups.erase(joined);
    check("rdma_leave_multicast", verbs().rdma_leave_multicast(id.raw, generic(address)));
}

bool Id::try_finish(Timeout timeout) {
    IdNode& node = synchronous_node(*this, "Id::try_finish");
    if (!follow(node, timeout, [&] { return node.step == Step::none; })) return false;
    if (std::exchange(node.reported, true) || !node.last) return true;
    if (node.last->type == EventType::disconnected) throw Error(node.goal, ECONNRESET, "the peer disconnected");
    check_event(*node.last, node.goal);
    return true;
}

const Event& Id::last_event() const {
    const IdNode& node = synchronous_node(*this, "Id::last_event");
    if (!node.last) fail("Id::last_event", EINVAL, "no step of this id has ended yet");
    return *node.last;
}

std::optional<Event> Id::try_next_event(Timeout timeout) {
    IdNode& node = synchronous_node(*this, "Id::try_next_event");
    if (!follow(node, timeout, [&] { return !node.unawaited.empty(); })) return std::nullopt;
    std::optional<Event> event(std::move(node.unawaited.front()));
    node.unawaited.pop_front();
    return event;
}

int Id::descriptor() const { return node_of<IdNode>(*this).id->channel->raw->fd; }

SocketAddress Id::local_address() const { return describe(node_of<IdNode>(*this).id->raw->route.addr.src_storage); }

SocketAddress Id::peer_address() const { return describe(node_of<IdNode>(*this).id->raw->route.addr.dst_storage); }

PortSpace Id::port_space() const { return static_cast<PortSpace>(node_of<IdNode>(*this).id->raw->ps); }

void Id::set_reuse_address(bool on) { set_id_option(*this, RDMA_OPTION_ID_REUSEADDR, on ? 1 : 0); }

void Id::set_type_of_service(std::uint8_t value) { set_id_option(*this, RDMA_OPTION_ID_TOS, value); }

void Id::set_ack_timeout(std::uint8_t exponent) {
    check_limit("Id::set_ack_timeout", "exponent", exponent, 31, "its field");
    set_id_option(*this, RDMA_OPTION_ID_ACK_TIMEOUT, exponent);
}

}  // namespace cm
}  // namespace anyverbs
