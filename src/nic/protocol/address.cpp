#include "nic/protocol/address.hpp"

#include <netinet/in.h>

#include <array>
#include <cstddef>
#include <cstring>

#include "nic/base/system.hpp"
#include "nic/protocol/gid.hpp"

namespace anyverbs::nic {

// On Ethernet each address comes twice, as on ConnectX: RoCE v1, then v2.
ibv_gid default_gid(HostId host, std::uint8_t position, std::uint32_t index) noexcept {
    if (index < 2) return make_gid(link_local_prefix, default_guid(host, position));
    return mapped_gid(htonl(host ? settings::address_of({*host, position}) : INADDR_LOOPBACK + position));
}

namespace {

std::optional<Place> checked_place(std::uint64_t host_and_one, std::uint64_t rail) noexcept {
    if (host_and_one - 1 >= settings::max_hosts || rail >= settings::max_nics) return std::nullopt;
    return Place{static_cast<std::uint8_t>(host_and_one - 1), static_cast<std::uint8_t>(rail)};
}

}  // namespace

std::optional<Place> place_of(const ibv_gid& gid) noexcept {
    const std::uint64_t low = be64toh(gid.global.interface_id);
    if (is_ipv4(gid)) return settings::place_at(static_cast<std::uint32_t>(low));
    if (be64toh(gid.global.subnet_prefix) != link_local_prefix) return std::nullopt;
    return checked_place((low - first_guid) >> 8, (low - first_guid) & 0xff);
}

std::optional<Place> place_of_lid(std::uint16_t lid) noexcept { return checked_place(lid >> 4, (lid & 0xf) - 1); }

std::uint8_t packet_type(ibv_gid_type type, const ibv_gid& address) noexcept {
    if (type != IBV_GID_TYPE_ROCE_V2) return 0;
    return is_ipv4(address) ? 0xa : 0x9;
}

std::uint16_t ipv4_checksum(const iphdr& header) noexcept {
    std::array<std::uint16_t, sizeof header / 2> words{};
    std::memcpy(words.data(), &header, sizeof header);
    std::uint32_t sum = 0;
    for (const std::uint16_t word : words) sum += word;
    while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
    return static_cast<std::uint16_t>(~sum);
}

ibv_grh make_grh(const ibv_gid& source, bool over_udp, const Path& path, std::uint32_t payload_length,
                 bool with_immediate) noexcept {
    // UDP, the base and datagram transport headers, the immediate, the padded payload and the CRC.
    const auto length = static_cast<std::uint16_t>((over_udp ? 8 : 0) + 12 + 8 + (with_immediate ? 4 : 0) +
                                                   round_up(payload_length, 4U) + 4);
    ibv_grh grh{};
    if (over_udp && is_ipv4(source) && is_ipv4(path.destination_gid)) {
        iphdr ip{};
        ip.version = 4;
        ip.ihl = sizeof ip / 4;
        ip.tos = path.traffic_class;
        ip.tot_len = htons(length + sizeof ip);
        ip.frag_off = htons(IP_DF);
        ip.ttl = path.hop_limit;
        ip.protocol = IPPROTO_UDP;
        std::memcpy(&ip.saddr, &source.raw[12], sizeof ip.saddr);
        std::memcpy(&ip.daddr, &path.destination_gid.raw[12], sizeof ip.daddr);
        ip.check = ipv4_checksum(ip);
        std::memcpy(reinterpret_cast<std::byte*>(&grh) + grh_ipv4_offset, &ip, sizeof ip);
        return grh;
    }
    grh.version_tclass_flow = htonl(6U << 28 | std::uint32_t{path.traffic_class} << 20 | path.flow_label);
    grh.paylen = htons(length);
    grh.next_hdr = over_udp ? std::uint8_t{IPPROTO_UDP} : next_header_bth;
    grh.hop_limit = path.hop_limit;
    grh.sgid = source;
    grh.dgid = path.destination_gid;
    return grh;
}

}  // namespace anyverbs::nic
