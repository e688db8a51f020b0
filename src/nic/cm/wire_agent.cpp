#include "nic/cm/wire_agent.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "nic/cm/local_ports.hpp"
#include "nic/cm/route.hpp"
#include "nic/cm/wire_transport.hpp"
#include "nic/links/roce/steering.hpp"

namespace anyverbs::nic::cm {

static_assert(roce::cm_request == static_cast<std::uint32_t>(MessageKind::request) &&
              roce::cm_datagram_request == static_cast<std::uint32_t>(MessageKind::datagram_request) &&
              roce::cm_datagram_reply == static_cast<std::uint32_t>(MessageKind::datagram_reply));

const Device* WireAgent::device(const ibv_gid& address) const noexcept {
    const auto found = std::ranges::find_if(
        core.devices, [&](const Device& one) { return one.is_ethernet() && one.answers_to(address); });
    return found != core.devices.end() ? &*found : nullptr;
}

void WireAgent::transmit(const roce::Addresses& ends, const Mad& mad) const noexcept {
    if (link() != nullptr) link()->send_management(ends, encode(mad));
}

// The addresses are taken from the packet, whatever the message claims. False if no listener could have that service.
bool WireAgent::address_request(const roce::Addresses& ends, Mad& mad) const {
    constexpr std::array spaces{RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB};
    const auto* space = std::ranges::find(spaces, mad.service_id >> 16);
    if (space == spaces.end()) return false;
    Message& request = mad.message;
    const std::uint32_t scope = core.settings.net[ends.interface % core.settings.net.size()].index;
    request.space = *space;
    request.source = Address::from_gid(ends.remote, mad.source_port, scope);
    request.destination = Address::from_gid(ends.local, static_cast<std::uint16_t>(mad.service_id), scope);
    return true;
}

// Whatever devices this process has: the listener's may be others.
bool WireAgent::forward_request(const roce::Addresses& ends, Mad& mad, std::span<const std::byte> bytes) const {
    if (!address_request(ends, mad)) return false;
    const Message& request = mad.message;
    const Address anywhere = Address::wildcard(request.destination.family()).with_port(request.destination.port());
    return std::ranges::any_of(std::array{request.destination, anywhere}, [&](const Address& address) {
        return link()->medium().forward(port_names({request.space, address}, true).front(), ends, bytes);
    });
}

bool WireAgent::complete_request(const roce::Addresses& ends, Mad& mad) const {
    const Device* own = device(ends.local);
    if (own == nullptr || !address_request(ends, mad)) return false;

    Message& request = mad.message;
    const ibv_sa_path_rec asked = request.path;
    request.path = make_path(*own, ends.remote, ends.local, 0, asked.traffic_class);
    if (request.kind == MessageKind::request) {
        request.path.mtu = asked.mtu;
        request.path.flow_label = asked.flow_label;
        request.path.packet_life_time = asked.packet_life_time;
    }
    return true;
}

void WireAgent::take_request(const roce::Addresses& ends, Mad& mad, std::span<const std::byte> bytes,
                             bool forwarded) const {
    if (!forwarded && forward_request(ends, mad, bytes)) return;
    if (forwarded && complete_request(ends, mad))
        return transport != nullptr ? transport->take_request(ends, mad) : void();
    transmit(ends, {.message = refusal_of(mad.message, MessageStatus::no_listener),
                    .transaction = mad.transaction,
                    .service_id = mad.service_id});
}

void WireAgent::take_probe(const roce::Addresses& ends, const Mad& mad, std::uint32_t connection,
                           std::span<const std::byte> bytes, bool forwarded) const {
    const std::uint32_t seat = roce::seat_of(connection);
    if (seat != link()->seat() && (forwarded || link()->medium().forward(roce::seat_mailbox(seat), ends, bytes)))
        return;
    answer_probe(*this, ends, mad, transport != nullptr && transport->is_connected(connection, ends.remote));
}

void WireAgent::take(const roce::Addresses& ends, const roce::Packet& packet, std::span<const std::byte> bytes,
                     bool forwarded) {
    std::optional<Mad> mad =
        packet.access_key == roce::management_qkey ? decode({packet.payload, packet.length}) : std::nullopt;
    if (!mad) return void(++core.workers.first().counters.wire.malformed);
    const Message& message = mad->message;
    if (is_request(message.kind)) return take_request(ends, *mad, bytes, forwarded);
    if (const auto connection = probed_connection(*mad)) return take_probe(ends, *mad, *connection, bytes, forwarded);
    if (transport != nullptr && transport->take_answer(ends, *mad)) return;

    ++core.workers.first().counters.wire.no_queue;
    Mad answer{.message = {.sender = message.receiver, .receiver = message.sender},
               .transaction = mad->transaction,
               .about = Mad::About::reply};
    if (message.kind == MessageKind::disconnect_request) {
        answer.message.kind = MessageKind::disconnect_reply;
    } else if (message.kind == MessageKind::reply) {
        answer.message.kind = MessageKind::reject;
        answer.message.status = MessageStatus::unknown_connection;
    } else {
        return;
    }
    transmit(ends, answer);
}

bool WireAgent::pass_to_listener(const roce::Addresses& ends, std::span<const std::byte> bytes) noexcept {
    const std::optional<roce::Packet> packet = roce::parse(bytes);
    if (!packet || packet->transport != TransportType::ud || packet->destination != roce::management_qpn) return false;
    try {
        std::optional<Mad> mad = decode({packet->payload, packet->length});
        return mad && is_request(mad->message.kind) && forward_request(ends, *mad, bytes);
    } catch (const std::exception&) {
        return false;
    }
}

void WireAgent::on_port_closed(const ibv_gid& host) {
    if (transport != nullptr) transport->on_port_closed(host);
}

void WireAgent::say_goodbye() noexcept {
    if (transport != nullptr) transport->disconnect_all();
}

}  // namespace anyverbs::nic::cm
