// A network interface, and ranges of addresses.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace anyverbs::settings {

// An IPv4 address is mapped into IPv6, as it is in a GID.
using IpAddress = std::array<std::uint8_t, 16>;

bool is_ipv4(const IpAddress& address) noexcept;

struct Interface {
    static constexpr std::size_t max_addresses = 8;

    std::string name;
    std::uint32_t index;
    std::uint32_t mtu;
    std::array<std::uint8_t, 6> mac;  // Zeros unless it is Ethernet.
    bool is_up;
    bool has_carrier;
    // As Soft-RoCE numbers them: the link-local address, then IPv4, then the rest of IPv6. Where there is no
    // link-local address the next one comes twice, so that it keeps its place. One that has gone leaves zeros.
    std::vector<IpAddress> addresses;

    bool operator==(const Interface& other) const = default;
};

struct Subnet {
    IpAddress address;
    unsigned prefix;  // Out of 128 bits.

    [[nodiscard]] bool contains(const IpAddress& candidate) const noexcept;
};

// An empty list admits all.
bool admits(const std::vector<Subnet>& allowed, const IpAddress& address) noexcept;

// These throw std::invalid_argument, with the remedy.
Interface find_interface(std::string_view name);
// What has become of it. Its addresses keep their places, and a new one takes the first that is free.
Interface look_again(const Interface& before);
Subnet parse_subnet(std::string_view text);

}  // namespace anyverbs::settings
