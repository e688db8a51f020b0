// Ports, the paths to them, and the routing header that a datagram brings.
#pragma once

#include <infiniband/verbs.h>
#include <netinet/ip.h>

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "settings/hosts.hpp"

namespace anyverbs::nic {

using settings::Place;
// A simulated host, or nothing for the machine itself.
using HostId = std::optional<std::uint8_t>;

// Names a port in every process of the host: the device's position, and its link layer.
using PortId = std::uint8_t;
inline constexpr PortId ethernet_port = 8;
inline constexpr PortId vendor_port = 16;  // Of a device with a fabric of its own.
inline constexpr PortId wire_port = 0xfe;  // Of any other host.
inline constexpr PortId no_port = 0xff;

constexpr std::uint8_t position_of(PortId port) noexcept { return port % ethernet_port; }
constexpr bool is_vendor_port(PortId port) noexcept { return port - position_of(port) == vendor_port; }
constexpr PortId layer_of(PortId port) noexcept { return port - position_of(port); }
// The LID of a host's first port. In hexadecimal, that of a simulated host begins with one more than its number.
constexpr std::uint16_t first_lid_of(HostId host) noexcept { return host ? (*host + 1) << 4 | 1 : 1; }
constexpr std::uint16_t lid_of(PortId port, std::uint16_t first_lid) noexcept {
    return port >= ethernet_port ? 0 : static_cast<std::uint16_t>(first_lid + port);
}
inline constexpr std::uint64_t first_guid = 0x02616e79'00000001;
inline constexpr std::uint64_t link_local_prefix = 0xfe80'0000'0000'0000;

// Of a port that is on no real network.
constexpr std::uint64_t default_guid(HostId host, std::uint8_t position) noexcept {
    return first_guid + position + (host ? (*host + 1U) << 8 : 0);
}
ibv_gid default_gid(HostId host, std::uint8_t position, std::uint32_t index) noexcept;

using Mac = std::array<std::uint8_t, 6>;
inline constexpr std::uint32_t largest_ethernet_mtu = 9000;

// The host and the position of the port that would have that MAC.
constexpr std::optional<std::pair<HostId, std::uint8_t>> port_with(const Mac& mac) noexcept {
    const HostId host = mac[4] != 0 ? HostId(mac[4] - 1) : std::nullopt;
    const auto position = static_cast<std::uint8_t>(mac[5] - 1);
    const bool is_ours =
        mac[4] <= settings::max_hosts && position < settings::max_nics && mac == settings::mac_of(host, position);
    return is_ours ? std::optional(std::pair(host, position)) : std::nullopt;
}
// Where frames to that address go. For a host on a real network it is made up, since the kernel sends those.
Mac mac_of(const ibv_gid& gid) noexcept;

// The port of a simulated host that has that address.
std::optional<Place> place_of(const ibv_gid& gid) noexcept;
std::optional<Place> place_of_lid(std::uint16_t lid) noexcept;

// Of an ibv_mtu.
constexpr std::uint32_t bytes_of(std::uint8_t mtu) noexcept { return 128U << mtu; }

// A checked address vector.
struct Path {
    ibv_gid destination_gid;
    std::uint32_t flow_label;
    std::uint16_t destination_lid;
    PortId destination;  // no_port if nothing on the fabric answers to the address.
    bool multicast;
    bool global;
    std::uint8_t source_gid_index;
    std::uint8_t hop_limit;
    std::uint8_t traffic_class;
    std::uint8_t service_level;
};

// RoCE has no service level. ConnectX reports the kind of packet in its place, and programs find the GRH by that.
std::uint8_t packet_type(ibv_gid_type type, const ibv_gid& address) noexcept;

// The 40 bytes that come before a datagram with a global route. For RoCE v2 over IPv4 the last 20 are an IPv4 header.
ibv_grh make_grh(const ibv_gid& source, bool over_udp, const Path& path, std::uint32_t payload_length,
                 bool with_immediate) noexcept;

inline constexpr std::uint8_t next_header_bth = 0x1b;
inline constexpr std::size_t grh_ipv4_offset = sizeof(ibv_grh) - sizeof(iphdr);

// Zero for a header whose checksum field is right.
std::uint16_t ipv4_checksum(const iphdr& header) noexcept;

}  // namespace anyverbs::nic
