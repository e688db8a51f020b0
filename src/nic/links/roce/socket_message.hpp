// The forms in which the kernel takes and gives a datagram's addresses and options.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "nic/protocol/gid.hpp"

namespace anyverbs::nic::roce {

inline constexpr std::size_t bursts_in_call = 8;

union SocketAddress {
    sockaddr any;
    sockaddr_in ipv4;
    sockaddr_in6 ipv6;
};

inline SocketAddress socket_address(const ibv_gid& gid, std::uint16_t port, std::uint32_t scope) noexcept {
    SocketAddress address{.ipv6 = {.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_scope_id = scope}};
    if (is_ipv4(gid)) {
        address.ipv4.sin_family = AF_INET;
        std::memcpy(&address.ipv4.sin_addr, &gid.raw[12], sizeof(in_addr));
    } else {
        std::memcpy(&address.ipv6.sin6_addr, &gid, sizeof gid);
    }
    return address;
}

inline ibv_gid gid_in(const SocketAddress& address) noexcept {
    if (address.any.sa_family == AF_INET) return mapped_gid(address.ipv4.sin_addr.s_addr);
    ibv_gid gid{};
    std::memcpy(&gid, &address.ipv6.sin6_addr, sizeof gid);
    return gid;
}

// What one entry of sendmmsg or recvmmsg points to.
struct Letter {
    SocketAddress address;
    iovec bytes;
    alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(sockaddr_in6)) + 3 * CMSG_SPACE(sizeof(int))> control;

    [[nodiscard]] msghdr header(std::size_t control_length) noexcept {
        return {.msg_name = &address,
                .msg_namelen = sizeof address,
                .msg_iov = &bytes,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control_length};
    }
    template <class T>
    void add_control(msghdr& message, int level, int type, const T& value) noexcept {
        auto* entry = reinterpret_cast<cmsghdr*>(&control[message.msg_controllen]);
        *entry = {.cmsg_len = CMSG_LEN(sizeof value), .cmsg_level = level, .cmsg_type = type};
        std::memcpy(CMSG_DATA(entry), &value, sizeof value);
        message.msg_controllen += CMSG_SPACE(sizeof value);
    }
};

}  // namespace anyverbs::nic::roce
