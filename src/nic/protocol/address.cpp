#include "nic/protocol/address.hpp"

#include <netinet/in.h>

#include <array>
#include <cstddef>
#include <cstring>

#include "nic/base/system.hpp"
#include "nic/protocol/checksum.hpp"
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

Mac mac_of(const ibv_gid& gid) noexcept {
    const auto& bytes = gid.raw;
    if (is_multicast(gid)) {
        return is_ipv4(gid) ? Mac{1, 0, 0x5e, static_cast<std::uint8_t>(bytes[13] & 0x7f), bytes[14], bytes[15]}
                            : Mac{0x33, 0x33, bytes[12], bytes[13], bytes[14], bytes[15]};
    }
    if (const std::optional<Place> place = place_of(gid)) return settings::mac_of(place->host, place->rail);
    for (std::uint8_t position = 0; position != settings::max_nics; ++position) {
        if (same_gid(gid, default_gid({}, position, is_ipv4(gid) ? 2 : 0))) return settings::mac_of({}, position);
    }
    return {2, 0, bytes[12], bytes[13], bytes[14], bytes[15]};
}

std::uint16_t ipv4_checksum(const iphdr& header) noexcept {
    return Checksum().add(std::as_bytes(std::span(&header, 1))).result();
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
