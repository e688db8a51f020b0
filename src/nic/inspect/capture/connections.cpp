#include "nic/inspect/capture/connections.hpp"

#include <map>

#include "nic/cm/local_transport.hpp"
#include "nic/cm/mad.hpp"
#include "nic/inspect/capture/frames.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::capture {
namespace {

using cm::Mad;
using cm::Message;
using cm::MessageKind;

bool is_final(MessageKind kind) noexcept {
    return kind == MessageKind::reject || kind == MessageKind::disconnect_reply || kind == MessageKind::datagram_reply;
}

// A message is recorded before it is sent. But only the listener knows both ends of a request, and so records that.
class RecordedPeer final : public cm::Peer {
public:
    RecordedPeer(std::shared_ptr<cm::Peer> peer, File& file, const QueueTable& queues) noexcept
        : inner(std::move(peer)), queues_(queues), file_(file) {}

    void catch_up() override { inner->catch_up(); }

    void send(const Message& message) noexcept override {
        if (!is_request(message.kind)) record_sent(message);
        inner->send(message);
    }

    void on_received(const Message& message) {
        if (is_final(message.kind)) connections_.erase(message.sender);
        if (!is_request(message.kind) && message.kind != MessageKind::reply) return;
        if (node_ == 0) node_ = node_of(message.offer.qp_number);
        Mad& connection = connections_[message.sender] = {.remote_qp = message.offer.qp_number};
        if (message.kind == MessageKind::reply) {
            connection.about = Mad::About::reply;
            connection.transaction = transaction(queues_.node(), message.receiver);
            return;
        }
        connection.about = Mad::About::request;
        connection.transaction = transaction(node_, message.sender);
        connection.service_id = cm::service_id_of(message.space, message.destination.port());
        connection.source_port = message.source.port();
        connection.is_xrc = message.qp_type == IBV_QPT_XRC_SEND || message.qp_type == IBV_QPT_XRC_RECV;
        record(connection, message, node_, queues_.node());
    }

    const std::shared_ptr<cm::Peer> inner;

private:
    // Named after the id that began it.
    static std::uint64_t transaction(std::uint32_t node, std::uint32_t id, bool disconnects = false) noexcept {
        return std::uint64_t{disconnects ? 1U : 0U} << 48 | std::uint64_t{node} << 32 | id;
    }

    void record_sent(const Message& message) noexcept {
        const std::uint32_t own = queues_.node();
        const auto known = connections_.find(message.receiver);
        Mad mad = known != connections_.end()
                      ? known->second
                      : Mad{.transaction = transaction(own, message.sender), .about = Mad::About::other};
        if (message.kind == MessageKind::disconnect_request) mad.transaction = transaction(own, message.sender, true);
        if (message.kind == MessageKind::disconnect_reply) mad.transaction = transaction(node_, message.receiver, true);
        record(mad, message, own, node_);
        if (is_final(message.kind)) connections_.erase(message.receiver);
    }

    void record(Mad mad, const Message& message, std::uint32_t from, std::uint32_t to) noexcept {
        if (file_.has_stopped()) return;
        const Heading heading = between_nodes(from, to);
        mad.message = message;
        mad.message.path.sgid = heading.from;  // Wireshark finds a connection's packets by these.
        mad.message.path.dgid = heading.to;
        mad.guid = heading.from.global.interface_id;
        const cm::MadBytes bytes = encode(mad);
        Frames(file_).add(heading, {.transport = TransportType::ud,
                                    .kind = roce::Kind::send,
                                    .destination = roce::management_qpn,
                                    .psn = next_psn_++ & low_24_bits,
                                    .source = roce::management_qpn,
                                    .access_key = roce::management_qkey,
                                    .length = sizeof bytes,
                                    .payload = bytes.data()});
    }

    const QueueTable& queues_;
    File& file_;
    std::uint32_t node_ = 0;  // Until it has named one of its queue pairs.
    std::uint32_t next_psn_ = 0;
    std::map<std::uint32_t, Mad> connections_;  // By its ids. These hold no message.
};

class RecordedTransport final : public cm::Transport, private cm::Receiver {
public:
    RecordedTransport(Core& core, File& file, cm::Receiver& receiver)
        : queues_(core.queues),
          file_(file),
          receiver_(receiver),
          inner_(make_local_transport(core.settings, core.reactor, core.control.timers, *this)) {}

    std::unique_ptr<cm::Binding> bind(const cm::Service& service, cm::PortUse use, bool ipv6_only) override {
        return inner_->bind(service, use, ipv6_only);
    }
    cm::Contact reach(const cm::Service& service, const cm::Peer* outdated) override {
        const auto* recorded = dynamic_cast<const RecordedPeer*>(outdated);
        const cm::Contact contact = inner_->reach(service, recorded != nullptr ? recorded->inner.get() : nullptr);
        return {contact.peer ? wrap(contact.peer) : nullptr, contact.remembered};
    }
    void drop_peers() noexcept override { inner_->drop_peers(); }

private:
    void received(const std::shared_ptr<cm::Peer>& peer, const Message& message) override {
        const auto recorded = wrap(peer);
        recorded->on_received(message);
        receiver_.received(recorded, message);
    }
    void lost(const cm::Peer& peer) override {
        if (const auto recorded = find(peer)) receiver_.lost(*recorded);
    }
    void timed_out(const cm::Peer& peer) override {
        if (const auto recorded = find(peer)) receiver_.timed_out(*recorded);
    }
    [[nodiscard]] bool is_connected(const cm::Peer& peer) const noexcept override {
        const auto recorded = find(peer);
        return recorded && receiver_.is_connected(*recorded);
    }

    [[nodiscard]] std::shared_ptr<RecordedPeer> find(const cm::Peer& peer) const noexcept {
        const auto found = peers_.find(&peer);
        return found != peers_.end() ? found->second.lock() : nullptr;
    }
    std::shared_ptr<RecordedPeer> wrap(const std::shared_ptr<cm::Peer>& peer) {
        if (auto known = find(*peer)) return known;
        std::erase_if(peers_, [](const auto& entry) { return entry.second.expired(); });
        auto recorded = std::make_shared<RecordedPeer>(peer, file_, queues_);
        peers_[peer.get()] = recorded;
        return recorded;
    }

    const QueueTable& queues_;
    File& file_;
    cm::Receiver& receiver_;
    std::unique_ptr<cm::Transport> inner_;
    std::map<const cm::Peer*, std::weak_ptr<RecordedPeer>> peers_;  // Ids keep them alive.
};

}  // namespace

std::unique_ptr<cm::Transport> make_recorded_transport(Core& core, File& file, cm::Receiver& receiver) {
    return std::make_unique<RecordedTransport>(core, file, receiver);
}

}  // namespace anyverbs::nic::capture
