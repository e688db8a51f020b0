// An IP address with a port, and which device it belongs to.
#pragma once

#include <netinet/in.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "nic/protocol/gid.hpp"
#include "nic/protocol/request.hpp"

namespace anyverbs::nic::cm {

class Address {
public:
    Address() = default;
    // Refuses a null pointer and any family but IPv4 and IPv6. `name` is the argument's, for the refusal.
    static Address from(const sockaddr* address, const char* name);
    static Address from_gid(const ibv_gid& gid, std::uint16_t port, std::uint32_t interface) noexcept;
    static Address wildcard(sa_family_t family) noexcept;
    static Address loopback(sa_family_t family, std::uint16_t port) noexcept;

    [[nodiscard]] sa_family_t family() const noexcept { return family_; }
    [[nodiscard]] bool is_ipv4() const noexcept { return family_ == AF_INET; }
    [[nodiscard]] std::uint16_t port() const noexcept { return port_; }
    [[nodiscard]] Address with_port(std::uint16_t port) const noexcept;
    // Four or sixteen bytes, in network order.
    [[nodiscard]] std::span<const std::uint8_t> host() const noexcept;

    [[nodiscard]] ibv_gid as_gid() const noexcept;

    [[nodiscard]] bool is_wildcard() const noexcept;
    [[nodiscard]] bool is_multicast() const noexcept;
    // True of every loopback address and of the addresses of this host's interfaces. Sends nothing.
    [[nodiscard]] bool is_local() const;
    [[nodiscard]] bool same_host(const Address& other) const noexcept;
    // The address from which the kernel would reach this one through that interface, if it would. Sends nothing.
    // An empty name stands for any.
    [[nodiscard]] std::optional<Address> source_on(const std::string& interface) const;
    // Nothing unless it is of another simulated host than `own`, and `own` is one.
    [[nodiscard]] std::optional<Place> place_beyond(HostId own) const noexcept;
    // The address of a rail, and 127.0.0.(i + 1), belong to device i where that exists, and every other to device 0.
    [[nodiscard]] std::size_t device_position(HostId host, std::size_t device_count) const noexcept;

    void store(sockaddr_storage& out) const noexcept;
    [[nodiscard]] std::string text() const;

private:
    static Address decode(const sockaddr& address) noexcept;

    in6_addr host_{};  // An IPv4 address takes the first four bytes.
    std::uint32_t scope_ = 0;
    std::uint16_t port_ = 0;
    sa_family_t family_ = AF_UNSPEC;
};

// The same in every process.
std::uint64_t digest(std::span<const std::uint8_t> bytes) noexcept;

}  // namespace anyverbs::nic::cm
