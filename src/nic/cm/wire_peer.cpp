#include "nic/cm/wire_peer.hpp"

#include <algorithm>

#include "nic/links/roce/roce_link.hpp"

namespace anyverbs::nic::cm {
namespace {

constexpr std::uint64_t first_interval_ns = 50'000'000;
constexpr std::uint64_t longest_interval_ns = 1'000'000'000;
constexpr std::uint64_t timeout_ns = 15'000'000'000;
constexpr std::uint64_t disconnect_timeout_ns = 3'000'000'000;
constexpr std::uint64_t timeout_after_receipt_ns = 60'000'000'000;
constexpr unsigned misses_forgiven = 2;  // A server that is about to listen gets a head start, as on one host.

}  // namespace

WirePeer::WirePeer(WireAgent& agent, Receiver& receiver, std::uint32_t number, const ibv_gid& host)
    : agent_(agent),
      receiver_(receiver),
      number_(number),
      ends_{.remote = host},
      resend_(agent.core.control.timers, [this] { on_timer(); }) {}

void WirePeer::catch_up() { agent_.core.control.catch_up(); }

void WirePeer::send(const Message& message) noexcept {
    if (message.sender != 0) id_number_ = message.sender;
    last_.about = stage_ == Stage::requested && is_passive_  ? Mad::About::request
                  : stage_ == Stage::replied && !is_passive_ ? Mad::About::reply
                                                             : Mad::About::other;
    switch (message.kind) {
        case MessageKind::request:
        case MessageKind::datagram_request:
            ends_.local = message.path.sgid;
            last_.transaction = random_bits();
            last_.service_id = service_id_of(message.space, message.destination.port());
            last_.source_port = message.source.port();
            last_.is_xrc = message.qp_type == IBV_QPT_XRC_SEND;
            stage_ = Stage::requested;
            return send_mad(message, true);
        case MessageKind::reply: stage_ = Stage::replied; return send_mad(message, true);
        case MessageKind::ready: stage_ = Stage::established; return send_mad(message, false);
        case MessageKind::disconnect_request:
            last_.transaction = random_bits();
            stage_ = Stage::finished;
            return send_mad(message, true);
        case MessageKind::reject:
        case MessageKind::datagram_reply: stage_ = Stage::finished; return send_mad(message, false);
        case MessageKind::disconnect_reply: return answer_disconnect();
        default: return;
    }
}

void WirePeer::send_mad(const Message& message, bool until_answered) noexcept {
    if (const Device* device = agent_.device(ends_.local)) last_.guid = device->guid();
    last_.message = message;
    last_.message.sender = number_;
    last_.message.receiver = remote_number_;
    has_answered_ = true;
    agent_.transmit(ends_, last_);
    resend_.cancel();
    if (!until_answered) return;
    give_up_ns_ = agent_.now() + (stage_ == Stage::finished ? disconnect_timeout_ns : timeout_ns);
    was_put_off_ = false;
    last_try_ns_ = now_ns();
    resend_.start(interval_ns_ = first_interval_ns);
}

void WirePeer::disconnect() noexcept {
    if (stage_ == Stage::established) send({.kind = MessageKind::disconnect_request});
    answer_disconnect();
}

void WirePeer::answer_disconnect() noexcept {
    if (const auto transaction = std::exchange(unanswered_disconnect_, std::nullopt)) {
        agent_.transmit(ends_, {{.kind = MessageKind::disconnect_reply, .sender = number_, .receiver = remote_number_},
                                *transaction});
    }
}

void WirePeer::lose() {
    stage_ = Stage::finished;
    hand_over({.kind = MessageKind::disconnect_request, .sender = remote_number_});
}

void WirePeer::on_timer() {
    // Time for which we have not run is no silence of the peer's.
    if (const std::uint64_t late = now_ns() - std::exchange(last_try_ns_, now_ns()); late > 2 * longest_interval_ns)
        give_up_ns_ += late;
    if (agent_.now() >= give_up_ns_) {
        const auto self = shared_from_this();
        if (stage_ != Stage::finished && receiver_.is_connected(*this)) {
            stage_ = Stage::established;  // By its first data, in place of an RTU.
            return;
        }
        stage_ = Stage::finished;
        return receiver_.timed_out(*this);
    }
    agent_.transmit(ends_, last_);
    resend_.start(interval_ns_ = std::min(2 * interval_ns_, longest_interval_ns));
}

void WirePeer::take(const roce::Addresses& ends, const Mad& mad) {
    const Message& message = mad.message;
    if (is_request(message.kind)) return take_request(ends, mad);
    const bool asked = !is_passive_ && stage_ == Stage::requested;
    const bool asked_for_datagram = asked && last_.message.kind == MessageKind::datagram_request;
    if (asked_for_datagram != (message.kind == MessageKind::datagram_reply) ||
        (!asked && message.sender != remote_number_))
        return;
    switch (message.kind) {
        case MessageKind::receipt:
            unanswered_probes = 0;
            if (!std::exchange(was_put_off_, true)) give_up_ns_ += timeout_after_receipt_ns;
            return;
        case MessageKind::reply:
            if (!asked) return is_passive_ ? void() : repeat_answer(Mad::About::reply);
            remote_number_ = message.sender;
            is_like_us_ = is_software_guid(mad.guid);
            last_.remote_qp = message.offer.qp_number;
            stage_ = Stage::replied;
            has_answered_ = false;
            break;
        case MessageKind::ready:
            if (!is_passive_ || stage_ != Stage::replied) return;
            stage_ = Stage::established;
            break;
        case MessageKind::reject:
        case MessageKind::datagram_reply:
            if (asked &&
                message.status ==
                    (asked_for_datagram ? MessageStatus::datagram_no_listener : MessageStatus::no_listener) &&
                misses_++ < misses_forgiven && !agent_.core.settings.allows(settings::Liberty::no_grace))
                return;
            stage_ = Stage::finished;
            break;
        case MessageKind::disconnect_request:
            if (asked || unanswered_disconnect_) return;
            unanswered_disconnect_ = mad.transaction;
            if (stage_ != Stage::established && stage_ != Stage::replied) answer_disconnect();
            stage_ = Stage::finished;
            break;
        default:
            if (last_.message.kind != MessageKind::disconnect_request) return;
    }
    resend_.cancel();
    hand_over(message);
}

void WirePeer::take_request(const roce::Addresses& ends, const Mad& mad) {
    if (stage_ != Stage::fresh) return repeat_answer(Mad::About::request);
    ends_ = ends;
    is_passive_ = true;
    stage_ = Stage::requested;
    remote_number_ = mad.message.sender;
    is_like_us_ = is_software_guid(mad.guid);
    last_.transaction = mad.transaction;
    last_.service_id = mad.service_id;
    last_.remote_qp = mad.message.offer.qp_number;
    last_.is_xrc = mad.message.qp_type == IBV_QPT_XRC_SEND;
    last_.message.kind = mad.message.kind;
    hand_over(mad.message);
}

// A receipt says that the program is taking its time. A request for a datagram has none.
void WirePeer::repeat_answer(Mad::About about) const noexcept {
    const MessageKind kind = last_.message.kind;
    if (has_answered_) {
        if (kind != MessageKind::disconnect_request) agent_.transmit(ends_, last_);
    } else if (kind != MessageKind::datagram_request) {
        agent_.transmit(ends_,
                        {.message = {.kind = MessageKind::receipt, .sender = number_, .receiver = remote_number_},
                         .transaction = last_.transaction,
                         .about = about});
    }
}

void WirePeer::hand_over(Message message) {
    message.receiver = id_number_;
    receiver_.received(shared_from_this(), message);
}

}  // namespace anyverbs::nic::cm
