#include "nic/links/roce/rx_connection.hpp"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <optional>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/diagnosis.hpp"
#include "nic/transport/qp_context.hpp"
#include "nic/transport/responder.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr std::uint32_t half_of_all_numbers = 1U << 23;
constexpr std::size_t most_responses = 64;
constexpr std::size_t atomics_remembered = deepest_read_queue;
constexpr std::uint32_t packets_in_one_answer = 256;

// No standard packet names its sender's MTU, but the first of a message shows it by its length.
[[gnu::cold, gnu::noinline]] void explain_malformed(Hooks* hooks, const Packet& packet, std::uint32_t mtu) noexcept {
    const bool shows_mtu = packet.length >= bytes_of(IBV_MTU_256) && std::has_single_bit(packet.length);
    if (!packet.first || (packet.last ? packet.length <= mtu : packet.length == mtu || !shows_mtu))
        return explain("qp {:#x} refuses a packet that does not fit the length or the kind of its message",
                       packet.destination);
    const Line cause = describe_other_mtu(mtu, std::bit_ceil(packet.length), packet.last);
    explain("qp {:#x} refuses a request from another host: {}", packet.destination, cause.view());
    if (hooks != nullptr) hooks->on_disagreement(packet.destination, cause.view());
}

}  // namespace

bool is_for(const Device& device, const Addresses& addresses) noexcept {
    return device.answers_to(addresses.local) &&
           (!addresses.link.is_present || addresses.link.layer == layer_of(device.port()));
}

Request request_from(Core& core, const Addresses& addresses, const Packet& packet,
                     const ResponderRecord& record) noexcept {
    Request request{.operation = packet.operation(),
                    .flags = packet.flags,
                    .transport = packet.transport,
                    .mtu = record.mtu,
                    .service_level = addresses.link.is_present ? addresses.link.service_level
                                                               : packet_type(IBV_GID_TYPE_ROCE_V2, addresses.remote),
                    .destination = queue_address(record.port, packet.destination),
                    .source = is_addressed(packet.transport) ? queue_address(wire_port, packet.source) : record.peer,
                    .psn = packet.psn,
                    .length = packet.length,
                    .immediate = packet.immediate,
                    .total = packet.length,
                    .srq_number = packet.shared_queue,
                    .access_key = packet.access_key};
    if (const auto place = record.port < ethernet_port ? place_of(addresses.remote) : std::nullopt)
        request.set_source_lid(lid_of(place->rail, first_lid_of(place->host)));
    const bool names_sender = is_vendor_port(record.port) && record.access_key == packet.access_key;
    const QpContext* target = names_sender ? core.queues.find_qp(packet.destination) : nullptr;
    if (target != nullptr) {
        request.address_number = core.hosts.number_of(addresses.remote);
        if (target->knows_host(addresses.remote)) request.flags |= Request::from_known_host;
    }
    return request;
}

void RxConnection::take(const Addresses& addresses, const Packet& packet, ResponderRecord& record,
                        Outbox& outbox) noexcept {
    qpn_ = packet.destination;
    addresses_ = addresses;
    reply_.transport = packet.transport;
    Request request = request_from(worker_.core, addresses, packet, record);
    if (packet.has_session()) {
        if (!enter_generation(packet)) return void(++worker_.counters.wire.out_of_window);
    } else {
        // Pairs with the release in advance(), which another process may have made.
        const std::uint64_t position = record.position.load(std::memory_order_acquire);
        reply_.mtu = record.mtu;
        reply_.destination = qpn_of(record.peer);
        offset_ = static_cast<std::uint32_t>(position);
        expected_ = (psn_at(position) + offset_ / bytes_of(reply_.mtu)) & low_24_bits;
        request.psn = psn_at(position);
    }

    const std::uint32_t ahead = psn_distance(expected_, packet.psn);
    if (packet.transport == TransportType::uc) {
        // After a loss, the next message starts afresh.
        if (packet.first) {
            offset_ = 0;
            request.psn = expected_ = packet.psn;
        }
        if (packet.psn == expected_) return take_next(packet, request);
        ++worker_.counters.wire.out_of_window;
        return;
    }
    if (responses_.size() >= most_responses) {
        ++worker_.counters.wire.overload;
    } else if (ahead >= half_of_all_numbers) {
        take_duplicate(packet, request, record);
    } else if (ahead == 0 && refusal_ == 0) {
        take_next(packet, request);
    } else {
        take_stray(packet);
    }
    // At once, so that a read does not see what a later request writes.
    if (!responses_.empty()) answer(outbox);
}

void RxConnection::refuse(const Addresses& addresses, const Packet& packet, ResponderRecord& record,
                          Outbox& outbox) noexcept {
    enter_generation(packet);
    expected_ = packet.psn;
    take(addresses, packet, record, outbox);
}

bool RxConnection::enter_generation(const Packet& packet) noexcept {
    if (reply_.mtu != 0 && static_cast<std::int32_t>(packet.generation - reply_.generation) <= 0)
        return packet.generation == reply_.generation && packet.mtu == reply_.mtu;
    let_go();
    reply_.mtu = packet.mtu;
    reply_.destination = packet.source;
    reply_.source = packet.destination;
    reply_.session = packet.session;
    reply_.generation = packet.generation;
    expected_ = offset_ = refusal_ = 0;
    told_of_gap_ = owes_acknowledgement_ = false;
    fetched_.clear();
    return true;
}

void RxConnection::let_go() noexcept {
    responses_.clear();
    if (held_ == no_receive) return;
    const WithoutProxy alone(worker_);
    worker_.core.queues.find_qp(qpn_)->receives().put_back(std::exchange(held_, no_receive));
    refusal_ = syndrome::of({Syndrome::nak_remote_operation});  // The rest of its message has nowhere to go.
}

bool RxConnection::is_well_formed(const Packet& packet, std::uint32_t offset) const noexcept {
    const std::uint32_t mtu = bytes_of(reply_.mtu);
    const std::uint64_t end = std::uint64_t{offset} + packet.length;
    const std::uint32_t total = packet.first ? packet.total : total_;
    if (packet.first != (offset == 0) || (!packet.first && packet.kind != kind_) ||
        std::uint64_t{total} + packet.earlier > longest_message ||
        (packet.last ? packet.length > mtu : packet.length != mtu))
        return false;
    switch (packet.kind) {
        case Kind::send: return end <= (packet.transport == TransportType::srd ? longest_datagram : longest_message);
        case Kind::write: return packet.last ? end == total : end < total;
        case Kind::atomic_write: return total == sizeof(std::uint64_t) && end == total;
        default: return true;
    }
}

void RxConnection::take_next(const Packet& packet, Request& request) noexcept {
    Verdict verdict{Syndrome::nak_invalid_request};
    if (is_well_formed(packet, offset_)) {
        if (packet.first) {
            kind_ = packet.kind;
            remote_address_ = packet.remote_address;
            key_ = packet.key;
            const bool is_plain_atomic = is_atomic(packet.operation()) && !request.has(Request::masked);
            total_ = is_plain_atomic ? sizeof(std::uint64_t) : packet.total;
        }
        request.offset = packet.earlier + offset_;
        request.remote_address = remote_address_ - packet.earlier;
        request.key = key_;
        // A send's length is known only at its end. Until then, it is at least one more than has come.
        request.total = kind_ == Kind::send ? offset_ + packet.length + (packet.last ? 0 : 1) : packet.earlier + total_;
        if (fetches(request.operation)) request.length = total_;
        const bool adds = kind_ == Kind::fetch_add;
        request.atomic = {adds ? packet.value : packet.compare, packet.value};
        request.masks = packet.masks;
        verdict = carry_out(packet, request);
    } else {
        ++worker_.counters.wire.malformed;
        if (!packet.has_session()) explain_malformed(worker_.hooks, packet, bytes_of(reply_.mtu));
        if (is_reliable(packet.transport) && !packet.has_session())
            Responder::fail_connection(worker_.core, qpn_, Syndrome::nak_invalid_request);
    }

    if (!is_reliable(packet.transport) || verdict.syndrome == Syndrome::dropped) return;
    if (rarely(verdict.syndrome == Syndrome::busy)) return respond(ask_to_wait(expected_));
    told_of_gap_ = !verdict.is_ack();
    last_stray_ = expected_;
    if (!verdict.is_ack()) {
        if (packet.has_session()) refusal_ = syndrome::of(verdict);
        return respond({.kind = Kind::acknowledge, .syndrome = syndrome::of(verdict), .psn = expected_});
    }
    expected_ = (expected_ + (kind_ == Kind::read ? packets_for(total_, reply_.mtu) : 1)) & low_24_bits;
    offset_ = packet.last ? 0 : offset_ + packet.length;
    reply_.messages += packet.last ? 1 : 0;
    owes_acknowledgement_ =
        kind_ <= Kind::write && (owes_acknowledgement_ || packet.wants_acknowledgement || packet.last);
}

Verdict RxConnection::carry_out(const Packet& packet, const Request& request) noexcept {
    Responder responder(worker_, request, packet.has_session() ? &held_ : nullptr);
    if (packet.kind == Kind::read) {
        Verdict verdict = responder.admit();
        if (!verdict.is_ack() || !(verdict = responder.commit()).is_ack()) return verdict;
        respond(
            {Kind::read_response, syndrome::accepted, packet.psn, key_, responder.pdn(), total_, 0, remote_address_});
        return {};
    }
    std::uint64_t found = 0;
    const bool atomic = is_atomic(request.operation);
    // Room to remember the result comes first: once carried out, an atomic must never be again.
    if (atomic && fetched_.size() == atomics_remembered) fetched_.pop();
    if (atomic && !fetched_.push({UINT32_MAX, 0})) return {Syndrome::dropped};
    const Verdict verdict =
        responder.serve(atomic ? reinterpret_cast<std::byte*>(&found) : const_cast<std::byte*>(packet.payload));
    if (!verdict.is_ack()) return verdict;
    if (atomic) {
        fetched_[fetched_.size() - 1] = {packet.psn, found};
        respond({.kind = Kind::atomic_acknowledge, .syndrome = syndrome::accepted, .psn = packet.psn, .value = found});
    } else if (packet.kind == Kind::atomic_write) {
        respond({.kind = Kind::read_response, .syndrome = syndrome::accepted, .psn = packet.psn});
    }
    return {};
}

void RxConnection::take_duplicate(const Packet& packet, Request& request, const ResponderRecord& record) noexcept {
    ++worker_.counters.wire.out_of_window;
    Response response{.kind = Kind::read_response, .syndrome = syndrome::accepted, .psn = packet.psn};
    if (packet.kind <= Kind::write) {
        owes_acknowledgement_ |= packet.wants_acknowledgement || packet.last;
    } else if (packet.kind == Kind::atomic_write) {
        respond(response);
    } else if (packet.kind == Kind::read) {
        // It is read again, and so checked again. A failure may only mean that it comes late, and harms nothing.
        request.key = packet.key;
        request.remote_address = packet.remote_address;
        request.total = packet.total;
        const bool was_asked = packet.total <= longest_message &&
                               packets_for(packet.total, reply_.mtu) <= psn_distance(packet.psn, expected_);
        const std::optional<std::uint32_t> pdn =
            was_asked ? Responder::domain_of_repeat(worker_.core, record, request) : std::nullopt;
        if (!pdn) return;
        responses_.clear();  // The requester has gone back, and will ask for these again.
        response.key = packet.key;
        response.pdn = *pdn;
        response.length = packet.total;
        response.value = packet.remote_address;
        respond(response);
    } else {
        for (std::size_t index = fetched_.size(); index-- != 0;) {  // Newest first, since numbers wrap.
            if (fetched_[index].psn != packet.psn) continue;
            response.kind = Kind::atomic_acknowledge;
            response.value = fetched_[index].value;
            return respond(response);
        }
    }
}

// A gap is reported once for each time that the requester goes over it.
void RxConnection::take_stray(const Packet& packet) noexcept {
    ++worker_.counters.wire.out_of_window;
    const bool gone_back = psn_distance(expected_, packet.psn) <= psn_distance(expected_, last_stray_);
    last_stray_ = packet.psn;
    if (std::exchange(told_of_gap_, true) && !gone_back) return;
    respond({.kind = Kind::acknowledge,
             .syndrome = refusal_ != 0 ? refusal_ : syndrome::out_of_sequence,
             .psn = expected_});
}

// Any requester takes it for a repeated acknowledgement. Ours also starts its timeout again.
RxConnection::Response RxConnection::ask_to_wait(std::uint32_t psn) noexcept {
    return {.kind = Kind::acknowledge, .syndrome = syndrome::no_credits, .psn = psn - 1};
}

void RxConnection::respond(const Response& response) noexcept {
    if (!responses_.push(response)) ++worker_.counters.wire.overload;
}

void RxConnection::answer(Outbox& outbox) noexcept {
    for (std::uint32_t sent = 0; sent < packets_in_one_answer && !responses_.empty(); ++sent) {
        if (send_part(responses_.front(), outbox)) continue;
        responses_.pop();
        if (std::exchange(read_has_failed_, false)) return fail_read();
    }
    if (!responses_.empty() || !std::exchange(owes_acknowledgement_, false)) return;
    Response all_so_far{.kind = Kind::acknowledge, .syndrome = syndrome::accepted, .psn = expected_ - 1};
    send_part(all_so_far, outbox);
}

// As on one host, it is the end of a connection. A session goes on with its next generation.
void RxConnection::fail_read() noexcept {
    responses_.clear();
    owes_acknowledgement_ = false;
    if (!reply_.has_session()) Responder::fail_connection(worker_.core, qpn_, Syndrome::nak_remote_access);
}

// False when there is no more of it to send.
bool RxConnection::send_part(Response& response, Outbox& outbox) noexcept {
    Packet packet = reply_;
    packet.kind = response.kind;
    packet.syndrome = response.syndrome;
    packet.psn = (response.psn + response.offset / bytes_of(reply_.mtu)) & low_24_bits;
    packet.value = response.value;
    packet.length = std::min(response.length - response.offset, bytes_of(reply_.mtu));
    packet.first = response.offset == 0;
    packet.last = response.offset + packet.length == response.length;

    if (rarely(worker_.core.gpu.is_in_use()) && packet.first) worker_.core.gpu.begin_message(response.length);
    IoVector memory;
    const KeyUse use{response.key, response.pdn, qpn_, IBV_ACCESS_REMOTE_READ, response.value, response.length};
    const bool is_allowed =
        packet.length == 0 || worker_.core.keys.resolve(use, response.offset, packet.length, memory, qpn_);
    if (!is_allowed || !outbox.add(addresses_, packet, &memory)) {
        if (is_allowed && GpuCopier::take_lateness()) {  // The requester asks again for the rest.
            response = ask_to_wait(packet.psn);
            return true;
        }
        if (is_allowed) explain(memory_gone_cause, qpn_);
        read_has_failed_ = true;
        response = {
            .kind = Kind::acknowledge, .syndrome = syndrome::of({Syndrome::nak_remote_access}), .psn = packet.psn};
        return true;
    }
    response.offset += packet.length;
    return !packet.last;
}

}  // namespace anyverbs::nic::roce
