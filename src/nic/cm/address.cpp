#include "nic/cm/address.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <memory>

#include "nic/base/refusal.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic::cm {

Address Address::from(const sockaddr* address, const char* name) {
    if (address == nullptr) refuse(EINVAL, "{} is null", name);
    const sa_family_t family = address->sa_family;
    if (family == AF_IB) refuse(EOPNOTSUPP, "{} is an AF_IB address, which is not supported: use IPv4 or IPv6", name);
    if (family != AF_INET && family != AF_INET6) {
        refuse(EINVAL, "{} has address family {}: use AF_INET or AF_INET6", name, family);
    }
    const Address result = decode(*address);
    if (family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&result.host_) && result.scope_ == 0) {
        refuse(EINVAL, "{} is the link-local address {}: name its interface in sin6_scope_id", name, result.text());
    }
    return result;
}

Address Address::decode(const sockaddr& address) noexcept {
    Address result;
    result.family_ = address.sa_family;
    if (result.family_ == AF_INET) {
        sockaddr_in ipv4{};
        std::memcpy(&ipv4, &address, sizeof ipv4);
        result.host_.s6_addr32[0] = ipv4.sin_addr.s_addr;
        result.port_ = ntohs(ipv4.sin_port);
    } else if (result.family_ == AF_INET6) {
        const auto& ipv6 = reinterpret_cast<const sockaddr_in6&>(address);
        result.host_ = ipv6.sin6_addr;
        result.scope_ = ipv6.sin6_scope_id;
        result.port_ = ntohs(ipv6.sin6_port);
    }
    return result;
}

Address Address::from_gid(const ibv_gid& gid, std::uint16_t port, std::uint32_t interface) noexcept {
    const bool ipv4 = nic::is_ipv4(gid);
    Address result = wildcard(ipv4 ? AF_INET : AF_INET6).with_port(port);
    std::memcpy(&result.host_, &gid.raw[ipv4 ? 12 : 0], result.host().size());
    if (!ipv4 && IN6_IS_ADDR_LINKLOCAL(&result.host_)) result.scope_ = interface;
    return result;
}

ibv_gid Address::as_gid() const noexcept {
    return is_ipv4() ? mapped_gid(host_.s6_addr32[0]) : std::bit_cast<ibv_gid>(host_);
}

std::optional<Address> Address::source_on(const std::string& interface) const {
    const auto socket = Descriptor::checked(::socket(family_, SOCK_DGRAM | SOCK_CLOEXEC, 0), "look up a route");
    sockaddr_storage storage{};
    store(storage);
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof storage;
    if (setsockopt(socket.get(), SOL_SOCKET, SO_BINDTODEVICE, interface.data(), interface.size()) != 0 ||
        connect(socket.get(), address, length) != 0 || getsockname(socket.get(), address, &length) != 0)
        return std::nullopt;
    return decode(*address);
}

Address Address::wildcard(sa_family_t family) noexcept {
    Address result;
    result.family_ = family;
    return result;
}

Address Address::loopback(sa_family_t family, std::uint16_t port) noexcept {
    Address result = wildcard(family).with_port(port);
    if (result.is_ipv4()) {
        result.host_.s6_addr32[0] = htonl(INADDR_LOOPBACK);
    } else {
        result.host_ = in6addr_loopback;
    }
    return result;
}

Address Address::with_port(std::uint16_t port) const noexcept {
    Address result = *this;
    result.port_ = port;
    return result;
}

std::span<const std::uint8_t> Address::host() const noexcept {
    return {&host_.s6_addr[0], is_ipv4() ? sizeof(in_addr) : sizeof(in6_addr)};
}

bool Address::is_wildcard() const noexcept { return IN6_IS_ADDR_UNSPECIFIED(&host_); }

bool Address::is_multicast() const noexcept {
    return is_ipv4() ? IN_MULTICAST(ntohl(host_.s6_addr32[0])) : IN6_IS_ADDR_MULTICAST(&host_);
}

bool Address::is_local() const {
    if (is_ipv4() ? host_.s6_addr[0] == IN_LOOPBACKNET : IN6_IS_ADDR_LOOPBACK(&host_)) return true;
    ifaddrs* first = nullptr;
    if (getifaddrs(&first) != 0) refuse_errno("list this host's addresses");
    const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
        if (entry->ifa_addr != nullptr && same_host(decode(*entry->ifa_addr))) return true;
    }
    return false;
}

bool Address::same_host(const Address& other) const noexcept {
    return family_ == other.family_ && IN6_ARE_ADDR_EQUAL(&host_, &other.host_);
}

std::optional<Place> Address::place_beyond(HostId own) const noexcept {
    const auto place = own && is_ipv4() ? place_of(as_gid()) : std::nullopt;
    return place && place->host != own ? place : std::nullopt;
}

std::size_t Address::device_position(HostId host, std::size_t device_count) const noexcept {
    const auto place = host ? place_of(as_gid()) : std::nullopt;
    const std::uint32_t offset = place ? place->rail : ntohl(host_.s6_addr32[0]) - INADDR_LOOPBACK;
    return is_ipv4() && offset < device_count ? offset : 0;
}

void Address::store(sockaddr_storage& out) const noexcept {
    out = {};
    if (family_ == AF_INET) {
        const sockaddr_in ipv4{.sin_family = AF_INET, .sin_port = htons(port_), .sin_addr = {host_.s6_addr32[0]}};
        std::memcpy(&out, &ipv4, sizeof ipv4);
    } else if (family_ == AF_INET6) {
        const sockaddr_in6 ipv6{
            .sin6_family = AF_INET6, .sin6_port = htons(port_), .sin6_addr = host_, .sin6_scope_id = scope_};
        std::memcpy(&out, &ipv6, sizeof ipv6);
    }
}

std::string Address::text() const {
    std::array<char, INET6_ADDRSTRLEN> name{};
    inet_ntop(family_, &host_, name.data(), name.size());
    return is_ipv4() ? fmt::format("{}:{}", name.data(), port_) : fmt::format("[{}]:{}", name.data(), port_);
}

std::uint64_t digest(std::span<const std::uint8_t> bytes) noexcept {
    std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a.
    for (const std::uint8_t byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
    return hash;
}

}  // namespace anyverbs::nic::cm
