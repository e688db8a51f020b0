// Between host names and socket addresses.
#include <netdb.h>

#include <algorithm>
#include <cstring>

#include "api/cm/nodes.hpp"
#include "api/route.hpp"

namespace anyverbs {
namespace detail {
namespace {

constexpr const char* loopback = "127.0.0.1";

bool is_loopback(const sockaddr_storage& address) {
    if (address.ss_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
    return ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

// On hardware no device has the loopback address, so this machine is reached by an address that one has.
std::string this_machine() {
    if (verbs().is_software()) return loopback;
    for (const Device& device : cm::devices()) {
        for (int port = 1; port <= device.attributes().orig_attr.phys_port_cnt; ++port) {
            if (device.port(port).state != IBV_PORT_ACTIVE) continue;
            for (const auto& [gid, index, type] : device.gids(port)) {
                if (is_ipv4(gid)) return fmt::format("{}.{}.{}.{}", gid[12], gid[13], gid[14], gid[15]);
            }
        }
    }
    return loopback;  // InfiniBand takes it for its first active port.
}

}  // namespace

sockaddr_storage look_up(const char* call, std::string_view host, std::uint16_t port, bool passive) {
    if (host.find('\0') != std::string_view::npos) fail(call, EINVAL, "the host holds a zero byte");
    if (host.size() > 2 && host.front() == '[' && host.back() == ']') host = host.substr(1, host.size() - 2);
    if (std::ranges::count(host, ':') == 1) fail(call, EINVAL, "'{}' is not a host. Give the port separately", host);
    std::string name(host);
    if (name.empty()) name = passive ? "0.0.0.0" : this_machine();

    const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (const int error = getaddrinfo(name.c_str(), std::to_string(port).c_str(), &hints, &found)) {
        fail(call, error == EAI_SYSTEM ? errno : EHOSTUNREACH, "'{}' has no address: {}", name, gai_strerror(error));
    }
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> list(found, freeaddrinfo);
    // IPv4 comes first, since that is where a listener with no host is.
    const addrinfo* chosen = found;
    while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
    if (chosen == nullptr) chosen = found;
    sockaddr_storage address{};
    std::memcpy(&address, chosen->ai_addr, chosen->ai_addrlen);
    if (!passive && !host.empty() && is_loopback(address) && this_machine() != loopback)
        return look_up(call, "", port, false);
    return address;
}

SocketAddress describe(const sockaddr_storage& address) {
    std::array<char, NI_MAXHOST> host{};
    if (getnameinfo(reinterpret_cast<const sockaddr*>(&address), sizeof address, host.data(), host.size(), nullptr, 0,
                    NI_NUMERICHOST) != 0) {
        return {};
    }
    static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
    sockaddr_in start{};
    std::memcpy(&start, &address, sizeof start);
    return {host.data(), be16toh(start.sin_port)};
}

}  // namespace detail

std::string to_string(const SocketAddress& address) {
    const bool is_ipv6 = address.host.find(':') != std::string::npos;
    return fmt::format("{}:{}", is_ipv6 ? "[" + address.host + "]" : address.host, address.port);
}

}  // namespace anyverbs
