#include "nic/inspect/capture/segment.hpp"

#include <cstring>

#include "nic/links/roce/tx_connection.hpp"
#include "nic/transport/describe.hpp"

namespace anyverbs::nic::capture {

using roce::Kind;
using roce::Packet;

Segment::Segment(File& file, const QpContext& owner, const Work& work, const Cookie& cookie) noexcept
    : frames_(file),
      owner_(owner),
      work_(const_cast<Work&>(work)),  // It is only read, though resolve_work() does not promise that.
      cookie_(cookie),
      peer_(is_addressed(owner.transport()) ? work.remote_queue : owner.attributes().dest_qp_num & low_24_bits),
      mtu_(owner.transport() >= TransportType::srd ? IBV_MTU_4096 : owner.attributes().path_mtu),
      ends_message_(cookie.offset + cookie.length >= work.length),  // A datagram's segment may hold its GRH too.
      first_(cookie.offset / bytes_of(mtu_)),
      end_(ends_message_ ? roce::packets_for(work.length, mtu_) : (cookie.offset + cookie.length) / bytes_of(mtu_)) {}

// SRD has no sequence numbers here, so each message is a generation that counts from zero.
Packet Segment::request_at(std::uint32_t index) const noexcept {
    return {.transport = owner_.transport(),
            .kind = static_cast<Kind>(work_.operation),
            .mtu = mtu_,
            .destination = peer_,
            .psn = (cookie_.psn + index) & low_24_bits,
            .source = owner_.number(),
            .generation = owner_.transport() == TransportType::srd ? cookie_.index : 0,
            .session = cookie_.epoch,
            .access_key = work_.access_key,
            .shared_queue = work_.remote_queue};
}

Packet Segment::answer_at(std::uint32_t index, Kind kind, std::uint32_t messages) const noexcept {
    Packet packet = request_at(index);
    std::swap(packet.source, packet.destination);
    packet.kind = kind;
    packet.syndrome = roce::syndrome::accepted;
    packet.access_key = 0;
    packet.messages = messages;
    return packet;
}

void Segment::record_request(const Request& request) noexcept {
    if (fetches(work_.operation)) return record_fetch();
    Request message = request;
    message.offset = 0;
    message.total = message.length = work_.length;
    const bool is_datagram = message.transport == TransportType::ud;  // One packet, though EFA's can exceed the MTU.
    for (std::uint32_t index = first_; index < (is_datagram ? 1 : end_); ++index) {
        Packet packet = request_at(index);
        if (is_datagram) {
            packet.flags = message.flags;
            packet.immediate = message.immediate;
            packet.access_key = message.access_key;
            packet.length = message.length;
        } else {
            roce::describe_packet(message, index, packet);
        }
        packet.wants_acknowledgement = is_reliable(message.transport) && index + 1 == end_;
        packet.payload = payload(index * bytes_of(mtu_), packet.length, nullptr);
        send(packet);
    }
}

// One request asks for all segments.
void Segment::record_fetch() noexcept {
    if (cookie_.offset != 0) return;
    Packet packet = request_at(0);
    packet.wants_acknowledgement = true;
    packet.remote_address = work_.remote_address;
    packet.key = work_.key;
    packet.total = work_.length;
    if (work_.operation == Operation::fetch_add) {
        packet.value = work_.atomic.compare_or_add;
    } else if (work_.operation == Operation::compare_swap) {
        packet.value = work_.atomic.swap;
        packet.compare = work_.atomic.compare_or_add;
    }
    packet.flags = work_.flags & Request::masked;
    if (packet.flags != 0) packet.masks = work_.masks();
    send(packet);
}

void Segment::record_acceptance(const std::byte* response, std::uint32_t& messages) noexcept {
    const std::uint32_t before = std::exchange(messages, messages + (ends_message_ ? 1 : 0));
    if (work_.operation == Operation::read) {
        for (std::uint32_t index = first_; index < end_; ++index) {
            const std::uint32_t offset = index * bytes_of(mtu_);
            const bool last = ends_message_ && index + 1 == end_;
            Packet packet = answer_at(index, Kind::read_response, last ? messages : before);
            packet.first = index == 0;
            packet.last = last;
            packet.length = std::min(work_.length - offset, bytes_of(mtu_));
            packet.payload = payload(offset, packet.length, response);
            send(packet);
        }
    } else if (is_atomic(work_.operation)) {
        Packet packet = answer_at(0, Kind::atomic_acknowledge, messages);
        std::memcpy(&packet.value, payload(0, work_.length, response), work_.length);
        send(packet);
    } else if (first_ != end_) {
        const bool is_word = work_.operation == Operation::atomic_write;
        send(answer_at(end_ - 1, is_word ? Kind::read_response : Kind::acknowledge, messages));
    }
}

void Segment::record_refusal(Verdict verdict, std::uint32_t messages) noexcept {
    Packet packet = answer_at(first_, Kind::acknowledge, messages);
    packet.syndrome = roce::syndrome::of(verdict);
    send(packet);
}

void Segment::send(const Packet& packet) noexcept {
    const std::uint32_t from = node_of(packet.source);
    const bool is_multicast = packet.transport == TransportType::ud && work_.path.multicast;
    frames_.add(
        is_multicast ? to_group(from, work_.path.destination_gid) : between_nodes(from, node_of(packet.destination)),
        packet);
}

// What lies before the segment's response is in the work's memory by now. Memory that has gone reads as zeros.
const std::byte* Segment::payload(std::uint32_t offset, std::uint32_t length, const std::byte* response) noexcept {
    if (response != nullptr && offset >= cookie_.offset) return response + (offset - cookie_.offset);
    if (fetches(work_.operation) && work_.is(Work::scattered)) return owner_.send_queue().response_of(work_);
    const std::uint32_t in_memory = response != nullptr ? cookie_.offset - offset : length;
    IoVector iov;
    if (!resolve_work(work_, owner_, offset, in_memory, iov) || !iov.gather(payload_.data(), in_memory))
        payload_.fill(std::byte{0});
    if (response != nullptr) std::memcpy(&payload_[in_memory], response, length - in_memory);
    return payload_.data();
}

}  // namespace anyverbs::nic::capture
