// The RoCEv2 link's sockets.

#include <netinet/in.h>
#include <netinet/udp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/roce/recorded_medium.hpp"
#include "nic/roce/roce_link.hpp"
#include "nic/roce/shared_port.hpp"
#include "nic/roce/steering.hpp"

namespace anyverbs::nic {
namespace roce {
namespace {

constexpr std::size_t bursts_in_call = 8;
constexpr std::size_t longest_datagram = 65536;
constexpr std::uint32_t most_segments = 64;  // The kernel's UDP_MAX_SEGMENTS, before Linux 6.9.
constexpr int send_buffer = 4 << 20;

union SocketAddress {
    sockaddr any;
    sockaddr_in ipv4;
    sockaddr_in6 ipv6;
};

SocketAddress address_of(const ibv_gid& gid, std::uint16_t port, std::uint32_t scope) noexcept {
    SocketAddress address{.ipv6 = {.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_scope_id = scope}};
    if (is_ipv4(gid)) {
        address.ipv4.sin_family = AF_INET;
        std::memcpy(&address.ipv4.sin_addr, &gid.raw[12], sizeof(in_addr));
    } else {
        std::memcpy(&address.ipv6.sin6_addr, &gid, sizeof gid);
    }
    return address;
}

ibv_gid gid_in(const SocketAddress& address) noexcept {
    if (address.any.sa_family == AF_INET) return mapped_gid(address.ipv4.sin_addr.s_addr);
    ibv_gid gid{};
    std::memcpy(&gid, &address.ipv6.sin6_addr, sizeof gid);
    return gid;
}

// What one entry of sendmmsg or recvmmsg points to.
struct Letter {
    SocketAddress address;
    iovec bytes;
    alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(in6_pktinfo)) + 3 * CMSG_SPACE(sizeof(int))> control;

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

// Unconnected and with "don't fragment", which is when Linux gives packets the IPv4 ids that the ICRC needs to know.
struct SendingSocket {
    SendingSocket(int of_family, const settings::Interface& interface) : family(of_family) { open(interface); }

    // Replaces any that there is, on the same port.
    void open(const settings::Interface& interface) {
        socket = open_udp_socket(family, interface);
        if (!socket) return;
        const bool ipv4 = family == AF_INET;
        set_option(socket, ipv4 ? SOL_IP : SOL_IPV6, ipv4 ? IP_MTU_DISCOVER : IPV6_MTU_DISCOVER, IP_PMTUDISC_DO);
        set_option(socket, ipv4 ? SOL_IP : SOL_IPV6, ipv4 ? IP_MULTICAST_LOOP : IPV6_MULTICAST_LOOP, 0);
        set_option(socket, SOL_SOCKET, SO_SNDBUF, send_buffer);
        set_option(socket, SOL_SOCKET, SO_RCVBUF, 0);
        SocketAddress address{.ipv6 = {.sin6_family = static_cast<sa_family_t>(family), .sin6_port = htons(port)}};
        socklen_t length = sizeof address;
        if (port != 0 && bind(socket.get(), &address.any, length) == 0) return;
        address.ipv6.sin6_port = 0;
        if (bind(socket.get(), &address.any, length) != 0 || getsockname(socket.get(), &address.any, &length) != 0)
            refuse_errno("bind a UDP socket");
        port = ntohs(address.ipv6.sin6_port);
    }

    int family;
    Descriptor socket;
    std::uint16_t port = 0;
};

// A socket that only the NIC thread reads.
struct WatchedSocket final : Medium::Mailbox {
    WatchedSocket(Descriptor opened, const std::function<void(const Descriptor&)>& read)
        : socket(std::move(opened)), watch(engine().reactor, socket.get(), [this, read] { read(socket); }) {}

    Descriptor socket;
    Watch watch;
};

class UdpMedium final : public Medium {
public:
    explicit UdpMedium(Engine& engine)
        : interface_(*engine.settings.net),
          rendezvous_(engine.settings.fabric),
          port_(engine.settings, engine.reactor),
          alarm_(engine.reactor, [this] { client_->on_alarm(); }),
          common_watch_(engine.reactor, port_.common_socket().get(), [this] { read(port_.common_socket()); }),
          own_watch_(engine.reactor, port_.own_socket().get(), [] {}) {}  // The thread's turn ends with receive().

    [[nodiscard]] std::uint32_t seat() const noexcept { return port_.seat(); }

    void serve(Client& client) override {
        client_ = &client;
        mailbox_ = open_mailbox(seat_mailbox(seat()));
    }
    [[nodiscard]] std::uint64_t now() const noexcept override { return now_ns(); }
    void set_alarm(std::uint64_t time) noexcept override { alarm_.start(time - std::min(time, now_ns())); }
    [[nodiscard]] std::uint16_t source_port(const Ends& ends) const noexcept override { return socket_for(ends).port; }
    [[nodiscard]] std::uint32_t most_in_burst() const noexcept override { return segments_; }
    // The kernel's figure includes its own overhead, which for a full packet is a little over as much again.
    [[nodiscard]] std::uint64_t room() const noexcept override {
        int bytes = 0;
        socklen_t length = sizeof bytes;
        getsockopt(port_.own_socket().get(), SOL_SOCKET, SO_RCVBUF, &bytes, &length);
        return std::clamp(bytes / 3, 1 << 16, 1 << 21);
    }
    bool receive() noexcept override { return read(port_.own_socket()); }
    void wake_on_arrival(bool wanted) noexcept override { own_watch_.set_enabled(wanted); }

    void send(std::span<const Burst> bursts) noexcept override {
        while (!bursts.empty()) {
            const SendingSocket& from = socket_for(bursts[0].ends);
            std::array<Letter, bursts_in_call> letters;
            std::array<mmsghdr, bursts_in_call> messages;
            std::size_t count = 0;
            for (; count < std::min(bursts.size(), bursts_in_call) && &socket_for(bursts[count].ends) == &from; ++count)
                messages[count] = {describe(bursts[count], letters[count]), 0};
            const long sent = syscall(SYS_sendmmsg, from.socket.get(), messages.data(), count, 0);
            bursts = bursts.subspan(sent > 0 ? sent : survive_failure(bursts[0]));
        }
    }

    void join(const ibv_gid& group) override {
        const bool ipv4 = is_ipv4(group);
        Descriptor socket = open_udp_socket(ipv4 ? AF_INET : AF_INET6, interface_);
        set_option(socket, SOL_SOCKET, SO_REUSEPORT, 1);
        set_option(socket, SOL_SOCKET, SO_RCVBUF, send_buffer);
        set_option(socket, SOL_UDP, UDP_NO_CHECK6_RX, 1);
        set_option(socket, ipv4 ? SOL_IP : SOL_IPV6, ipv4 ? IP_PKTINFO : IPV6_RECVPKTINFO, 1);
        const SocketAddress address = address_of(group, udp_port, interface_.index);
        group_req request{.gr_interface = interface_.index};
        std::memcpy(&request.gr_group, &address, sizeof address);
        if (bind(socket.get(), &address.any, sizeof address) != 0 ||
            setsockopt(socket.get(), ipv4 ? SOL_IP : SOL_IPV6, MCAST_JOIN_GROUP, &request, sizeof request) != 0)
            refuse_errno("join the multicast group on the network");
        groups_.try_emplace(key_of(group), std::move(socket), [this](const Descriptor& from) { read(from); });
    }
    void leave(const ibv_gid& group) noexcept override { groups_.erase(key_of(group)); }

    std::unique_ptr<Mailbox> open_mailbox(std::string_view name) override {
        Descriptor socket = rendezvous_.open_mailbox(mailbox_name(name));
        if (!socket) refuse(EADDRINUSE, "another process of this fabric answers for {} on the network", name);
        return std::make_unique<WatchedSocket>(std::move(socket), [this](const Descriptor& from) { read_mail(from); });
    }
    bool forward(std::string_view name, const Ends& ends, std::span<const std::byte> bytes) noexcept override {
        try {
            std::vector<std::byte> mail(sizeof ends + bytes.size());
            std::memcpy(mail.data(), &ends, sizeof ends);
            std::memcpy(&mail[sizeof ends], bytes.data(), bytes.size());
            return rendezvous_.post(mailbox_name(name), mail);
        } catch (const std::exception&) {
            return true;  // Lost, like any packet.
        }
    }

private:
    [[nodiscard]] const SendingSocket& socket_for(const Ends& ends) const noexcept {
        return is_ipv4(ends.remote) ? ipv4_ : ipv6_;
    }
    [[nodiscard]] std::string mailbox_name(std::string_view name) const {
        return fmt::format("w{}/{}", interface_.index, name);
    }

    msghdr describe(const Burst& burst, Letter& letter) const noexcept {
        const Ends& ends = burst.ends;
        const bool ipv4 = is_ipv4(ends.remote);
        const int level = ipv4 ? SOL_IP : SOL_IPV6;
        letter = {address_of(ends.remote, udp_port, interface_.index),
                  {const_cast<std::byte*>(burst.bytes.data()), burst.bytes.size()}};
        msghdr message = letter.header(0);
        const SocketAddress source = address_of(ends.local, 0, 0);
        if (ipv4) {
            letter.add_control(message, level, IP_PKTINFO,
                               in_pktinfo{static_cast<int>(interface_.index), source.ipv4.sin_addr});
        } else {
            letter.add_control(message, level, IPV6_PKTINFO, in6_pktinfo{source.ipv6.sin6_addr, interface_.index});
        }
        if (ends.traffic_class != 0)
            letter.add_control(message, level, ipv4 ? IP_TOS : IPV6_TCLASS, int{ends.traffic_class});
        if (ends.hop_limit != 0) letter.add_control(message, level, ipv4 ? IP_TTL : IPV6_HOPLIMIT, int{ends.hop_limit});
        if (burst.bytes.size() > burst.packet_size)
            letter.add_control(message, SOL_UDP, UDP_SEGMENT, static_cast<std::uint16_t>(burst.packet_size));
        return message;
    }

    // Returns how many bursts to give up: none if there is room again.
    [[gnu::cold]] std::size_t survive_failure(const Burst& burst) noexcept {
        const int error = errno;
        SendingSocket& from = is_ipv4(burst.ends.remote) ? ipv4_ : ipv6_;
        pollfd space{.fd = from.socket.get(), .events = POLLOUT, .revents = 0};
        timespec patience{0, 2'000'000};
        if (error == EAGAIN && (syscall(SYS_ppoll, &space, 1, &patience, nullptr, 0) > 0 || renew(from))) return 0;
        ++engine().counters.wire.overload;
        if (error == EIO && burst.bytes.size() > burst.packet_size) {
            segments_ = 1;  // The interface cannot segment.
        } else if (error != EAGAIN && error != ENOBUFS && std::exchange(last_error_, error) != error) {
            explain("a packet of {} bytes cannot be sent on {}: {}", burst.packet_size, interface_.name.c_str(),
                    strerrordesc_np(error));
        }
        return 1;
    }

    // Packets for dead hosts wait seconds for their addresses, and count against the socket that sent them.
    bool renew(SendingSocket& stuck) const noexcept {
        try {
            stuck.open(interface_);
            return true;
        } catch (const std::exception&) {
            return false;
        }
    }

    bool read(const Descriptor& socket) noexcept {
        if (std::exchange(reading_, true)) return false;  // The buffers are in use.
        for (std::size_t index = 0; index < used_; ++index) {
            letters_[index].bytes = {&buffers_[index * longest_datagram], longest_datagram};
            messages_[index].msg_hdr = letters_[index].header(sizeof(Letter::control));
        }
        // After a lull one datagram is likely, and looking for a second would only delay it.
        const long count =
            syscall(SYS_recvmmsg, socket.get(), messages_.data(), used_ == 0 ? 1 : bursts_in_call, 0, nullptr);
        used_ = std::max(count, 0L);
        for (std::size_t index = 0; index < used_; ++index) client_->on_burst(burst_in(index));
        reading_ = false;
        return count > 0;
    }

    [[nodiscard]] Burst burst_in(std::size_t index) noexcept {
        const Letter& letter = letters_[index];
        msghdr& message = messages_[index].msg_hdr;
        const unsigned length = messages_[index].msg_len;
        Burst burst{{.remote = gid_in(letter.address)},
                    ntohs(letter.address.ipv6.sin6_port),
                    length,
                    {&buffers_[index * longest_datagram], length}};
        for (cmsghdr* entry = CMSG_FIRSTHDR(&message); entry != nullptr; entry = CMSG_NXTHDR(&message, entry)) {
            if (entry->cmsg_level == SOL_UDP && entry->cmsg_type == UDP_GRO) {
                std::memcpy(&burst.packet_size, CMSG_DATA(entry), sizeof burst.packet_size);
            } else if (entry->cmsg_level == SOL_IPV6 && entry->cmsg_type == IPV6_PKTINFO) {
                std::memcpy(&burst.ends.local, CMSG_DATA(entry), sizeof burst.ends.local);
            } else if (entry->cmsg_level == SOL_IP && entry->cmsg_type == IP_PKTINFO) {
                burst.ends.local = mapped_gid(reinterpret_cast<const in_pktinfo*>(CMSG_DATA(entry))->ipi_addr.s_addr);
            }
        }
        return burst;
    }

    void read_mail(const Descriptor& socket) noexcept {
        std::array<std::byte, sizeof(Ends) + longest_headers + longest_payload> mail;
        const std::size_t length = Rendezvous::take_mail(socket, mail);
        if (length <= sizeof(Ends)) return;
        Ends ends{};
        std::memcpy(&ends, mail.data(), sizeof ends);
        client_->on_forwarded(ends, std::span(mail).subspan(sizeof ends, length - sizeof ends));
    }

    const settings::Interface& interface_;
    Client* client_ = nullptr;
    Rendezvous rendezvous_;
    SharedPort port_;
    SendingSocket ipv4_{AF_INET, interface_};
    SendingSocket ipv6_{AF_INET6, interface_};
    std::uint32_t segments_ = most_segments;
    int last_error_ = 0;

    ZeroedArray<std::byte> buffers_{bursts_in_call * longest_datagram};
    std::array<Letter, bursts_in_call> letters_{};
    std::array<mmsghdr, bursts_in_call> messages_{};
    std::size_t used_ = bursts_in_call;  // Entries that must be set up again.
    bool reading_ = false;

    Timer alarm_;
    Watch common_watch_;
    Watch own_watch_;
    std::unique_ptr<Mailbox> mailbox_;
    std::map<GidKey, WatchedSocket> groups_;
};

}  // namespace
}  // namespace roce

SeatedWire make_wire(Engine& engine) {
    try {
        auto medium = std::make_unique<roce::UdpMedium>(engine);
        const std::uint32_t seat = medium->seat();
        return {std::make_unique<roce::RoceLink>(roce::recorded(std::move(medium), engine), seat), {roce::seats, seat}};
    } catch (const Refusal& refusal) {
        complain(refusal.what());  // No errno could tell the user what to do.
        throw;
    }
}

}  // namespace anyverbs::nic
