// Simulated hosts: their names and addresses. It needs no C++ runtime, so that the preloaded view can use it too.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace anyverbs::settings {

inline constexpr unsigned max_hosts = 254;
inline constexpr unsigned max_nics = 8;
inline constexpr std::string_view host_prefix = "host";

// The port of one device of a simulated host.
struct Place {
    std::uint8_t host;
    std::uint8_t rail;  // The position of the device.

    bool operator==(const Place& other) const = default;
};

// IPv4 addresses, in host order. Linux sends all of 127/8 to loopback, so ordinary sockets can use them too.
inline constexpr std::uint32_t first_rail_network = 127U << 24 | 100U << 16;
inline constexpr std::uint32_t rail_netmask = 0xffffff00;

constexpr std::uint32_t address_of(Place place) noexcept {
    return first_rail_network | std::uint32_t{place.rail} << 8 | (place.host + 1U);
}

// Of an Ethernet port of a simulated host, or of the machine itself.
constexpr std::array<std::uint8_t, 6> mac_of(std::optional<std::uint8_t> host, std::uint8_t rail) noexcept {
    return {2, 'a', 'n', 'y', static_cast<std::uint8_t>(host ? *host + 1 : 0), static_cast<std::uint8_t>(rail + 1)};
}

constexpr std::optional<Place> place_at(std::uint32_t address) noexcept {
    const std::uint32_t rail = (address - first_rail_network) >> 8;
    const std::uint32_t host = (address & ~rail_netmask) - 1;
    if (rail >= max_nics || host >= max_hosts) return std::nullopt;
    return Place{static_cast<std::uint8_t>(host), static_cast<std::uint8_t>(rail)};
}

// From "host3" in any letter case, or from "3".
constexpr std::optional<std::uint8_t> host_named(std::string_view text) noexcept {
    bool has_prefix = text.size() > host_prefix.size();
    for (std::size_t i = 0; has_prefix && i < host_prefix.size(); ++i) has_prefix = (text[i] | 0x20) == host_prefix[i];
    if (has_prefix) text.remove_prefix(host_prefix.size());
    unsigned number = text.empty() ? max_hosts : 0;
    for (const char digit : text) {
        if (digit < '0' || digit > '9' || number >= max_hosts) return std::nullopt;
        number = 10 * number + static_cast<unsigned>(digit - '0');
    }
    if (number >= max_hosts) return std::nullopt;
    return static_cast<std::uint8_t>(number);
}

// Launchers such as mpiexec copy their own environment over that of the remote shell, and ANYVERBS_HOST with it. So
// `anyverbs ssh` also sets a variable whose name they lack: ANYVERBS_FROM_0=3 says that "host 0" is now a stale copy,
// and means host 3.
inline constexpr std::string_view came_from_prefix = "ANYVERBS_FROM_";

// `entries` are the NAME=VALUE strings of an environment.
template <class Entries>
constexpr std::optional<std::uint8_t> host_in(const Entries& entries) noexcept {
    constexpr std::string_view own_prefix = "ANYVERBS_HOST=";
    std::optional<std::uint8_t> host;
    for (std::string_view entry : entries) {
        if (!entry.starts_with(own_prefix)) continue;
        entry.remove_prefix(own_prefix.size());
        while (entry.starts_with(' ')) entry.remove_prefix(1);
        while (entry.ends_with(' ')) entry.remove_suffix(1);
        host = host_named(entry);
    }
    for (std::string_view entry : entries) {
        if (!host || !entry.starts_with(came_from_prefix)) continue;
        entry.remove_prefix(came_from_prefix.size());
        const std::size_t equals = entry.find('=');
        if (equals == std::string_view::npos || host_named({entry.data(), equals}) != host) continue;
        entry.remove_prefix(equals + 1);
        return host_named(entry);
    }
    return host;
}

}  // namespace anyverbs::settings
