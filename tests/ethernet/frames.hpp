// Ethernet frames, built from the RFCs and with none of the NIC's code.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace anyverbs::test {

using Frame = std::vector<std::uint8_t>;
using Mac = std::array<std::uint8_t, 6>;

inline constexpr Mac group_mac{1, 0, 0x5e, 1, 2, 3};
inline constexpr std::uint8_t tcp = 6;
inline constexpr std::uint8_t udp = 17;
inline constexpr std::uint8_t gre = 47;

Frame filler(std::size_t length, std::uint8_t first = 1);
Frame operator+(Frame first, const Frame& second);

struct Packet {
    Mac to{};
    Mac from{2, 0, 0, 0, 0, 9};
    std::optional<std::uint16_t> vlan{};
    std::string source = "10.0.0.1";  // Or of IPv6.
    std::string destination = "10.0.0.2";
    std::uint8_t traffic_class = 0;
    std::uint32_t flow_label = 0;
    std::uint16_t identification = 7;
    std::uint8_t protocol = udp;
    std::uint16_t source_port = 1000;
    std::uint16_t port = 2000;
    std::uint32_t sequence = 0;
    std::uint8_t tcp_flags = 0x10;
    bool has_checksums = true;
    Frame payload = filler(32);

    [[nodiscard]] Frame frame() const;
};

// Each gives `outer` the payload of a tunnel.
Packet in_vxlan(Packet outer, std::uint32_t id, const Packet& inner);
Packet in_gre(Packet outer, std::uint32_t key, const Packet& inner);

}  // namespace anyverbs::test
