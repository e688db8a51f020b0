// Ports, the paths to them, and the routing header that a datagram brings.
#pragma once

#include <infiniband/verbs.h>
#include <netinet/ip.h>

#include <cstdint>

namespace anyverbs::nic {

// Names a port in every process of the fabric: the device's position, and its link layer.
using PortId = std::uint8_t;
inline constexpr PortId ethernet_port = 8;
inline constexpr PortId vendor_port = 16;  // Of a device with a fabric of its own.
inline constexpr PortId wire_port = 0xfe;  // Of any other host.
inline constexpr PortId no_port = 0xff;

constexpr std::uint8_t position_of(PortId port) noexcept { return port % ethernet_port; }
constexpr bool is_vendor_port(PortId port) noexcept { return port - position_of(port) == vendor_port; }
constexpr std::uint16_t lid_of(PortId port) noexcept {
    return port >= ethernet_port ? 0 : static_cast<std::uint16_t>(port + 1);
}
inline constexpr std::uint64_t first_guid = 0x02616e79'00000001;
inline constexpr std::uint64_t link_local_prefix = 0xfe80'0000'0000'0000;

// Of a port that is not on the wire.
ibv_gid default_gid(PortId port, std::uint32_t index) noexcept;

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
