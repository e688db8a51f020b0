#include "nic/links/roce/datagram_route.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "nic/links/roce/rx_connection.hpp"
#include "nic/links/roce/tx_connection.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/qp_context.hpp"
#include "nic/transport/responder.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr std::size_t most_begun = 256;
static_assert(longest_datagram >= grh_length + longest_payload);

const QpContext* datagram_target(const Worker& worker, const Addresses& addresses, std::uint32_t qpn) noexcept {
    const QpContext* target = worker.core.queues.find_qp(qpn);
    const bool takes_it =
        target != nullptr && is_for(target->device(), addresses) && target->transport() == TransportType::ud;
    return takes_it ? target : nullptr;
}

ibv_grh grh_of(const Addresses& addresses, const Packet& packet, bool with_immediate) noexcept {
    const LinkHeader& link = addresses.link;
    const Path path{.destination_gid = addresses.local,
                    .flow_label = link.flow_label,
                    .hop_limit = link.is_present ? addresses.hop_limit : usual_hop_limit,
                    .traffic_class = addresses.traffic_class};
    const bool over_udp = !link.is_present || (link.layer == ethernet_port && link.service_level != 0);
    return make_grh(addresses.remote, over_udp, path, packet.length, with_immediate);
}

}  // namespace

SendStatus DatagramRoute::transmit(Transfer& transfer) noexcept {
    const Request& request = transfer.request;
    if (request.transport == TransportType::ud) return transmit_datagram(transfer);
    Packet packet{.transport = TransportType::uc, .mtu = mtu_, .destination = qpn_of(request.destination)};
    for (std::uint32_t index = 0; index < packets_for(request.length, mtu_); ++index) {
        describe_packet(request, index, packet);
        packet.psn = (request.psn + request.offset / bytes_of(mtu_) + index) & low_24_bits;
        if (!add(transfer, packet, index * bytes_of(mtu_))) return SendStatus::faulted;
    }
    return SendStatus::finished;
}

// The routing header that a local receiver is given does not travel: there, the IP header takes its place.
SendStatus DatagramRoute::transmit_datagram(const Transfer& transfer) noexcept {
    const Request& request = transfer.request;
    const Packet packet{.transport = TransportType::ud,
                        .kind = Kind::send,
                        .flags = static_cast<std::uint8_t>(request.flags & ~Request::with_grh),
                        .destination = qpn_of(request.destination),
                        .psn = request.psn,
                        .source = qpn_of(request.source),
                        .access_key = request.access_key,
                        .immediate = request.immediate,
                        .length = request.length - (request.has(Request::with_grh) ? grh_length : 0)};
    if (packet.length > bytes_of(mtu_)) return transmit_in_parts(transfer, packet);
    return add(transfer, packet, 0) ? SendStatus::finished : SendStatus::faulted;
}

// Only EFA's send queues take such a datagram.
SendStatus DatagramRoute::transmit_in_parts(const Transfer& transfer, const Packet& whole) noexcept {
    Packet part = whole;
    part.transport = TransportType::srd;
    part.is_datagram_part = true;
    part.mtu = part_mtu_;
    part.generation = ++datagrams_in_parts_;
    for (part.psn = 0; part.psn < packets_for(whole.length, part.mtu); ++part.psn) {
        const std::uint32_t offset = part.psn * bytes_of(part.mtu);
        part.length = std::min(whole.length - offset, bytes_of(part.mtu));
        part.first = offset == 0;
        part.last = offset + part.length == whole.length;
        part.flags = part.last ? whole.flags : 0;
        if (!add(transfer, part, offset)) return SendStatus::faulted;
    }
    return SendStatus::finished;
}

bool DatagramRoute::add(const Transfer& transfer, const Packet& packet, std::uint32_t offset) noexcept {
    IoVector memory;
    return transfer.sender.find_memory(transfer.cookie(), offset, packet.length, memory) &&
           outbox_.add(addresses_, packet, &memory);
}

void take_datagram(Worker& worker, const Addresses& addresses, const Packet& packet) noexcept {
    const bool to_group = packet.destination == multicast_qpn && is_multicast(addresses.local);
    const QpContext* target = to_group ? nullptr : datagram_target(worker, addresses, packet.destination);
    if (!to_group && target == nullptr) {
        ++worker.counters.wire.no_queue;
        return;
    }
    const ResponderRecord of_group{.port = addresses.link.is_present ? addresses.link.layer : ethernet_port,
                                   .mtu = IBV_MTU_4096};
    Request request = request_from(worker.core, addresses, packet, to_group ? of_group : target->record());
    request.group = addresses.local;

    std::array<std::byte, longest_datagram> bytes;
    const bool has_grh =
        addresses.link.is_present ? addresses.link.is_global : !is_vendor_port(port_of(request.destination));
    const std::size_t header = has_grh ? grh_length : 0;
    if (has_grh) {
        const ibv_grh grh = grh_of(addresses, packet, request.has(Request::with_immediate));
        std::memcpy(bytes.data(), &grh, header);
        request.flags |= Request::with_grh;
        request.total = request.length += header;
    }
    std::memcpy(bytes.data() + header, packet.payload, packet.length);
    if (!Responder::serve(worker, request, bytes.data()).is_ack()) ++worker.counters.wire.no_queue;
}

void DatagramAssembly::take(Worker& worker, const Addresses& addresses, const Packet& part) {
    auto& counters = worker.counters.wire;
    const QpContext* target = datagram_target(worker, addresses, part.destination);
    if (target == nullptr || !target->device().caps().has_own_fabric || target->record().access_key != part.access_key)
        return void(++counters.no_queue);

    auto found = std::ranges::find_if(begun_, [&](const Begun& one) {
        return one.last_part.source == part.source && one.last_part.destination == part.destination &&
               same_gid(one.host, addresses.remote);
    });
    if (part.first) {
        if (found == begun_.end() && begun_.size() == most_begun) {
            found = begun_.begin();
            ++counters.overload;
        }
        if (found != begun_.end()) begun_.erase(found);
        found = begun_.insert(begun_.end(), {addresses.remote});
    } else if (found == begun_.end() || part.generation != found->last_part.generation ||
               part.psn != found->last_part.psn + 1) {
        return void(++counters.out_of_window);
    }
    if (found->bytes.size() + part.length > longest_datagram) return void(++counters.malformed);
    found->bytes.insert(found->bytes.end(), part.payload, part.payload + part.length);
    found->last_part = part;
    if (!part.last) return;

    Packet whole = part;
    whole.transport = TransportType::ud;
    whole.payload = found->bytes.empty() ? part.payload : found->bytes.data();
    whole.length = static_cast<std::uint32_t>(found->bytes.size());
    take_datagram(worker, addresses, whole);
    begun_.erase(found);
}

}  // namespace anyverbs::nic::roce
