#include "nic/ethernet/offloads.hpp"

#include <endian.h>
#include <libdeflate.h>
#include <netinet/in.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>

#include <algorithm>
#include <cstring>

#include "nic/protocol/checksum.hpp"

namespace anyverbs::nic::ethernet {
namespace {

constexpr std::uint32_t both_macs = 12;
constexpr std::uint8_t window_reduced = 0x80;  // TCP's CWR.

template <class T>
T load(std::span<const std::byte> frame, std::size_t offset) noexcept {
    T value{};
    std::memcpy(&value, &frame[offset], sizeof value);
    return value;
}

template <class T>
void store(std::span<std::byte> frame, std::size_t offset, const T& value) noexcept {
    std::memcpy(&frame[offset], &value, sizeof value);
}

std::uint16_t sum_of_ipv4_header(std::span<const std::byte> frame, std::uint32_t start) noexcept {
    const std::size_t length = 4 * (std::to_integer<std::size_t>(frame[start]) & 15);
    return Checksum().add(frame.subspan(start, std::min(length, frame.size() - start))).result();
}

bool has_whole_transport(const Offsets& offsets) noexcept { return offsets.transport != 0 && offsets.end != 0; }

std::size_t place_of_checksum(const Fields& fields, const Offsets& offsets) noexcept {
    return offsets.transport + (fields.protocol == IPPROTO_TCP ? offsetof(tcphdr, check) : offsetof(udphdr, check));
}

// The zeros behind an IPv4 address add nothing, so one pseudo-header serves both versions.
std::uint16_t sum_of_transport(std::span<const std::byte> frame, const Fields& fields,
                               const Offsets& offsets) noexcept {
    const auto segment = frame.subspan(offsets.transport, offsets.end - offsets.transport);
    return Checksum()
        .add(std::as_bytes(std::span(fields.source_ip)))
        .add(std::as_bytes(std::span(fields.destination_ip)))
        .add(htons(fields.protocol))
        .add(htons(static_cast<std::uint16_t>(segment.size())))
        .add(segment)
        .result();
}

}  // namespace

void fill_checksums(std::span<std::byte> frame, const Headers& headers, Offloads wanted) noexcept {
    const Fields& fields = headers.key.outer;
    const Offsets& offsets = headers.outer;
    if (wanted.network_checksum && fields.ip_version == 4) {
        const std::size_t place = offsets.network + offsetof(iphdr, check);
        store<std::uint16_t>(frame, place, 0);
        store(frame, place, sum_of_ipv4_header(frame, offsets.network));
    }
    if (!wanted.transport_checksum || !has_whole_transport(offsets)) return;
    const std::size_t place = place_of_checksum(fields, offsets);
    store<std::uint16_t>(frame, place, 0);
    const std::uint16_t sum = sum_of_transport(frame, fields, offsets);
    store<std::uint16_t>(frame, place, sum == 0 && fields.protocol == IPPROTO_UDP ? 0xffff : sum);
}

ChecksumsFound check_checksums(std::span<const std::byte> frame, const Fields& fields,
                               const Offsets& offsets) noexcept {
    const bool network =
        offsets.end != 0 && (fields.ip_version == 6 || sum_of_ipv4_header(frame, offsets.network) == 0);
    if (!has_whole_transport(offsets)) return {network, false};
    const bool has_none = fields.protocol == IPPROTO_UDP && fields.ip_version == 4 &&
                          load<std::uint16_t>(frame, place_of_checksum(fields, offsets)) == 0;
    return {network, has_none || sum_of_transport(frame, fields, offsets) == 0};
}

bool can_head_segments(std::span<const std::byte> header) noexcept {
    const Headers headers(header);
    return headers.key.outer.protocol == IPPROTO_TCP && headers.outer.transport != 0 &&
           headers.outer.payload == header.size();
}

void make_segment(std::span<std::byte> frame, std::uint32_t offset, std::uint32_t mss, bool is_last) noexcept {
    const Headers headers(frame);
    const Offsets& offsets = headers.outer;
    const auto length = static_cast<std::uint16_t>(frame.size() - offsets.network);
    if (headers.key.outer.ip_version == 4) {
        auto ip = load<iphdr>(frame, offsets.network);
        ip.tot_len = htons(length);
        ip.id = htons(static_cast<std::uint16_t>(ntohs(ip.id) + offset / mss));
        store(frame, offsets.network, ip);
    } else {
        auto ip = load<ip6_hdr>(frame, offsets.network);
        ip.ip6_plen = htons(length - sizeof ip);
        store(frame, offsets.network, ip);
    }
    auto tcp = load<tcphdr>(frame, offsets.transport);
    tcp.th_seq = htonl(ntohl(tcp.th_seq) + offset);
    if (offset != 0) tcp.th_flags &= ~window_reduced;
    if (!is_last) tcp.th_flags &= ~(TH_FIN | TH_PUSH);
    store(frame, offsets.transport, tcp);
}

std::uint32_t reshape(std::span<const std::byte> frame, bool strips_vlan, bool appends_fcs, std::byte* to) noexcept {
    std::byte* end = std::ranges::copy(frame.first(both_macs), to).out;
    end = std::ranges::copy(frame.subspan(both_macs + (strips_vlan ? vlan_length : 0)), end).out;
    if (appends_fcs) {
        const std::uint32_t fcs = htole32(libdeflate_crc32(0, frame.data(), frame.size()));
        end = std::ranges::copy(std::as_bytes(std::span(&fcs, 1)), end).out;
    }
    return static_cast<std::uint32_t>(end - to);
}

}  // namespace anyverbs::nic::ethernet
