// The network interfaces of a simulated host: loopback, and one for each device. Their packets really go by loopback.
#pragma once

#include <net/if.h>
#include <net/if_arp.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "settings/hosts.hpp"

namespace anyverbs::abi::paths {

inline constexpr int queue_length = 1000;  // In packets.
inline constexpr std::uint32_t megabits_per_second = 100'000;

struct Interface {
    std::array<char, IF_NAMESIZE> name;
    std::uint32_t index;
    std::uint32_t flags;
    std::uint32_t mtu;
    std::uint32_t address;  // In host order, as is the mask.
    std::uint32_t netmask;
    std::uint16_t hardware_type;
    std::uint8_t hardware_bytes;
    std::array<std::uint8_t, 20> hardware_address;

    [[nodiscard]] constexpr bool is_loopback() const { return (flags & IFF_LOOPBACK) != 0; }
    [[nodiscard]] constexpr std::uint32_t broadcast() const { return is_loopback() ? 0 : address | ~netmask; }
};

inline constexpr Interface loopback{.name = {'l', 'o'},
                                    .index = 1,
                                    .flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING,
                                    .mtu = 65536,
                                    .address = INADDR_LOOPBACK,
                                    .netmask = IN_CLASSA_NET,
                                    .hardware_type = ARPHRD_LOOPBACK,
                                    .hardware_bytes = 6,
                                    .hardware_address = {}};

// Far above the machine's own, so that a call which we do not see fails, and does not reach a real interface.
constexpr std::uint32_t interface_index(unsigned rail) { return 1000 + rail; }

constexpr Interface interface_at(settings::Place place, bool is_infiniband) {
    const char digit = static_cast<char>('0' + place.rail);
    const auto host = static_cast<std::uint8_t>(place.host + 1);
    const auto port = static_cast<std::uint8_t>(place.rail + 1);
    Interface made{.name = {'e', 't', 'h', digit},
                   .index = interface_index(place.rail),
                   .flags = IFF_UP | IFF_BROADCAST | IFF_RUNNING | IFF_MULTICAST,
                   .mtu = 9000,
                   .address = settings::address_of(place),
                   .netmask = settings::rail_netmask,
                   .hardware_type = ARPHRD_ETHER,
                   .hardware_bytes = 6};
    std::ranges::copy(settings::mac_of(place.host, place.rail), made.hardware_address.begin());
    if (is_infiniband) {
        made.name = {'i', 'b', digit};
        made.mtu = 4092;
        made.hardware_type = ARPHRD_INFINIBAND;
        made.hardware_bytes = 20;
        // A queue pair number, and then the port's GID.
        made.hardware_address = {0, 0, 0, 2, 0xfe, 0x80, 0, 0, 0, 0, 0, 0, 2, 'a', 'n', 'y', 0, 0, host, port};
    }
    return made;
}

// Those of this process's host, loopback first. There are none on the machine itself.
class Interfaces {
public:
    Interfaces();

    [[nodiscard]] const Interface* begin() const { return all_.data(); }
    [[nodiscard]] const Interface* end() const { return all_.data() + count_; }
    [[nodiscard]] std::size_t size() const { return count_; }
    // Both give null if there is none.
    [[nodiscard]] const Interface* named(const char* name) const;
    [[nodiscard]] const Interface* numbered(std::uint32_t index) const;

private:
    std::array<Interface, settings::max_nics + 1> all_{};
    std::size_t count_ = 0;
};

// The port that has an IPv4 address, which may be mapped into IPv6.
std::optional<settings::Place> place_of(const sockaddr* address, socklen_t length);

}  // namespace anyverbs::abi::paths
