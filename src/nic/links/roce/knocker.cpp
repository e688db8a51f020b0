#include "nic/links/roce/knocker.hpp"

#include <linux/errqueue.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <utility>

#include "nic/links/roce/packet.hpp"
#include "nic/links/roce/shared_port.hpp"
#include "nic/links/roce/socket_message.hpp"

namespace anyverbs::nic::roce {
namespace {

Descriptor open_for_errors(const settings::Interface& interface) {
    Descriptor socket = open_udp_socket(AF_INET6, interface);
    if (!socket) socket = open_udp_socket(AF_INET, interface);
    set_option(socket, SOL_IPV6, IPV6_V6ONLY, 0);
    set_option(socket, SOL_IPV6, IPV6_RECVERR, 1);
    set_option(socket, SOL_IP, IP_RECVERR, 1);
    return socket;
}

}  // namespace

Knocker::Knocker(Reactor& reactor, const settings::Interface& interface, std::function<void(const ibv_gid&)> on_closed)
    : interface_index_(interface.index),
      on_closed_(std::move(on_closed)),
      socket_(open_for_errors(interface)),
      watch_(reactor, socket_.get(), [this] { read_errors(); }) {}

void Knocker::knock(const ibv_gid& host) noexcept {
    const SocketAddress address = socket_address(host, udp_port, interface_index_);
    const auto send = [&] { return syscall(SYS_sendto, socket_.get(), "", 0, 0, &address, sizeof address) == 0; };
    if (!send()) send();  // The first may only have reported the error of an earlier one.
}

void Knocker::read_errors() {
    syscall(SYS_recvfrom, socket_.get(), nullptr, 0, 0, nullptr, nullptr);  // Nothing should come, but anyone can send.
    SocketAddress host{};
    alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(sock_extended_err) + sizeof host)> control{};
    msghdr message{
        .msg_name = &host, .msg_namelen = sizeof host, .msg_control = control.data(), .msg_controllen = control.size()};
    if (syscall(SYS_recvmsg, socket_.get(), &message, MSG_ERRQUEUE) < 0 || message.msg_controllen == 0) return;
    sock_extended_err error{};
    std::memcpy(&error, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof error);
    if (error.ee_errno == ECONNREFUSED) on_closed_(gid_in(host));
}

}  // namespace anyverbs::nic::roce
