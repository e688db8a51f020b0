#include "nic/roce/datagram_route.hpp"

#include <array>
#include <cstring>

#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/objects/address_handle.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/roce/flow.hpp"
#include "nic/roce/inlet.hpp"
#include "nic/transport/responder.hpp"

namespace anyverbs::nic::roce {

Carried DatagramRoute::carry(Transfer& transfer) noexcept {
    const Request& request = transfer.request;
    if (request.transport == Transport::ud) return carry_datagram(transfer);
    Packet packet{.transport = Transport::uc, .mtu = mtu_, .destination = qpn_of(request.destination)};
    for (std::uint32_t index = 0; index < packets_for(request.length, mtu_); ++index) {
        describe_packet(request, index, packet);
        packet.psn = (request.psn + request.offset / bytes_of(mtu_) + index) & low_24_bits;
        Pieces memory;
        if (!transfer.sender.find_memory(transfer.ticket(), index * bytes_of(mtu_), packet.length, memory) ||
            !outbox_.add(ends_, packet, &memory))
            return Carried::faulted;
    }
    return Carried::finished;
}

// The routing header that a local receiver is given does not travel: there, the IP header takes its place.
Carried DatagramRoute::carry_datagram(const Transfer& transfer) noexcept {
    const Request& request = transfer.request;
    const Packet packet{.transport = Transport::ud,
                        .kind = Kind::send,
                        .flags = static_cast<std::uint8_t>(request.flags & ~Request::with_grh),
                        .destination = qpn_of(request.destination),
                        .psn = request.psn,
                        .source = qpn_of(request.source),
                        .access_key = request.access_key,
                        .immediate = request.immediate,
                        .length = request.length - (request.has(Request::with_grh) ? grh_length : 0)};
    if (packet.length > bytes_of(mtu_)) {
        ++engine().counters.wire.overload;
        return explained(Carried::finished, "qp {:#x}: a datagram of {} bytes is lost: the interface's MTU allows {}",
                         packet.source, packet.length, bytes_of(mtu_));
    }
    Pieces memory;
    const bool sent =
        transfer.sender.find_memory(transfer.ticket(), 0, packet.length, memory) && outbox_.add(ends_, packet, &memory);
    return sent ? Carried::finished : Carried::faulted;
}

void take_datagram(const Ends& ends, const Packet& packet) noexcept {
    constexpr std::uint8_t usual_hop_limit = 64;  // A socket shows the real one only at a cost to every packet.
    const bool to_group = packet.destination == multicast_qpn && is_multicast(ends.local);
    const QueuePair* target = to_group ? nullptr : engine().find_queue_pair(packet.destination);
    if (!to_group && (target == nullptr || !target->device().is_on_wire() || target->transport() != Transport::ud)) {
        ++engine().counters.wire.no_queue;
        return;
    }
    const ResponderRecord of_group{.port = ethernet_port, .mtu = IBV_MTU_4096};
    Request request = request_from(ends, packet, to_group ? of_group : target->record());
    request.group = ends.local;

    std::array<std::byte, grh_length + longest_payload> bytes;
    const std::size_t header = is_efa(port_of(request.destination)) ? 0 : grh_length;
    if (header != 0) {
        const ibv_grh grh = make_grh(ends.remote, true, {.destination_gid = ends.local, .hop_limit = usual_hop_limit},
                                     packet.length, request.has(Request::with_immediate));
        std::memcpy(bytes.data(), &grh, header);
        request.flags |= Request::with_grh;
        request.total = request.length += header;
    }
    std::memcpy(bytes.data() + header, packet.payload, packet.length);
    if (!Responder::serve(request, bytes.data()).accepted()) ++engine().counters.wire.no_queue;
}

}  // namespace anyverbs::nic::roce
