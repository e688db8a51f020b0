#include "nic/inspect/capture/frames.hpp"

#include <netinet/in.h>

#include <algorithm>
#include <array>

#include "nic/base/big_endian.hpp"
#include "nic/links/roce/icrc.hpp"
#include "nic/protocol/gid.hpp"

namespace anyverbs::nic::capture {
namespace {

using roce::ipv4_header;
using roce::ipv6_header;
using roce::udp_header;
using roce::usual_hop_limit;

constexpr std::size_t ethernet_header = 14;
constexpr std::uint32_t made_up_ipv4 = 0xc612'0000;            // 198.18.0.0, for benchmarks (RFC 2544).
constexpr std::uint64_t made_up_ipv6 = 0x2001'0002'0000'0000;  // Its twin (RFC 5180).
constexpr std::uint16_t first_dynamic_port = 0xc000;

std::uint16_t internet_checksum(std::span<const std::byte> bytes, std::uint64_t sum = 0) noexcept {
    for (std::size_t at = 0; at < bytes.size(); ++at)
        sum += std::to_integer<unsigned>(bytes[at]) << (at % 2 == 0 ? 8 : 0);
    while (sum > UINT16_MAX) sum = (sum & UINT16_MAX) + (sum >> 16);
    return static_cast<std::uint16_t>(~sum);
}

// A socket does not show the real ones.
void write_mac(FieldWriter& fields, const ibv_gid& address) noexcept {
    const auto low = static_cast<std::uint32_t>(be64toh(address.global.interface_id));
    if (!is_multicast(address)) {
        fields.number(0x0200'0000'0000 | low, 6);
    } else {
        fields.number(is_ipv4(address) ? 0x0100'5e00'0000 | (low & 0x7f'ffff) : 0x3333'0000'0000 | low, 6);
    }
}

// IPv4 needs none. `payload` is the end of a frame, in which the two addresses come just before the UDP header.
void write_udp_checksum(const Heading& heading, std::span<std::byte> payload) noexcept {
    if (is_ipv4(heading.from)) return;
    const std::span covered(payload.data() - udp_header - 2 * sizeof(ibv_gid), payload.data() + payload.size());
    const std::uint16_t sum = internet_checksum(covered, IPPROTO_UDP + udp_header + payload.size());
    FieldWriter(payload.data() - 2).number(sum != 0 ? sum : UINT16_MAX, 2);
}

}  // namespace

ibv_gid made_up_address(std::uint32_t node) noexcept { return mapped_gid(htonl(made_up_ipv4 | node)); }

Heading between_nodes(std::uint32_t from, std::uint32_t to) noexcept {
    return {made_up_address(from), made_up_address(to), static_cast<std::uint16_t>(first_dynamic_port | from)};
}

Heading to_group(std::uint32_t node, const ibv_gid& group) noexcept {
    Heading heading = between_nodes(node, node);
    heading.to = group;
    if (!is_ipv4(group)) heading.from = make_gid(made_up_ipv6, node);
    return heading;
}

void Frames::add(const Heading& heading, std::span<const std::byte> bytes) noexcept {
    const std::span payload = begin(heading, bytes.size());
    std::ranges::copy(bytes, payload.begin());
    write_udp_checksum(heading, payload);
}

void Frames::add(const Heading& heading, const roce::Packet& packet) noexcept {
    std::array<std::byte, roce::longest_headers> headers;
    std::byte* const headers_end = roce::write_headers(packet, headers.data());
    const std::span payload =
        begin(heading, headers_end - headers.data() + round_up(packet.length, 4U) + roce::icrc_size);
    const auto padding =
        std::copy_n(packet.payload, packet.length, std::copy(headers.data(), headers_end, payload.begin()));
    std::fill(padding, payload.end(), std::byte{0});
    roce::write_icrc({heading.from, heading.to, heading.source_port, heading.ipv4_id}, payload);
    write_udp_checksum(heading, payload);
}

// Returns the place for the UDP payload.
std::span<std::byte> Frames::begin(const Heading& heading, std::size_t length) noexcept {
    const bool ipv4 = is_ipv4(heading.from);
    const std::size_t udp_length = udp_header + length;
    const std::uint8_t hop_limit = heading.hop_limit != 0 ? heading.hop_limit : usual_hop_limit;
    const std::span frame = file_.add(turn_, ethernet_header + (ipv4 ? ipv4_header : ipv6_header) + udp_length);
    FieldWriter fields(frame.data());
    write_mac(fields, heading.to);
    write_mac(fields, heading.from);
    fields.number(ipv4 ? 0x0800 : 0x86dd, 2);
    if (ipv4) {
        fields.number(0x4500 | heading.traffic_class, 2);
        fields.number(ipv4_header + udp_length, 2);
        fields.number(heading.ipv4_id);
        fields.number(0x4000, 2);  // "Don't fragment".
        fields.number(hop_limit << 8 | IPPROTO_UDP, 2);
        FieldWriter checksum(fields.place());
        fields.skip(2);
        fields.raw(&heading.from.raw[12], 4);
        fields.raw(&heading.to.raw[12], 4);
        checksum.number(internet_checksum(frame.subspan(ethernet_header, ipv4_header)));
    } else {
        fields.number(0x6000'0000 | heading.traffic_class << 20, 4);
        fields.number(udp_length, 2);
        fields.number(IPPROTO_UDP << 8 | hop_limit, 2);
        fields.raw(&heading.from, sizeof heading.from);
        fields.raw(&heading.to, sizeof heading.to);
    }
    fields.number(heading.source_port);
    fields.number(roce::udp_port);
    fields.number(udp_length, 2);
    fields.skip(2);
    return frame.last(length);
}

}  // namespace anyverbs::nic::capture
