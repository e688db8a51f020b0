#include "nic/links/roce/packet.hpp"

#include <algorithm>
#include <array>

#include "nic/base/big_endian.hpp"
#include "nic/protocol/device.hpp"

namespace anyverbs::nic::roce {
namespace {

struct Opcode {
    std::uint8_t code;  // The low five bits.
    Kind kind;
    bool first;
    bool last;
    std::uint8_t flags;
};

constexpr std::uint8_t immediate = Request::with_immediate;
constexpr std::uint8_t invalidate = Request::with_invalidate;
constexpr std::array<Opcode, 26> opcodes{{
    {0, Kind::send, true, false, 0},
    {1, Kind::send, false, false, 0},
    {2, Kind::send, false, true, 0},
    {3, Kind::send, false, true, immediate},
    {4, Kind::send, true, true, 0},
    {5, Kind::send, true, true, immediate},
    {6, Kind::write, true, false, 0},
    {7, Kind::write, false, false, 0},
    {8, Kind::write, false, true, 0},
    {9, Kind::write, false, true, immediate},
    {10, Kind::write, true, true, 0},
    {11, Kind::write, true, true, immediate},
    {12, Kind::read, true, true, 0},
    {13, Kind::read_response, true, false, 0},
    {14, Kind::read_response, false, false, 0},
    {15, Kind::read_response, false, true, 0},
    {16, Kind::read_response, true, true, 0},
    {17, Kind::acknowledge, true, true, 0},
    {18, Kind::atomic_acknowledge, true, true, 0},
    {19, Kind::compare_swap, true, true, 0},
    {20, Kind::fetch_add, true, true, 0},
    {22, Kind::send, false, true, invalidate},
    {23, Kind::send, true, true, invalidate},
    {29, Kind::atomic_write, true, true, 0},
    {30, Kind::compare_swap, true, true, Request::masked},
    {31, Kind::fetch_add, true, true, Request::masked},
}};

// The high three bits of an opcode, by TransportType.
constexpr std::array<std::uint8_t, 6> transport_codes{1, 0, 5, 6, 7, 3};

bool is_offered(TransportType transport, const Opcode& opcode) noexcept {
    const bool plain = opcode.flags != invalidate;
    switch (transport) {
        case TransportType::uc: return plain && opcode.kind <= Kind::write;
        case TransportType::ud: return plain && opcode.kind == Kind::send && opcode.first && opcode.last;
        case TransportType::srd:
            return plain && (opcode.kind <= Kind::write || opcode.kind == Kind::read ||
                             opcode.kind == Kind::read_response || opcode.kind == Kind::acknowledge);
        default: return true;
    }
}

constexpr std::uint8_t solicited_bit = 0x80;
constexpr std::uint8_t migrated_bit = 0x40;
constexpr std::uint8_t unsolicited_bit = 0x80;  // These two are in the session header.
constexpr std::uint8_t datagram_part_bit = 0x40;

// All that follows the base header.
template <class Fields, class P>
void extended_headers(Fields& fields, P& packet, std::uint8_t& session_flags) noexcept {
    if (packet.transport == TransportType::xrc && packet.is_request()) {
        fields.skip(1);
        fields.number(packet.shared_queue, 3);
    } else if (packet.has_session()) {
        fields.number(packet.session);
        fields.number(packet.generation);
        fields.number(packet.source, 3);
        fields.number(session_flags);
        fields.number(packet.access_key);
    } else if (packet.transport == TransportType::ud) {
        fields.number(packet.access_key, 4);
        fields.skip(1);
        fields.number(packet.source, 3);
    }
    if (packet.is_request() && packet.kind != Kind::send && packet.first) {
        fields.number(packet.remote_address);
        fields.number(packet.key);
        if (is_atomic(packet.operation())) {
            fields.number(packet.value);
            fields.number(packet.compare);
        }
        if ((packet.flags & Request::masked) != 0) {
            fields.number(packet.masks.compare_or_boundary);
            fields.number(packet.masks.swap);
        }
        if (!is_atomic(packet.operation()) || (packet.flags & Request::masked) != 0) fields.number(packet.total);
    }
    if (!packet.is_request() && (packet.first || packet.last)) {
        fields.number(packet.syndrome);
        fields.number(packet.messages, 3);
    }
    if (packet.kind == Kind::atomic_acknowledge) fields.number(packet.value);
    if ((packet.flags & immediate) != 0) fields.raw(&packet.immediate, sizeof packet.immediate);
    if ((packet.flags & immediate) != 0 && packet.has_session() && packet.kind == Kind::write)
        fields.number(packet.earlier);
    if ((packet.flags & invalidate) != 0) fields.number(packet.immediate);
}

// Indexed by the code of a NAK. Those after the first four are ours.
constexpr std::array refusals{
    Syndrome::dropped, Syndrome::nak_invalid_request, Syndrome::nak_remote_access, Syndrome::nak_remote_operation,
    Syndrome::dropped, Syndrome::no_such_queue,       Syndrome::unknown_sender,    Syndrome::feature_mismatch};
constexpr std::uint8_t not_ready_code = 0x20;

}  // namespace

std::uint8_t syndrome::of(Verdict refusal) noexcept {
    if (refusal.syndrome == Syndrome::rnr_nak) return not_ready_code | refusal.rnr_timer;
    return out_of_sequence + (std::find(refusals.begin(), refusals.end(), refusal.syndrome) - refusals.begin());
}

std::optional<Verdict> syndrome::verdict_in(std::uint8_t code) noexcept {
    const auto detail = static_cast<std::uint8_t>(code & 0x1f);
    if (code - detail == not_ready_code) return Verdict{Syndrome::rnr_nak, detail};
    if (code - detail != out_of_sequence || detail >= refusals.size() || refusals[detail] == Syndrome::dropped)
        return std::nullopt;
    return Verdict{refusals[detail]};
}

std::optional<Packet> parse(std::span<const std::byte> bytes) noexcept {
    FieldReader fields(bytes);
    Packet packet{};
    std::uint8_t code = 0;
    std::uint8_t bits = 0;
    std::uint16_t partition = 0;
    std::uint8_t acknowledgement = 0;
    fields.number(code);
    fields.number(bits);
    fields.number(partition);
    fields.skip(1);
    fields.number(packet.destination, 3);
    fields.number(acknowledgement);
    fields.number(packet.psn, 3);

    const auto* transport = std::find(transport_codes.begin(), transport_codes.end(), code >> 5);
    const auto* opcode =
        std::find_if(opcodes.begin(), opcodes.end(), [code](const Opcode& row) { return row.code == (code & 31); });
    const bool in_our_partition = (partition | 0x8000) == Device::default_pkey;
    if (transport == transport_codes.end() || opcode == opcodes.end() || (bits & 15) != 0 || !in_our_partition)
        return std::nullopt;
    packet.transport = static_cast<TransportType>(transport - transport_codes.begin());
    packet.kind = opcode->kind;
    packet.first = opcode->first;
    packet.last = opcode->last;
    packet.flags = opcode->flags | ((bits & solicited_bit) != 0 ? Request::solicited : 0);
    packet.wants_acknowledgement = acknowledgement >> 7 != 0;

    std::uint8_t session_flags = 0;
    extended_headers(fields, packet, session_flags);
    packet.mtu = session_flags & 15;
    if ((session_flags & unsolicited_bit) != 0) packet.flags |= Request::unsolicited;
    packet.is_datagram_part = (session_flags & datagram_part_bit) != 0;

    const std::size_t size = fields.rest().size();
    const std::size_t padding = bits >> 4 & 3;
    const bool has_payload = packet.kind <= Kind::atomic_write || packet.kind == Kind::read_response;
    if (fields.overrun() || !is_offered(packet.transport, *opcode) || size % 4 != 0 || padding > size ||
        size > (has_payload ? longest_payload : 0) ||
        ((packet.flags & Request::masked) != 0 && packet.total != 4 && packet.total != 8) ||
        (packet.is_datagram_part && (packet.transport != TransportType::srd || packet.kind != Kind::send)) ||
        (packet.has_session() && (packet.mtu < IBV_MTU_256 || packet.mtu > IBV_MTU_4096)))
        return std::nullopt;
    packet.payload = fields.rest().data();
    packet.length = static_cast<std::uint32_t>(size - padding);
    return packet;
}

std::byte* write_headers(const Packet& packet, std::byte* place) noexcept {
    const auto* opcode = std::find_if(opcodes.begin(), opcodes.end(), [&](const Opcode& row) {
        return row.kind == packet.kind && row.first == packet.first && row.last == packet.last &&
               row.flags == (packet.flags & (immediate | invalidate | Request::masked));
    });
    FieldWriter fields(place);
    fields.number(transport_codes[static_cast<std::size_t>(packet.transport)] << 5 | opcode->code, 1);
    fields.number(
        ((packet.flags & Request::solicited) != 0 ? solicited_bit : 0) | migrated_bit | (-packet.length & 3) << 4, 1);
    fields.number(Device::default_pkey);
    fields.skip(1);
    fields.number(packet.destination, 3);
    fields.number(packet.wants_acknowledgement ? 0x80 : 0, 1);
    fields.number(packet.psn, 3);
    auto session_flags =
        static_cast<std::uint8_t>(packet.mtu | ((packet.flags & Request::unsolicited) != 0 ? unsolicited_bit : 0) |
                                  (packet.is_datagram_part ? datagram_part_bit : 0));
    extended_headers(fields, packet, session_flags);
    return fields.place();
}

}  // namespace anyverbs::nic::roce
