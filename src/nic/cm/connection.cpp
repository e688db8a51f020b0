// The connection state machine.
//
//   active:   route_resolved -REQ-> request_sent -(REP)-> reply_received -RTU-> established
//   passive:  (REQ) request_received -REP-> reply_sent -(RTU)-> established
//   either:   established -DREQ-> disconnect_sent -(DREP)-> finished;  established -(DREQ), DREP-> finished
//
// A REJ, sent or received, leads to finished. So does a SIDR_REP, which is all the answer that a datagram id gets.
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/cm/id.hpp"
#include "nic/cm/manager.hpp"

namespace anyverbs::nic::cm {
namespace {

constexpr std::uint8_t max_retry_count = 7;
constexpr std::uint64_t time_wait_ns = 4096ULL << 17;  // A packet's lifetime, there and back.

// On hardware, resolution and the wire give a server that starts to listen as its client connects a head start, and
// programs rely on it. Here the scheduler decides, so a request looks for its listener for 255 ms in all.
constexpr std::uint64_t first_look_ns = 1'000'000;
constexpr unsigned max_looks = 8;
constexpr std::uint64_t port_down_timeout_ns = 1'000'000'000;

void check_private_data(MessageKind kind, const void* data, std::uint8_t length) {
    if (data != nullptr && length > private_data_room(kind)) {
        refuse(EINVAL, "{} bytes of private data are over this message's limit of {}: send the rest once connected",
               length, private_data_room(kind));
    }
}

void put_private_data(Message& message, const void* data, std::uint8_t length) {
    check_private_data(message.kind, data, length);
    if (data != nullptr) std::memcpy(message.private_data.data(), data, length);
}

ibv_qp_type counterpart(ibv_qp_type type) noexcept {
    if (type == IBV_QPT_XRC_SEND) return IBV_QPT_XRC_RECV;
    return type == IBV_QPT_XRC_RECV ? IBV_QPT_XRC_SEND : type;
}

}  // namespace

Message Id::make_message(MessageKind kind, MessageStatus status) const noexcept {
    return {.kind = kind, .status = status, .sender = number_, .receiver = remote_number_};
}

Message Id::make_offer(MessageKind kind, const rdma_conn_param& parameters) const {
    Message message = make_message(kind);
    put_private_data(message, parameters.private_data, parameters.private_data_len);
    message.offer = {.qp_number = parameters.qp_num & 0xffffff,
                     .starting_psn = starting_psn_,
                     .qkey = qkey(),
                     .responder_resources = parameters.responder_resources,
                     .initiator_depth = parameters.initiator_depth,
                     .flow_control = parameters.flow_control != 0,
                     .retry_count = std::min(parameters.retry_count, max_retry_count),
                     .rnr_retry_count = std::min(parameters.rnr_retry_count, max_retry_count),
                     .srq = parameters.srq != 0,
                     .ece = local_ece};
    return message;
}

std::unique_ptr<Event> Id::make_event(int type, const Message& cause) {
    auto event = make_event(type, static_cast<int>(cause.status));
    event->private_data = cause.private_data;
    if (is_datagram()) {
        event->parameters.ud.private_data_len = private_data_room(cause.kind);
        return event;
    }
    // The depths are given as the receiver should use them: it serves as many reads as the sender starts.
    const Offer& offer = cause.offer;
    event->parameters.conn = {.private_data_len = private_data_room(cause.kind),
                              .responder_resources = offer.initiator_depth,
                              .initiator_depth = offer.responder_resources,
                              .flow_control = offer.flow_control,
                              .retry_count = offer.retry_count,
                              .rnr_retry_count = offer.rnr_retry_count,
                              .srq = offer.srq,
                              .qp_num = offer.qp_number};
    return event;
}

void Id::connect(const rdma_conn_param& parameters) {
    require(state_ == State::route_resolved, "an id connects once, after RDMA_CM_EVENT_ROUTE_RESOLVED");
    Message request = make_offer(is_datagram() ? MessageKind::datagram_request : MessageKind::request, parameters);
    request.space = space_;
    request.qp_type = qp_type_;
    request.source = route_.source;
    request.destination = route_.destination;
    request.path = route_.path.value_or(ibv_sa_path_rec{});
    responder_resources_ = request.offer.responder_resources;
    initiator_depth_ = request.offer.initiator_depth;
    retry_count_ = request.offer.retry_count;
    request_ = std::make_unique<Message>(request);
    manager_.core.host.start();
    if (!has_injected_fault()) send_request(nullptr);
}

// True if the request will not be sent, and the timer will give its answer.
bool Id::has_injected_fault() {
    Hooks* hooks = manager_.core.hooks();
    if (hooks == nullptr) return false;
    const settings::FaultRule* rule = hooks->on_connection("rdma_connect", device());
    if (rule == nullptr && device().condition() == Condition::active) return false;
    injected_fault_ = rule != nullptr && rule->action == settings::FaultAction::reject ? InjectedFault::rejection
                                                                                       : InjectedFault::timeout;
    state_ = State::request_sent;
    timer_.start(rule == nullptr ? port_down_timeout_ns : std::max(rule->value, first_look_ns));
    return true;
}

void Id::set_peer(std::shared_ptr<Peer> peer) {
    manager_.change_peer(number_, peer_.get(), peer.get());
    peer_ = std::move(peer);
}

void Id::send_request(const Peer* outdated) {
    const Contact contact = manager_.transport->reach({space_, route_.destination}, outdated);
    set_peer(contact.peer);
    state_ = State::request_sent;
    if (peer_) {
        peer_->send(*request_);
        if (!contact.remembered || outdated != nullptr) request_.reset();
    } else if (looks_ < max_looks) {
        timer_.start(first_look_ns << looks_++);
    } else {
        request_failed(refusal_of(*request_, MessageStatus::no_listener));
    }
}

void Id::timer_expired() {
    const InjectedFault injected = std::exchange(injected_fault_, InjectedFault::none);
    if (injected == InjectedFault::none) {
        if (!ask_again()) post(RDMA_CM_EVENT_TIMEWAIT_EXIT);
        return;
    }
    explain("a fault rule has the request to {} {}", route_.destination.text(),
            injected == InjectedFault::rejection ? "rejected" : "time out");
    if (injected == InjectedFault::rejection) return request_failed(refusal_of(*request_, MessageStatus::rejected));
    finish();
    post(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
}

// The port may have got a new listener since the transport last looked. False if the request has had its chance.
bool Id::ask_again() {
    if (!request_) return false;
    try {
        send_request(peer_.get());
    } catch (const Refusal& refusal) {
        explain("{} cannot be reached: {}", route_.destination.text(), refusal.what());
        finish();
        post(RDMA_CM_EVENT_UNREACHABLE, -refusal.code());
    }
    return true;
}

void Id::request_failed(const Message& answer) {
    if (answer.status == MessageStatus::no_listener || answer.status == MessageStatus::datagram_no_listener) {
        explain("nobody listens on {} in port space {:#x} of fabric \"{}\"", route_.destination.text(),
                static_cast<unsigned>(space_), manager_.core.settings.fabric);
    }
    finish();
    post(make_event(is_datagram() ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_REJECTED, answer));
}

void Id::take_request(const std::shared_ptr<Peer>& peer, const Message& request) {
    const auto& devices = manager_.core.devices;
    const auto target = std::ranges::find_if(devices, [&](const Device& candidate) {
        return !candidate.caps().has_own_fabric && ends_at(request.path, candidate, request.destination);
    });
    if (target == devices.end() || (route_.device != nullptr && route_.device != &*target)) {
        explain(
            "the request from {} is for a port that the listener is not on: give both sides the same --nic and "
            "--link",
            request.source.text());
        peer->send(refusal_of(request, MessageStatus::invalid_gid));
        return;
    }
    if (request.kind == MessageKind::request && (request.path.mtu < IBV_MTU_256 || request.path.mtu > target->mtu())) {
        explain("the request from {} is for an MTU of {}, and this port allows {}: give both interfaces the same MTU",
                request.source.text(), bytes_of(request.path.mtu), bytes_of(target->mtu()));
        peer->send(refusal_of(request, MessageStatus::invalid_mtu));
        return;
    }
    if (counterpart(request.qp_type) != qp_type_) {
        explain("the request from {} has queue pair type {}, which cannot connect to the listener's type {}",
                request.source.text(), static_cast<int>(request.qp_type), static_cast<int>(qp_type_));
        peer->send(refusal_of(request, MessageStatus::rejected));
        return;
    }
    if (Hooks* hooks = manager_.core.hooks();
        hooks != nullptr &&
        (hooks->on_connection("rdma_listen", *target) != nullptr || target->condition() != Condition::active)) {
        explain("a fault rule turns away the request from {}", request.source.text());
        peer->send(refusal_of(
            request, target->condition() == Condition::active ? MessageStatus::rejected : MessageStatus::unheard));
        return;
    }

    auto event = make_event(RDMA_CM_EVENT_CONNECT_REQUEST, request);
    event->requester = std::make_unique<Id>(manager_, space_, qp_type_);
    Id& id = *event->requester;
    id.route_ = {.source = request.destination,
                 .destination = request.source,
                 .device = &*target,
                 .source_gid = request.path.dgid,
                 .destination_gid = request.path.sgid,
                 .path = reversed(request.path)};
    id.set_peer(peer);
    id.remote_number_ = request.sender;
    id.remote_ = request.offer;
    id.responder_resources_ = request.offer.initiator_depth;
    id.initiator_depth_ = request.offer.responder_resources;
    id.retry_count_ = request.offer.retry_count;
    id.state_ = State::request_received;
    manager_.add_requester(*peer, request.sender, id);
    post(std::move(event));
}

void Id::check_accept(const rdma_conn_param& parameters) const {
    require(state_ == State::request_received, "accept the new id of a CONNECT_REQUEST, once, while its sender waits");
    check_private_data(is_datagram() ? MessageKind::datagram_reply : MessageKind::reply, parameters.private_data,
                       parameters.private_data_len);
}

void Id::accept(const rdma_conn_param& parameters) {
    check_accept(parameters);
    Message reply = make_offer(is_datagram() ? MessageKind::datagram_reply : MessageKind::reply, parameters);
    reply.offer.retry_count = 0;
    reply.offer.ece.vendor_id = remote_.ece.vendor_id;
    responder_resources_ = reply.offer.responder_resources;
    initiator_depth_ = reply.offer.initiator_depth;
    peer_->send(reply);
    state_ = State::reply_sent;
    if (is_datagram()) finish();
}

void Id::reject(const void* private_data, std::uint8_t length, MessageStatus reason) {
    require(is_datagram() ? state_ == State::request_received
                          : state_ >= State::request_sent && state_ < State::established,
            "only a connection that is being set up can be rejected");
    Message rejection = is_datagram() ? make_message(MessageKind::datagram_reply, MessageStatus::datagram_rejected)
                                      : make_message(MessageKind::reject, reason);
    put_private_data(rejection, private_data, length);
    if (peer_) peer_->send(rejection);
    finish();
}

void Id::establish() {
    require(state_ == State::reply_received, "establish once, after RDMA_CM_EVENT_CONNECT_RESPONSE");
    peer_->send(make_message(MessageKind::ready));
    state_ = State::established;
}

void Id::notify_established() {
    if (state_ == State::established) refuse(EISCONN, "the connection is established already, which is harmless");
    require(state_ == State::reply_sent, "IBV_EVENT_COMM_EST completes only a connection that has been accepted");
    state_ = State::established;
    post(RDMA_CM_EVENT_ESTABLISHED);
}

bool Id::disconnect() {
    require(state_ >= State::request_sent || state_ == State::listening, "it has no connection to end");
    // Data can overtake the RTU, so a program may be done with a connection that we have not yet seen established.
    if (state_ == State::reply_sent) peer_->catch_up();
    if (state_ == State::established) {
        peer_->send(make_message(MessageKind::disconnect_request));
        state_ = State::disconnect_sent;
    }
    return state_ == State::disconnect_sent || !events_.empty();
}

void Id::received(const Message& message) {
    switch (message.kind) {
        case MessageKind::reply:
            if (state_ == State::request_sent) take_reply(message);
            break;
        case MessageKind::datagram_reply:
            if (state_ == State::request_sent) take_datagram_reply(message);
            break;
        case MessageKind::ready:
            if (state_ == State::reply_sent) notify_established();
            break;
        case MessageKind::reject: take_reject(message); break;
        case MessageKind::disconnect_request:
            if (state_ < State::reply_sent) break;
            peer_->send(make_message(MessageKind::disconnect_reply));
            disconnected();
            break;
        case MessageKind::disconnect_reply:
            if (state_ == State::disconnect_sent) disconnected();
            break;
        case MessageKind::request:
        case MessageKind::receipt:
        case MessageKind::datagram_request: break;
    }
}

void Id::take_reply(const Message& reply) {
    request_.reset();
    remote_number_ = reply.sender;
    remote_ = reply.offer;
    responder_resources_ = reply.offer.initiator_depth;
    initiator_depth_ = reply.offer.responder_resources;
    state_ = State::reply_received;
    post(make_event(RDMA_CM_EVENT_CONNECT_RESPONSE, reply));
}

void Id::take_datagram_reply(const Message& reply) {
    if (reply.status != MessageStatus::success) {
        if (reply.status != MessageStatus::datagram_no_listener || !ask_again()) request_failed(reply);
        return;
    }
    auto event = make_event(RDMA_CM_EVENT_ESTABLISHED, reply);
    rdma_ud_param& parameters = event->parameters.ud;
    parameters.ah_attr = address_vector(device(), route_.path.value_or(ibv_sa_path_rec{}));
    parameters.qp_num = reply.offer.qp_number;
    parameters.qkey = reply.offer.qkey;
    finish();
    post(std::move(event));
}

void Id::take_reject(const Message& rejection) {
    if (state_ == State::request_received) {
        finish();  // As in Linux, an id hears nothing before it is accepted: accepting it will fail.
    } else if (state_ == State::disconnect_sent) {
        disconnected();
    } else if (rejection.status == MessageStatus::unheard && state_ == State::request_sent) {
        injected_fault_ = InjectedFault::timeout;
        timer_.start(port_down_timeout_ns);
    } else if (rejection.status != MessageStatus::no_listener || !ask_again()) {
        request_failed(rejection);
    }
}

// Acts as if the peer had destroyed its id, which is what its kernel would do for it.
void Id::peer_lost() {
    if (state_ == State::established) {
        disconnected();
    } else if (!ask_again()) {
        take_reject(is_datagram() ? make_message(MessageKind::datagram_reply, MessageStatus::datagram_rejected)
                                  : make_message(MessageKind::reject, MessageStatus::rejected));
    }
}

void Id::peer_timed_out() {
    if (state_ == State::disconnect_sent) return disconnected();
    explain("{} does not answer. Does it run with --net, and does UDP port 4791 reach it?", route_.destination.text());
    finish();
    post(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
}

void Id::disconnected() {
    finish();
    if (Hooks* hooks = manager_.core.hooks()) hooks->on_disconnected();
    post(RDMA_CM_EVENT_DISCONNECTED);
    timer_.start(time_wait_ns);
}

void Id::say_goodbye() noexcept {
    try {
        if (state_ == State::reply_sent) peer_->catch_up();  // See disconnect().
    } catch (const std::exception& error) {
        explain("a connection manager message was lost: {}", error.what());
    }
    if (!peer_ || state_ == State::disconnect_sent) return;
    if (state_ == State::established) {
        peer_->send(make_message(MessageKind::disconnect_request));
    } else if (!is_datagram()) {
        const MessageStatus reason = state_ == State::request_sent ? MessageStatus::given_up : MessageStatus::rejected;
        peer_->send(make_message(MessageKind::reject, reason));
    } else if (state_ == State::request_received) {
        peer_->send(make_message(MessageKind::datagram_reply, MessageStatus::datagram_rejected));
    }
}

void Id::finish() noexcept {
    if (peer_) manager_.remove_requester(*peer_, remote_number_, *this);
    set_peer(nullptr);
    request_.reset();
    timer_.cancel();
    injected_fault_ = InjectedFault::none;
    state_ = State::finished;
}

}  // namespace anyverbs::nic::cm
