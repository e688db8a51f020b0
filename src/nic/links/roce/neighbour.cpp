#include "nic/links/roce/neighbour.hpp"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "nic/base/refusal.hpp"
#include "nic/base/system.hpp"
#include "nic/links/roce/shared_port.hpp"
#include "nic/links/roce/socket_message.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr std::uint16_t discard_port = 9;
constexpr std::uint64_t patience_ns = 1'000'000'000;

int option_of(const Descriptor& socket, int level, int name) noexcept {
    int value = 0;
    socklen_t length = sizeof value;
    getsockopt(socket.get(), level, name, &value, &length);
    return value;
}

// A datagram counts against its socket for as long as it waits for the next hop's link address.
bool has_left(const Descriptor& socket) noexcept {
    const std::uint64_t deadline_ns = now_ns() + patience_ns;
    for (long pause_ns = 20'000;; pause_ns = std::min(2 * pause_ns, 10'000'000L)) {
        int waiting = 0;
        ioctl(socket.get(), SIOCOUTQ, &waiting);
        // The kernel may have been asking since before this call, and have given up.
        if (waiting == 0) return pause_ns == 20'000 || option_of(socket, SOL_SOCKET, SO_ERROR) != EHOSTUNREACH;
        if (now_ns() > deadline_ns) return false;
        sleep_ns(pause_ns);
    }
}

}  // namespace

std::uint8_t find_neighbour(const settings::Interface& interface, const ibv_gid& host) {
    const bool ipv4 = is_ipv4(host);
    const int level = ipv4 ? SOL_IP : SOL_IPV6;
    const Descriptor socket = open_udp_socket(ipv4 ? AF_INET : AF_INET6, interface);
    const SocketAddress address = socket_address(host, discard_port, interface.index);
    set_option(socket, level, ipv4 ? IP_RECVERR : IPV6_RECVERR, 1);
    if (connect(socket.get(), &address.any, sizeof address) != 0) {
        refuse(ENETUNREACH, "there is no route to grh.dgid {} through {}{}", text_of(host).data(), interface.name,
               interface.is_up ? ". Use a GID that the peer has on that network, or add a route" : ", which is down");
    }
    send(socket.get(), "", 0, 0);
    if (!interface.has_carrier || !has_left(socket)) {
        refuse(ETIMEDOUT, "nobody on {} answers for grh.dgid {}, or for the router to it{}", interface.name,
               text_of(host).data(),
               interface.has_carrier ? ". Use a GID that the peer has on that network" : ": the link is down");
    }
    const int hops = option_of(socket, level, ipv4 ? IP_TTL : IPV6_UNICAST_HOPS);
    return static_cast<std::uint8_t>(hops);
}

}  // namespace anyverbs::nic::roce
