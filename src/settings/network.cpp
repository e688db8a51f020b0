#include "settings/network.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netpacket/packet.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>

#include "settings/spelling.hpp"

namespace anyverbs::settings {
namespace {

constexpr IpAddress ipv4_prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
constexpr std::uint32_t least_mtu = 384;  // The smallest RoCE payload, of 256 bytes, and the longest headers.

std::optional<IpAddress> address_in(const sockaddr* address) noexcept {
    IpAddress result = ipv4_prefix;
    if (address == nullptr) return std::nullopt;
    if (address->sa_family == AF_INET) {
        std::memcpy(&result[12], &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
    } else if (address->sa_family == AF_INET6) {
        std::memcpy(result.data(), &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, result.size());
    } else {
        return std::nullopt;
    }
    return result;
}

bool is_link_local(const IpAddress& address) noexcept { return address[0] == 0xfe && address[1] >> 6 == 2; }

void put_in_order(std::vector<IpAddress>& addresses) {
    const auto rank = [](const IpAddress& address) { return is_link_local(address) ? 2 : is_ipv4(address) ? 0 : 1; };
    std::stable_sort(addresses.begin(), addresses.end(),
                     [&](const auto& a, const auto& b) { return rank(a) < rank(b); });
    const auto link_local = std::find_if(addresses.begin(), addresses.end(), is_link_local);
    if (link_local != addresses.end()) {
        std::rotate(addresses.begin(), link_local, link_local + 1);
    } else {
        addresses.insert(addresses.begin(), IpAddress(addresses.front()));
    }
    addresses.resize(std::min(addresses.size(), Interface::max_addresses));
}

// Zero if it cannot be read.
std::uint32_t mtu_of(const std::string& name) noexcept {
    ifreq request{};
    name.copy(&request.ifr_name[0], sizeof request.ifr_name - 1);
    const int socket = ::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (socket < 0) return 0;
    ioctl(socket, SIOCGIFMTU, &request);
    close(socket);
    return static_cast<std::uint32_t>(request.ifr_mtu);
}

// With its addresses in the kernel's order. `names` gets those of all interfaces.
Interface read_interface(std::string_view name, std::vector<std::string>& names) {
    constexpr unsigned lower_up = 1U << 16;  // IFF_RUNNING follows the carrier up to a second late.
    ifaddrs* first = nullptr;
    if (getifaddrs(&first) != 0)
        throw std::invalid_argument(std::string("the interfaces cannot be listed: ") + std::strerror(errno) + ".");
    const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);

    Interface found{.name = std::string(name)};
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
        const std::string_view label = entry->ifa_name;
        const std::string own_name(label.substr(0, label.find(':')));  // An address may have a label such as eth0:1.
        if (std::find(names.begin(), names.end(), own_name) == names.end()) names.push_back(own_name);
        if (own_name != name) continue;
        found.is_up = (entry->ifa_flags & IFF_UP) != 0;
        found.has_carrier = (entry->ifa_flags & lower_up) != 0;
        if (const auto address = address_in(entry->ifa_addr)) found.addresses.push_back(*address);
        const auto* link = reinterpret_cast<const sockaddr_ll*>(entry->ifa_addr);
        if (link != nullptr && link->sll_family == AF_PACKET && link->sll_halen == found.mac.size())
            std::copy_n(&link->sll_addr[0], found.mac.size(), found.mac.begin());
    }
    found.index = if_nametoindex(found.name.c_str());
    found.mtu = mtu_of(found.name);
    return found;
}

}  // namespace

bool is_ipv4(const IpAddress& address) noexcept { return std::equal(&address[0], &address[12], ipv4_prefix.begin()); }

Interface find_interface(std::string_view name) {
    std::vector<std::string> names;
    Interface found = read_interface(name, names);
    if (found.index == 0) {
        std::string listed;
        for (const std::string& other : names) listed += (listed.empty() ? "" : ", ") + other;
        throw std::invalid_argument("use one of this host's interfaces: " + listed + "." +
                                    suggestion(folded(name), names));
    }
    if (!found.is_up) throw std::invalid_argument("it is down. Bring it up with `ip link set " + found.name + " up`.");
    if (found.addresses.empty())
        throw std::invalid_argument("it has no IP address. Give it one with `ip address add`.");
    put_in_order(found.addresses);
    if (found.mtu < least_mtu) {
        throw std::invalid_argument("its MTU is " + std::to_string(found.mtu) + ", and must be at least " +
                                    std::to_string(least_mtu) + ".");
    }
    return found;
}

Interface look_again(const Interface& before) {
    std::vector<std::string> names;
    Interface now = read_interface(before.name, names);
    if (now.index != before.index) now = {.name = before.name, .index = before.index};  // It has been deleted.
    if (now.mtu == 0) now.mtu = before.mtu;
    const std::vector<IpAddress> present = std::exchange(now.addresses, before.addresses);
    std::vector<IpAddress>& places = now.addresses;
    for (IpAddress& address : places) {
        if (std::find(present.begin(), present.end(), address) == present.end()) address = {};
    }
    for (const IpAddress& address : present) {
        if (std::find(places.begin(), places.end(), address) != places.end()) continue;
        if (const auto vacant = std::find(places.begin(), places.end(), IpAddress{}); vacant != places.end()) {
            *vacant = address;
        } else if (places.size() < Interface::max_addresses) {
            places.push_back(address);
        }
    }
    return now;
}

Subnet parse_subnet(std::string_view text) {
    const std::size_t slash = text.find('/');
    const std::string host(text.substr(0, slash));
    Subnet subnet{ipv4_prefix, 128};
    const bool ipv4 = inet_pton(AF_INET, host.c_str(), &subnet.address[12]) == 1;
    if (!ipv4 && inet_pton(AF_INET6, host.c_str(), subnet.address.data()) != 1)
        throw std::invalid_argument("use addresses or ranges, such as 192.0.2.7, 10.0.0.0/8 or fd00::/64.");
    if (slash == std::string_view::npos) return subnet;

    const unsigned longest = ipv4 ? 32 : 128;
    const auto [end, error] = std::from_chars(text.begin() + slash + 1, text.end(), subnet.prefix);
    if (error != std::errc() || end != text.end() || subnet.prefix > longest)
        throw std::invalid_argument("after the slash, give a prefix length from 0 to " + std::to_string(longest) + ".");
    subnet.prefix += 128 - longest;
    return subnet;
}

bool admits(const std::vector<Subnet>& allowed, const IpAddress& address) noexcept {
    return allowed.empty() ||
           std::any_of(allowed.begin(), allowed.end(), [&](const Subnet& range) { return range.contains(address); });
}

bool Subnet::contains(const IpAddress& candidate) const noexcept {
    const unsigned whole = prefix / 8;
    return is_ipv4(candidate) == is_ipv4(address) &&
           std::equal(address.begin(), address.begin() + whole, candidate.begin()) &&
           (prefix % 8 == 0 || (address[whole] ^ candidate[whole]) >> (8 - prefix % 8) == 0);
}

}  // namespace anyverbs::settings
