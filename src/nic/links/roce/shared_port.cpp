#include "nic/links/roce/shared_port.hpp"

#include <linux/udp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/links/roce/packet.hpp"
#include "nic/links/roce/seat.hpp"
#include "nic/links/roce/steering.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr int ipv6_multicast_all = 29;  // glibc 2.28 lacks the name.

constexpr std::uint32_t protocol = 2;  // Changes with the seats, the steering or the sockets' options.
constexpr std::uint64_t timeout_ns = 5'000'000'000;
constexpr std::uint64_t crowded_timeout_ns = 30'000'000'000;
constexpr std::uint64_t lone_timeout_ns = 300'000'000;  // For the sockets of a process that is ending.
constexpr int receive_buffer = 4 << 20;                 // The kernel lowers it to net.core.rmem_max.

// With room for a socket for each seat.
struct VaultMessage {
    VaultMessage() noexcept {
        header.msg_iov = &piece;
        header.msg_iovlen = 1;
        header.msg_control = control.data();
        header.msg_controllen = control.size();
    }
    [[nodiscard]] cmsghdr& rights() noexcept { return *reinterpret_cast<cmsghdr*>(control.data()); }
    [[nodiscard]] int* files() noexcept { return reinterpret_cast<int*>(CMSG_DATA(&rights())); }

    char byte = 0;
    iovec piece{&byte, 1};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(seats * sizeof(int))> control{};
    msghdr header{};
};

// For IPv4 and IPv6 both, where the kernel has both. Empty if the port is taken.
Descriptor bind_port(const settings::Interface& interface, bool shared) {
    Descriptor socket = open_udp_socket(AF_INET6, interface);
    sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_port = htons(udp_port)};
    if (!socket) {
        socket = open_udp_socket(AF_INET, interface);
        address.sin6_family = AF_INET;  // The port is in the same place, and the rest is zero.
    }
    set_option(socket, SOL_IPV6, IPV6_V6ONLY, 0);
    set_option(socket, SOL_SOCKET, SO_REUSEPORT, shared ? 1 : 0);
    set_option(socket, SOL_IP, IP_MULTICAST_ALL, 0);
    set_option(socket, SOL_IPV6, ipv6_multicast_all, 0);
    set_option(socket, IPPROTO_UDP, UDP_GRO, 1);
    set_option(socket, IPPROTO_UDP, UDP_NO_CHECK6_RX, 1);  // RoCE devices leave the UDP checksum zero, over IPv6 too.
    if (bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) return socket;
    if (errno != EADDRINUSE) refuse_errno("bind UDP port 4791");
    return {};
}

std::string door_name(const settings::Interface& interface, std::uint32_t seat) {
    return fmt::format("wire/{}/{}", interface.index, seat);
}

std::string describe_holder() {
    for (const char* table : {"/proc/net/udp", "/proc/net/udp6"}) {
        const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(table, "re"), std::fclose);
        for (std::array<char, 256> line{}; file && std::fgets(line.data(), line.size(), file.get()) != nullptr;) {
            unsigned port = 0;
            unsigned user = 0;
            if (std::sscanf(line.data(), "%*s %*[0-9A-F]:%x %*s %*s %*s %*s %*s %u", &port, &user) == 2 &&
                port == udp_port)
                return user == 0 ? "root or the kernel, perhaps for Soft-RoCE"
                                 : fmt::format("a program of user {}", user);
        }
    }
    return "another program";
}

}  // namespace

Descriptor open_udp_socket(int family, const settings::Interface& interface) {
    const int fd = socket(family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 && errno == EAFNOSUPPORT && family == AF_INET6) return {};
    Descriptor socket = Descriptor::checked(fd, "create a UDP socket");
    if (setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, interface.name.data(), interface.name.size()) != 0)
        refuse_errno("tie a socket to the interface, which without root needs Linux 5.7");
    return socket;
}

void set_option(const Descriptor& socket, int level, int name, int value) noexcept {
    setsockopt(socket.get(), level, name, &value, sizeof value);
}

SharedPort::Seat SharedPort::take_seat(const settings::Settings& settings) {
    const Rendezvous rendezvous(settings.fabric);
    std::vector<Descriptor> doors;
    const auto seat = take_any_seat([&](std::uint32_t tried) {
        doors.clear();
        return std::ranges::all_of(settings.net, [&](const settings::Interface& interface) {
            return static_cast<bool>(doors.emplace_back(rendezvous.claim(door_name(interface, tried))));
        });
    });
    if (!seat)
        refuse(ENOMEM, "{} processes of fabric {} use {}, which is the limit", seats - 1, settings.fabric,
               settings.net.front().name);
    return {*seat, std::move(doors)};
}

SharedPort::SharedPort(const settings::Settings& settings, std::size_t position, Seat& seat, Reactor& reactor)
    : settings_(settings),
      interface_(settings.net[position]),
      rendezvous_(settings.fabric),
      seat_(seat.number),
      door_(std::move(seat.doors[position])) {
    obtain_vault();
    open_vault();
    watch_.emplace(reactor, door_.get(), [this] { hand_over(); });
}

// Any other process will do, so all are asked: some may be stopped, or still asking themselves.
void SharedPort::obtain_vault() {
    std::map<std::uint32_t, Descriptor> asked;
    std::uint64_t turned_away_ns = 0;
    for (const std::uint64_t start = now_ns(); !open_port(); sleep_ns(500'000)) {
        for (std::uint32_t seat = 0; seat < seats; ++seat) {
            if (seat == seat_ || asked.contains(seat)) continue;
            if (Descriptor socket = rendezvous_.connect(door_name(interface_, seat)))
                asked.emplace(seat, std::move(socket));
        }
        for (auto entry = asked.begin(); entry != asked.end();) {
            std::uint32_t version = 0;
            const Received answer = receive_message(entry->second, &version, sizeof version, {&vault_, 1});
            if (answer == Received::message && version != protocol)
                refuse(EPROTO, "another version of anyverbs has port 4791 on {}. Use one version", interface_.name);
            if (answer == Received::message) return;
            if (answer == Received::closed) turned_away_ns = now_ns();
            entry = answer == Received::closed ? asked.erase(entry) : std::next(entry);
        }
        // One that runs and gives nothing is ending, or the user has too many descriptors in flight for the moment.
        if (turned_away_ns != 0 && now_ns() - turned_away_ns < lone_timeout_ns) {
            if (now_ns() - start < crowded_timeout_ns) continue;
            refuse(EMFILE,
                   "the sockets of UDP port 4791 cannot be passed to this process, because the user has too "
                   "many descriptors in flight. Raise the limit with `ulimit -n`");
        }
        if (now_ns() - std::max(start, turned_away_ns) < (asked.empty() ? lone_timeout_ns : timeout_ns)) continue;
        if (!asked.empty()) {
            refuse(ETIMEDOUT,
                   "the processes of fabric {} that have UDP port 4791 on {} do not answer. Let a stopped one go on, "
                   "or end it",
                   settings_.fabric, interface_.name);
        }
        refuse(EADDRINUSE,
               "UDP port 4791 on {} is held by {}, and no running process of fabric {} shares it. `ss -ulpn sport = "
               ":4791` shows the holder. Stop it (Soft-RoCE: `modprobe -r rdma_rxe`), use its --fabric if it is "
               "anyverbs, or use another network namespace",
               interface_.name, describe_holder(), settings_.fabric);
    }
}

// False if the port is open already. One process of the user tries at a time, whatever its fabric.
bool SharedPort::open_port() {
    const Descriptor turn = Rendezvous("").mark(fmt::format("wire/{}", interface_.index));
    if (!turn || !bind_port(interface_, false)) return false;

    VaultMessage message;
    message.rights() = {.cmsg_len = CMSG_LEN(seats * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::vector<Descriptor> sockets;
    while (sockets.size() < seats) {
        if (!sockets.emplace_back(bind_port(interface_, true))) return false;
        message.files()[sockets.size() - 1] = sockets.back().get();
    }
    const auto steps = steering_program();
    sock_fprog program;
    std::memset(&program, 0, sizeof program);  // Its padding too, for Valgrind.
    program.len = static_cast<unsigned short>(steps.size());
    program.filter = const_cast<sock_filter*>(steps.data());
    if (setsockopt(sockets[0].get(), SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program, sizeof program) != 0)
        refuse_errno("have the kernel steer packets to their processes");

    std::array<int, 2> pair{-1, -1};
    if (socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair.data()) != 0)
        refuse_errno("create a Unix socket");
    const Descriptor slot(pair[0]);
    vault_ = Descriptor(pair[1]);
    // Other processes of the user may be greeting each other, which has descriptors in flight for a moment.
    for (const std::uint64_t start = now_ns(); now_ns() - start < timeout_ns; sleep_ns(1'000'000)) {
        if (syscall(SYS_sendmsg, slot.get(), &message.header, 0) >= 0) return true;
        if (errno != ETOOMANYREFS) refuse_errno("keep the port's sockets");
    }
    refuse(EMFILE,
           "each interface in use on this machine counts {} descriptors against the user's limit, containers included. "
           "Raise it with `ulimit -n`",
           seats);
}

// Peeking copies the descriptors, and leaves the message for the next process.
void SharedPort::open_vault() {
    VaultMessage message;
    message.header.msg_controllen = CMSG_LEN((seat_ + 1) * sizeof(int));
    if (vault_) syscall(SYS_recvmsg, vault_.get(), &message.header, MSG_PEEK | MSG_CMSG_CLOEXEC);
    for (std::uint32_t seat = 0; CMSG_LEN((seat + 1) * sizeof(int)) <= message.rights().cmsg_len; ++seat) {
        Descriptor socket(message.files()[seat]);
        if (seat == common_seat || seat == seat_) (seat == seat_ ? own_ : common_) = std::move(socket);
    }
    if (!own_)
        refuse(EMFILE, "--net needs {} free descriptors for a moment. Raise the limit with `ulimit -n`", seats + 8);
    set_option(own_, SOL_SOCKET, SO_RCVBUF, receive_buffer);
    // What is there was meant for the seat's last process. Bounded, because more may keep coming.
    for (int left = 8192; left != 0 && syscall(SYS_recvfrom, own_.get(), nullptr, 0, 0, nullptr, nullptr) >= 0;) --left;
}

void SharedPort::hand_over() {
    try {
        while (const Descriptor newcomer = Rendezvous::accept(door_))
            send_message(newcomer, &protocol, sizeof protocol, {vault_.get()});
    } catch (const Refusal& refusal) {
        // The door stays readable, so watching it would spin. Newcomers ask the other processes too.
        complain(refusal.what());
        watch_.reset();
    }
}

}  // namespace anyverbs::nic::roce
