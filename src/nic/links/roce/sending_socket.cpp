#include "nic/links/roce/sending_socket.hpp"

#include <linux/udp.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/links/roce/packet.hpp"
#include "nic/links/roce/shared_port.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr int send_buffer = 4 << 20;
constexpr std::size_t longest_worth_preparing = 2 * longest_payload;
constexpr std::uint64_t route_lifetime_ns = 20'000'000;  // A datagram that was begun earlier may have a stale route.

// No datagram has room for this, and the kernel drops one that cannot be added to.
std::array<std::byte, UINT16_MAX> too_much;

}  // namespace

// Replaces any that there is, on the same port.
void SendingSocket::open() {
    socket_ = open_udp_socket(family_, interface_);
    if (!socket_) return;
    const bool ipv4 = family_ == AF_INET;
    set_option(socket_, ipv4 ? SOL_IP : SOL_IPV6, ipv4 ? IP_MTU_DISCOVER : IPV6_MTU_DISCOVER, IP_PMTUDISC_DO);
    set_option(socket_, ipv4 ? SOL_IP : SOL_IPV6, ipv4 ? IP_MULTICAST_LOOP : IPV6_MULTICAST_LOOP, 0);
    set_option(socket_, SOL_SOCKET, SO_SNDBUF, send_buffer);
    set_option(socket_, SOL_SOCKET, SO_RCVBUF, 0);
    SocketAddress address{.ipv6 = {.sin6_family = static_cast<sa_family_t>(family_), .sin6_port = htons(port_)}};
    socklen_t length = sizeof address;
    if (port_ != 0 && bind(socket_.get(), &address.any, length) == 0) return;
    address.ipv6.sin6_port = 0;
    if (bind(socket_.get(), &address.any, length) != 0 || getsockname(socket_.get(), &address.any, &length) != 0)
        refuse_errno("bind a UDP socket");
    port_ = ntohs(address.ipv6.sin6_port);
}

void SendingSocket::send(std::span<const Burst> bursts) noexcept {
    note_shape(bursts);
    if (begun_ns_ != 0 && finish_datagram(bursts[0])) return;
    while (!bursts.empty()) {
        std::array<Letter, bursts_in_call> letters;
        std::array<mmsghdr, bursts_in_call> messages;
        const std::size_t count = std::min(bursts.size(), bursts_in_call);
        for (std::size_t index = 0; index < count; ++index)
            messages[index] = {describe(shape_of(bursts[index]), bursts[index].bytes, letters[index]), 0};
        const long sent = syscall(SYS_sendmmsg, socket_.get(), messages.data(), count, 0);
        bursts = bursts.subspan(sent > 0 ? sent : survive_failure(bursts[0]));
    }
}

SendingSocket::Shape SendingSocket::shape_of(const Burst& burst) noexcept {
    return {burst.addresses,
            static_cast<std::uint16_t>(burst.bytes.size() > burst.packet_size ? burst.packet_size : 0)};
}

msghdr SendingSocket::describe(const Shape& shape, std::span<const std::byte> bytes, Letter& letter) const noexcept {
    const Addresses& addresses = shape.addresses;
    const bool ipv4 = family_ == AF_INET;
    const int level = ipv4 ? SOL_IP : SOL_IPV6;
    letter = {socket_address(addresses.remote, udp_port, interface_.index),
              {const_cast<std::byte*>(bytes.data()), bytes.size()}};
    msghdr message = letter.header(0);
    const SocketAddress source = socket_address(addresses.local, 0, 0);
    if (ipv4) {
        letter.add_control(message, level, IP_PKTINFO,
                           in_pktinfo{static_cast<int>(interface_.index), source.ipv4.sin_addr});
    } else {
        letter.add_control(message, level, IPV6_PKTINFO, in6_pktinfo{source.ipv6.sin6_addr, interface_.index});
    }
    if (addresses.traffic_class != 0)
        letter.add_control(message, level, ipv4 ? IP_TOS : IPV6_TCLASS, int{addresses.traffic_class});
    if (addresses.hop_limit != 0)
        letter.add_control(message, level, ipv4 ? IP_TTL : IPV6_HOPLIMIT, int{addresses.hop_limit});
    if (shape.segment_size != 0) letter.add_control(message, IPPROTO_UDP, UDP_SEGMENT, shape.segment_size);
    return message;
}

void SendingSocket::note_shape(std::span<const Burst> bursts) noexcept {
    const Shape shape = shape_of(bursts[0]);
    const bool alike = bursts.size() == 1 && bursts[0].bytes.size() <= longest_worth_preparing &&
                       shape.segment_size == expected_.segment_size && shape.addresses == expected_.addresses;
    alike_in_a_row_ = alike ? std::min(alike_in_a_row_ + 1, enough_alike) : 0;
    expected_ = shape;
}

void SendingSocket::begin_datagram() noexcept {
    Letter letter;
    const msghdr message = describe(expected_, {}, letter);
    if (syscall(SYS_sendmsg, socket_.get(), &message, MSG_MORE) == 0) {
        begun_ns_ = now_ns(CLOCK_MONOTONIC_COARSE);
    } else {
        alike_in_a_row_ = 0;
    }
}

// False if the burst has still to be sent. Either way, the kernel holds nothing afterwards.
bool SendingSocket::finish_datagram(const Burst& burst) noexcept {
    const bool is_fresh = now_ns(CLOCK_MONOTONIC_COARSE) - std::exchange(begun_ns_, 0) < route_lifetime_ns;
    const std::span<const std::byte> bytes = is_fresh && alike_in_a_row_ != 0 ? burst.bytes : too_much;
    if (syscall(SYS_sendto, socket_.get(), bytes.data(), bytes.size(), 0, nullptr, 0) >= 0) return true;
    alike_in_a_row_ = 0;
    return false;
}

// Returns how many bursts to give up: none if there is room again.
std::size_t SendingSocket::survive_failure(const Burst& burst) noexcept {
    const int error = errno;
    pollfd space{.fd = socket_.get(), .events = POLLOUT, .revents = 0};
    timespec timeout{0, 2'000'000};
    if (error == EAGAIN && (syscall(SYS_ppoll, &space, 1, &timeout, nullptr, 0) > 0 || renew())) return 0;
    ++counters_.wire.overload;
    alike_in_a_row_ = 0;
    if (error == EIO && burst.bytes.size() > burst.packet_size) {
        most_in_burst_ = 1;  // The interface cannot segment.
    } else if (error != EAGAIN && error != ENOBUFS) {
        last_error_ns_ = now_ns();
        if (std::exchange(last_error_, error) == error) return 1;
        explain("a packet of {} bytes cannot be sent on {}: {}", burst.packet_size, interface_.name.c_str(),
                std::strerror(error));
    }
    return 1;
}

// What cannot be sent is tried again several times a second.
int SendingSocket::recent_error() const noexcept { return now_ns() - last_error_ns_ < 1'000'000'000 ? last_error_ : 0; }

// Packets for dead hosts wait seconds for their addresses, and count against the socket that sent them.
bool SendingSocket::renew() noexcept {
    try {
        open();
        return true;
    } catch (const std::exception&) {
        return false;
    }
}

}  // namespace anyverbs::nic::roce
