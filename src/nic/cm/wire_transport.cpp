#include "nic/cm/wire_transport.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include "nic/cm/keepalive.hpp"
#include "nic/cm/local_ports.hpp"
#include "nic/cm/route.hpp"
#include "nic/cm/wire_peer.hpp"
#include "nic/engine.hpp"
#include "nic/roce/roce_link.hpp"
#include "nic/roce/steering.hpp"

namespace anyverbs::nic::cm {
namespace {

constexpr std::size_t most_half_open = 1024;
constexpr std::size_t most_peers = 131072;
// A connection that has ended is remembered for two of these, to answer duplicates.
constexpr std::uint64_t sweep_interval_ns = 10'000'000'000;

// A listener also has a mailbox, for the requests that other processes of this host read.
class WireBinding final : public Binding {
public:
    WireBinding(std::unique_ptr<Binding> local, const Service& service) : local_(std::move(local)), service_(service) {}

    [[nodiscard]] std::uint16_t port() const noexcept override { return local_->port(); }
    void turn_outgoing() noexcept override { local_->turn_outgoing(); }
    void listen(bool ipv6_only) override {
        local_->listen(ipv6_only);
        for (const std::string& name : port_names({service_.space, service_.address.with_port(port())}, ipv6_only))
            mailboxes_.push_back(link_of(engine()).medium().open_mailbox(name));
    }

private:
    std::unique_ptr<Binding> local_;
    Service service_;
    std::vector<std::unique_ptr<roce::Medium::Mailbox>> mailboxes_;
};

class WireTransport final : public Transport {
public:
    WireTransport(std::unique_ptr<Transport> local, Engine& engine, Receiver& receiver)
        : local_(std::move(local)), engine_(engine), receiver_(receiver), sweep_(engine.reactor, [this] { sweep(); }) {
        current = this;
    }
    ~WireTransport() override {
        if (current == this) current = nullptr;
    }

    std::unique_ptr<Binding> bind(const Service& service, PortUse use, bool ipv6_only) override {
        return std::make_unique<WireBinding>(local_->bind(service, use, ipv6_only), service);
    }
    Contact reach(const Service& service, const Peer* outdated) override {
        if (service.address.is_local()) return local_->reach(service, outdated);
        return {add_peer(service.address.as_gid()), false};
    }
    void leave_parent() noexcept override {
        local_->leave_parent();
        for (const auto& [number, peer] : peers_) peer->abandon();
        peers_.clear();
        keepalive_.forget();
        by_requester_.clear();
        half_open_.clear();
    }

    void take_request(const roce::Ends& ends, const Mad& mad) {
        const std::pair name(key_of(ends.remote), mad.message.sender);
        auto peer = by_requester_.contains(name) ? by_requester_[name].lock() : nullptr;
        if (!peer) {
            if (half_open_.size() >= most_half_open)
                std::erase_if(half_open_,
                              [](const auto& other) { return other.expired() || !other.lock()->is_half_open(); });
            if (half_open_.size() >= most_half_open || peers_.size() >= most_peers)
                return void(++engine_.counters.wire.overload);
            by_requester_[name] = half_open_.emplace_back(peer = add_peer(ends.remote));
        }
        peer->take(ends, mad);
    }

    // False if it is for no connection of ours.
    bool take_answer(const roce::Ends& ends, const Mad& mad) {
        const Message& message = mad.message;
        std::shared_ptr<WirePeer> peer;
        if (const auto found = peers_.find(message.receiver); found != peers_.end()) {
            peer = found->second;
        } else if (const auto asked = by_requester_.find({key_of(ends.remote), message.sender});
                   asked != by_requester_.end() && message.receiver == 0) {
            peer = asked->second.lock();
        }
        if (!peer || !same_gid(peer->host(), ends.remote)) return false;
        peer->take(ends, mad);
        if (message.kind == MessageKind::disconnect_request) keepalive_.on_disconnected(*peer);
        return true;
    }

    [[nodiscard]] bool is_connected(std::uint32_t number, const ibv_gid& host) const noexcept {
        const auto found = peers_.find(number);
        return found != peers_.end() && same_gid(found->second->host(), host) && !found->second->is_finished();
    }
    void on_port_closed(const ibv_gid& host) { keepalive_.on_port_closed(host); }

    void disconnect_all() noexcept {
        for (const auto& [number, peer] : peers_) peer->disconnect();
    }

    static inline WireTransport* current = nullptr;

private:
    // Its number is hard to guess, and leads answers to this process.
    std::shared_ptr<WirePeer> add_peer(const ibv_gid& host) {
        std::uint32_t number = 0;
        do {
            number = (static_cast<std::uint32_t>(random_bits()) & ~number_at(roce::seats - 1)) |
                     number_at(link_of(engine_).seat());
        } while (peers_.contains(number));
        if (!sweep_.running()) sweep_.start(sweep_interval_ns);
        keepalive_.start();
        return peers_.emplace(number, std::make_shared<WirePeer>(engine_.reactor, receiver_, number, host))
            .first->second;
    }

    void sweep() {
        std::erase_if(peers_, [](const auto& entry) {
            return entry.second.use_count() == 1 && !entry.second->awaits_answer() && ++entry.second->idle_sweeps > 2;
        });
        std::erase_if(by_requester_, [](const auto& entry) { return entry.second.expired(); });
        if (!peers_.empty()) sweep_.start(sweep_interval_ns);
    }

    std::unique_ptr<Transport> local_;
    Engine& engine_;
    Receiver& receiver_;
    Keepalive::Peers peers_;
    Keepalive keepalive_{engine_.reactor, peers_};
    std::map<std::pair<GidKey, std::uint32_t>, std::weak_ptr<WirePeer>> by_requester_;
    std::vector<std::weak_ptr<WirePeer>> half_open_;  // And some that are no longer.
    Timer sweep_;
};

// The addresses are taken from the packet, whatever the message claims. False if no listener could have that service.
bool address_request(const roce::Ends& ends, Mad& mad) {
    constexpr std::array spaces{RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB};
    const auto* space = std::ranges::find(spaces, mad.service_id >> 16);
    if (space == spaces.end()) return false;
    Message& request = mad.message;
    const std::uint32_t scope = engine().settings.net->index;
    request.space = *space;
    request.source = Address::from_gid(ends.remote, mad.source_port, scope);
    request.destination = Address::from_gid(ends.local, static_cast<std::uint16_t>(mad.service_id), scope);
    return true;
}

// Whatever devices this process has: the listener's may be others.
bool forward_request(roce::RoceLink& link, const roce::Ends& ends, Mad& mad, std::span<const std::byte> bytes) {
    if (!address_request(ends, mad)) return false;
    const Message& request = mad.message;
    const Address anywhere = Address::wildcard(request.destination.family()).with_port(request.destination.port());
    return std::ranges::any_of(std::array{request.destination, anywhere}, [&](const Address& address) {
        return link.medium().forward(port_names({request.space, address}, true).front(), ends, bytes);
    });
}

bool complete_request(const roce::Ends& ends, Mad& mad) {
    const Device* device = device_on_wire();
    if (device == nullptr || !address_request(ends, mad)) return false;

    Message& request = mad.message;
    const ibv_sa_path_rec asked = request.path;
    request.path = make_path(*device, ends.remote, ends.local, 0, asked.traffic_class);
    if (request.kind == MessageKind::request) {
        request.path.mtu = asked.mtu;
        request.path.flow_label = asked.flow_label;
        request.path.packet_life_time = asked.packet_life_time;
    }
    return true;
}

void take_request(roce::RoceLink& link, const roce::Ends& ends, Mad& mad, std::span<const std::byte> bytes,
                  bool forwarded) {
    if (!forwarded && forward_request(link, ends, mad, bytes)) return;
    if (forwarded && complete_request(ends, mad))
        return WireTransport::current != nullptr ? WireTransport::current->take_request(ends, mad) : void();
    transmit(ends, {.message = refusal_of(mad.message, Status::no_listener),
                    .transaction = mad.transaction,
                    .service_id = mad.service_id});
}

void take_probe(roce::RoceLink& link, const roce::Ends& ends, const Mad& mad, std::uint32_t connection,
                std::span<const std::byte> bytes, bool forwarded) {
    const std::uint32_t seat = roce::seat_of(connection);
    if (seat != link.seat() && (forwarded || link.medium().forward(roce::seat_mailbox(seat), ends, bytes))) return;
    answer_probe(ends, mad,
                 WireTransport::current != nullptr && WireTransport::current->is_connected(connection, ends.remote));
}

}  // namespace

std::unique_ptr<Transport> make_wire_transport(std::unique_ptr<Transport> local, Engine& engine, Receiver& receiver) {
    return std::make_unique<WireTransport>(std::move(local), engine, receiver);
}

void take_management(roce::RoceLink& link, const roce::Ends& ends, const roce::Packet& packet,
                     std::span<const std::byte> bytes, bool forwarded) {
    std::optional<Mad> mad =
        packet.access_key == roce::management_qkey ? decode({packet.payload, packet.length}) : std::nullopt;
    if (!mad) return void(++engine().counters.wire.malformed);
    const Message& message = mad->message;
    if (is_request(message.kind)) return take_request(link, ends, *mad, bytes, forwarded);
    if (const auto connection = probed_connection(*mad))
        return take_probe(link, ends, *mad, *connection, bytes, forwarded);
    if (WireTransport::current != nullptr && WireTransport::current->take_answer(ends, *mad)) return;

    ++engine().counters.wire.no_queue;
    Mad answer{.message = {.sender = message.receiver, .receiver = message.sender},
               .transaction = mad->transaction,
               .about = Mad::About::reply};
    if (message.kind == MessageKind::disconnect_request) {
        answer.message.kind = MessageKind::disconnect_reply;
    } else if (message.kind == MessageKind::reply) {
        answer.message.kind = MessageKind::reject;
        answer.message.status = Status::unknown_connection;
    } else {
        return;
    }
    transmit(ends, answer);
}

bool pass_to_listener(roce::RoceLink& link, const roce::Ends& ends, std::span<const std::byte> bytes) noexcept {
    const std::optional<roce::Packet> packet = roce::parse(bytes);
    if (!packet || packet->transport != nic::Transport::ud || packet->destination != roce::management_qpn) return false;
    try {
        std::optional<Mad> mad = decode({packet->payload, packet->length});
        return mad && is_request(mad->message.kind) && forward_request(link, ends, *mad, bytes);
    } catch (const std::exception&) {
        return false;
    }
}

void on_port_closed(const ibv_gid& host) {
    if (WireTransport::current != nullptr) WireTransport::current->on_port_closed(host);
}

void disconnect_all_on_wire() noexcept {
    if (WireTransport::current != nullptr) WireTransport::current->disconnect_all();
}

}  // namespace anyverbs::nic::cm
