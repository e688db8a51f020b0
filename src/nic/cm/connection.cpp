// The connection state machine.
//
//   active:   route_resolved -REQ-> request_sent -(REP)-> reply_received -RTU-> established
//   passive:  (REQ) request_received -REP-> reply_sent -(RTU)-> established
//   either:   established -DREQ-> disconnect_sent -(DREP)-> finished
//             established -(DREQ)-> disconnect_received -DREP-> finished
//
// A REJ, sent or received, leads to finished. So does a SIDR_REP, which is all the answer that a datagram id gets.
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/supervised.hpp"
#include "nic/cm/id.hpp"
#include "nic/cm/manager.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic::cm {
namespace {

constexpr std::uint8_t max_retry_count = 7;
constexpr std::uint64_t time_wait_ns = 4096ULL << 17;  // A packet's lifetime, there and back.

// On hardware, resolution and the wire give a server that starts to listen as its client connects a head start, and
// programs rely on it. Here the scheduler decides, so a request looks for its listener for 255 ms in all.
constexpr std::uint64_t first_look_ns = 1'000'000;
constexpr unsigned max_looks = 8;
constexpr std::uint64_t port_down_timeout_ns = 1'000'000'000;
constexpr std::uint64_t late_ready_ns = 10'000'000;

// How long a disconnection waits for the peer's, with grace and without. Linux waits for over a minute.
constexpr std::uint64_t graceful_disconnect_ns = 1'000'000'000;
constexpr std::uint64_t strict_disconnect_ns = 10'000'000'000;

void put_private_data(Message& message, const void* data, std::uint8_t length) {
    if (data == nullptr) return;
    if (length > private_data_room(message.kind)) {
        refuse(EINVAL, "private_data_len is {}, over this call's limit of {}: send the rest once connected", length,
               private_data_room(message.kind));
    }
    std::memcpy(message.private_data.data(), data, length);
}

const char* name_of(rdma_port_space space) noexcept {
    switch (space) {
        case RDMA_PS_TCP: return "RDMA_PS_TCP";
        case RDMA_PS_UDP: return "RDMA_PS_UDP";
        case RDMA_PS_IPOIB: return "RDMA_PS_IPOIB";
        case RDMA_PS_IB: break;
    }
    return "RDMA_PS_IB";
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
    if (QpContext* own = is_datagram() ? nullptr : manager_.core.queues.find_qp(parameters.qp_num & low_24_bits))
        own->setup = kind == MessageKind::request ? Setup::as_client : Setup::as_server;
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
    if (qp_type_ != IBV_QPT_RC && qp_type_ != IBV_QPT_UC && qp_type_ != IBV_QPT_XRC_SEND && !is_datagram()) {
        refuse(EINVAL, "an id of queue pair type {} cannot connect: use IBV_QPT_RC, UC, UD or XRC_SEND",
               static_cast<int>(qp_type_));
    }
    Message request = make_offer(is_datagram() ? MessageKind::datagram_request : MessageKind::request, parameters);
    request.space = space_;
    request.qp_type = qp_type_;
    request.source = route_.source;
    request.destination = route_.destination;
    request.path = route_.path.value_or(ibv_sa_path_rec{});
    responder_resources_ = request.offer.responder_resources;
    initiator_depth_ = request.offer.initiator_depth;
    retry_count_ = request.offer.retry_count;
    if (Offer& offer = request.offer; qp_type_ == IBV_QPT_XRC_SEND)  // It receives nothing.
        offer.responder_resources = offer.retry_count = offer.rnr_retry_count = offer.srq = 0;
    request_ = std::make_unique<Message>(request);
    manager_.core.host.start();
    if (!has_injected_fault()) send_request(nullptr);
}

// True if the request is not to be sent now. The timer will then send it, or give its answer.
bool Id::has_injected_fault() {
    Hooks* hooks = manager_.core.hooks();
    const settings::FaultRule* rule = hooks != nullptr ? hooks->on_connection("rdma_connect", device()) : nullptr;
    if (const settings::Crossing way = crossing();
        rule == nullptr && device().condition() == Condition::active && way.stopped_by == nullptr) {
        if (way.latency_ns == 0) return false;
        state_ = State::request_sent;
        set_alarm(Alarm::next_look, way.latency_ns);
        return true;
    }
    const bool rejects = rule != nullptr && rule->action == settings::FaultAction::reject;
    state_ = State::request_sent;
    set_alarm(rejects ? Alarm::injected_rejection : Alarm::injected_timeout,
              rule == nullptr ? port_down_timeout_ns : std::max(rule->value, first_look_ns));
    return true;
}

void Id::set_peer(std::shared_ptr<Peer> peer) {
    manager_.change_peer(number_, peer_.get(), peer.get());
    if (peer != peer_) in_transit_.clear();
    peer_ = std::move(peer);
}

void Id::send_request(const Peer* outdated) {
    const Contact contact = manager_.transport->reach({space_, route_.destination}, outdated);
    set_peer(contact.peer);
    state_ = State::request_sent;
    if (peer_) {
        peer_->send(*request_);
        if (!contact.remembered || outdated != nullptr) request_.reset();
    } else if (looks_ < max_looks && manager_.has_grace()) {
        set_alarm(Alarm::next_look, first_look_ns << looks_++);
    } else {
        request_failed(refusal_of(*request_, MessageStatus::no_listener));
    }
}

void Id::timer_expired() {
    switch (alarm_) {
        case Alarm::route: return finish_route();
        case Alarm::next_look: return void(ask_again());
        case Alarm::injected_rejection:
            explain("the request to {} is rejected, as a fault rule says", route_.destination.text());
            return request_failed(refusal_of(*request_, MessageStatus::rejected));
        case Alarm::injected_timeout: return time_out();
        case Alarm::late_ready: return become_established();
        case Alarm::unanswered_disconnect: return give_up_disconnecting();
        case Alarm::time_wait: return post(RDMA_CM_EVENT_TIMEWAIT_EXIT);
    }
}

void Id::time_out() {
    if (const auto* rule = crossing().stopped_by) {
        explain("the connection to {} times out, because of the fault rule '{}'", route_.destination.text(),
                rule->text);
    } else {
        explain("the request to {} times out: a fault rule {}", route_.destination.text(),
                device().condition() != Condition::active ? "has taken its own port down"
                                                          : "says so, or has taken the listener's port down");
    }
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
    finish();
    auto event = make_event(is_datagram() ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_REJECTED, answer);
    if (answer.status == (is_datagram() ? MessageStatus::datagram_no_listener : MessageStatus::no_listener)) {
        if (!manager_.has_grace()) note_taken(settings::Liberty::no_grace);
        event->cause = fmt::format(
            "nobody listens on {} in {}: connect only after the server's rdma_listen, and give both sides the same "
            "--fabric (here \"{}\")",
            route_.destination.text(), name_of(space_), manager_.core.settings.fabric);
    }
    post(std::move(event));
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
    if (Id* earlier =
            request.kind == MessageKind::request ? manager_.connected_to(*peer, request.offer.qp_number) : nullptr;
        earlier != nullptr && earlier->state_ <= State::established) {
        explain(
            "the request from {} names queue pair {:#x}, which is connected already: give each rdma_connect a "
            "conn_param.qp_num of its own",
            request.source.text(), request.offer.qp_number);
        peer->send(refusal_of(request, MessageStatus::stale_connection));
        if (earlier->is_established()) earlier->disconnect();  // Linux takes it for one whose peer has restarted.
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

void Id::check_request() const {
    require(state_ == State::request_received, "accept the new id of a CONNECT_REQUEST, once, while its sender waits");
}

void Id::accept(const rdma_conn_param& parameters) {
    Message reply{};
    try {
        check_request();
        reply = make_offer(is_datagram() ? MessageKind::datagram_reply : MessageKind::reply, parameters);
    } catch (const Refusal&) {
        give_up_setup();
        throw;
    }
    reply.offer.retry_count = 0;
    reply.offer.ece.vendor_id = remote_.ece.vendor_id;
    responder_resources_ = reply.offer.responder_resources;
    initiator_depth_ = reply.offer.initiator_depth;
    if (qp_type_ == IBV_QPT_XRC_RECV) {  // It sends nothing, and receives into shared queues.
        reply.offer.initiator_depth = reply.offer.flow_control = 0;
        reply.offer.srq = 1;
    }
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

void Id::give_up_setup() noexcept {
    if (state_ < State::request_sent || state_ >= State::established) return;
    if (is_datagram() && state_ != State::request_received) return;
    reject(nullptr, 0, MessageStatus::rejected);
}

void Id::establish() {
    try {
        require(state_ == State::reply_received, "establish once, after RDMA_CM_EVENT_CONNECT_RESPONSE");
    } catch (const Refusal&) {
        give_up_setup();
        throw;
    }
    peer_->send(make_message(MessageKind::ready));
    state_ = State::established;
}

bool Id::notify(ibv_event_type event) {
    if (event == IBV_EVENT_PATH_MIG) {
        require(is_established(), "only a connection has a path to migrate");
        return true;
    }
    if (event != IBV_EVENT_COMM_EST) {
        refuse(EINVAL, "event is {}: it takes IBV_EVENT_COMM_EST or IBV_EVENT_PATH_MIG", static_cast<int>(event));
    }
    if (state_ == State::established) return false;
    require(state_ == State::reply_sent, "IBV_EVENT_COMM_EST completes only a connection that has been accepted");
    become_established();
    return true;
}

void Id::take_ready() {
    const std::uint64_t delay_ns = manager_.lateness_ns(settings::Liberty::early_data, late_ready_ns);
    delay_ns != 0 ? set_alarm(Alarm::late_ready, delay_ns) : become_established();
}

// Only data overtakes an RTU that is held back: whatever else happens to the connection comes after it.
void Id::take_late_ready() {
    if (timer_.running() && alarm_ == Alarm::late_ready) become_established();
}

void Id::become_established() {
    timer_.cancel();
    state_ = State::established;
    post(RDMA_CM_EVENT_ESTABLISHED);
}

// Data can overtake the RTU, so a program may be done with a connection that we have not yet seen established.
void Id::catch_up() noexcept {
    if (state_ != State::reply_sent) return;
    try {
        peer_->catch_up();
        take_late_ready();
    } catch (const std::exception& error) {
        explain("a connection manager message was lost: {}", error.what());
    }
}

bool Id::disconnect() {
    require(state_ >= State::request_sent || state_ == State::listening, "it has no connection to end");
    catch_up();
    if (state_ == State::established) {
        peer_->send(make_message(MessageKind::disconnect_request));
        state_ = State::disconnect_sent;
        set_alarm(Alarm::unanswered_disconnect, manager_.has_grace() ? graceful_disconnect_ns : strict_disconnect_ns);
    } else if (state_ == State::disconnect_received) {
        say_goodbye();
        enter_time_wait();
    }
    return timer_.running() || !events_.empty() || state_ == State::request_sent || state_ == State::reply_sent;
}

void Id::take(const Message& message) {
    take_late_ready();
    switch (message.kind) {
        case MessageKind::reply:
            if (state_ == State::request_sent) take_reply(message);
            break;
        case MessageKind::datagram_reply:
            if (state_ == State::request_sent) take_datagram_reply(message);
            break;
        case MessageKind::ready:
            if (state_ == State::reply_sent) take_ready();
            break;
        case MessageKind::reject: take_reject(message); break;
        case MessageKind::disconnect_request: take_disconnect_request(); break;
        case MessageKind::disconnect_reply:
            if (state_ != State::disconnect_sent) break;
            enter_time_wait();
            post_disconnected();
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
        enter_time_wait();
        post_disconnected();
    } else if (state_ == State::disconnect_received) {
        drop_peer();
    } else if (rejection.status == MessageStatus::unheard && state_ == State::request_sent) {
        set_alarm(Alarm::injected_timeout, port_down_timeout_ns);
    } else if (rejection.status != MessageStatus::no_listener || !ask_again()) {
        request_failed(rejection);
    }
}

// Acts as if the peer had destroyed its id, which is what its kernel would do for it.
void Id::take_loss() {
    take_late_ready();
    if (state_ == State::established) {
        take_disconnect_request();
        drop_peer();
    } else if (!ask_again()) {
        take_reject(is_datagram() ? make_message(MessageKind::datagram_reply, MessageStatus::datagram_rejected)
                                  : make_message(MessageKind::reject, MessageStatus::rejected));
    }
}

void Id::peer_timed_out() {
    if (state_ == State::disconnect_sent) return give_up_disconnecting();
    explain("{} does not answer. Does it run with --net, and does UDP port 4791 reach it?", route_.destination.text());
    finish();
    post(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
}

// The answer waits for the program's own rdma_disconnect, unless that has come already.
void Id::take_disconnect_request() {
    if (state_ < State::reply_sent || state_ > State::disconnect_sent) return;
    if (std::exchange(state_, State::disconnect_received) == State::disconnect_sent) {
        say_goodbye();
        enter_time_wait();
    }
    post_disconnected();
}

void Id::give_up_disconnecting() {
    enter_time_wait();
    if (manager_.has_grace()) return post_disconnected();
    note_taken(settings::Liberty::no_grace);
    explain(
        "{} has not answered rdma_disconnect, for which Linux would wait over a minute: have it call "
        "rdma_disconnect or rdma_destroy_id when it gets RDMA_CM_EVENT_DISCONNECTED",
        route_.destination.text());
    post_disconnected(-ETIMEDOUT);
}

void Id::post_disconnected(int status) {
    if (Hooks* hooks = manager_.core.hooks()) hooks->on_disconnected();
    post(RDMA_CM_EVENT_DISCONNECTED, status);
}

void Id::enter_time_wait() noexcept {
    finish();
    set_alarm(Alarm::time_wait, time_wait_ns);
}

void Id::say_goodbye() noexcept {
    if (!peer_ || state_ == State::disconnect_sent) return;
    if (state_ == State::established) {
        peer_->send(make_message(MessageKind::disconnect_request));
    } else if (state_ == State::disconnect_received) {
        peer_->send(make_message(MessageKind::disconnect_reply));
    } else if (!is_datagram()) {
        const MessageStatus reason = state_ == State::request_sent ? MessageStatus::given_up : MessageStatus::rejected;
        peer_->send(make_message(MessageKind::reject, reason));
    } else if (state_ == State::request_received) {
        peer_->send(make_message(MessageKind::datagram_reply, MessageStatus::datagram_rejected));
    }
}

void Id::drop_peer() noexcept {
    if (peer_) manager_.remove_requester(*peer_, remote_number_, *this);
    set_peer(nullptr);
}

void Id::finish() noexcept {
    drop_peer();
    request_.reset();
    timer_.cancel();
    state_ = State::finished;
}

}  // namespace anyverbs::nic::cm
