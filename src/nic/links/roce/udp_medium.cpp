// The RoCEv2 link's sockets.

#include "nic/links/roce/udp_medium.hpp"

#include <linux/sock_diag.h>
#include <linux/udp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/links/roce/alarm.hpp"
#include "nic/links/roce/icrc.hpp"
#include "nic/links/roce/knocker.hpp"
#include "nic/links/roce/rails.hpp"
#include "nic/links/roce/roce_link.hpp"
#include "nic/links/roce/sending_socket.hpp"
#include "nic/links/roce/shared_port.hpp"
#include "nic/links/roce/socket_message.hpp"
#include "nic/links/roce/steering.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr std::size_t longest_datagram = 65536;
constexpr int most_calls_in_turn = 8;
constexpr int group_buffer = 4 << 20;

// Of datagrams that did not fit, since the socket was made.
std::uint32_t drops_of(const Descriptor& socket) noexcept {
    std::array<std::uint32_t, SK_MEMINFO_VARS> figures{};
    socklen_t length = sizeof figures;
    getsockopt(socket.get(), SOL_SOCKET, SO_MEMINFO, figures.data(), &length);
    return figures[SK_MEMINFO_DROPS];
}

// Zero if it has none, or several.
ibv_gid only_ipv4_address(const settings::Interface& interface) noexcept {
    ibv_gid found{};
    for (const settings::IpAddress& address : interface.addresses) {
        const auto gid = std::bit_cast<ibv_gid>(address);
        if (!is_ipv4(gid)) continue;
        if (is_ipv4(found) && !same_gid(found, gid)) return {};
        found = gid;
    }
    return found;
}

// A datagram's local address costs the kernel a part of the time that it takes to deliver it.
void ask_for_local_addresses(const Descriptor& socket, bool of_ipv4_too) noexcept {
    set_option(socket, SOL_IPV6, IPV6_RECVORIGDSTADDR, 1);
    set_option(socket, SOL_IP, IP_RECVORIGDSTADDR, of_ipv4_too ? 1 : 0);
}

// A socket that only the NIC thread reads.
struct WatchedSocket final : Medium::Mailbox {
    WatchedSocket(Reactor& reactor, Descriptor opened, const std::function<void(const Descriptor&)>& read)
        : socket(std::move(opened)), watch(reactor, socket.get(), [this, read] { read(socket); }) {}

    Descriptor socket;
    Watch watch;
};

class UdpMedium final : public Medium {
public:
    UdpMedium(Worker& worker, std::uint8_t position, SharedPort::Seat& seat)
        : worker_(worker),
          device_(worker.core.devices[position]),
          interface_(worker.core.settings.net[position]),
          rendezvous_(worker.core.settings.fabric),
          port_(worker.core.settings, position, seat, worker.core.reactor),
          alarm_(worker.core.reactor, [this] { client_->on_alarm(); }),
          common_watch_(worker.core.reactor, port_.common_socket().get(), [this] { read(port_.common_socket()); }),
          own_watch_(worker.core.reactor, port_.own_socket().get(), [] {}) {  // The thread's turn ends with receive().
        ask_for_local_addresses(port_.common_socket(), true);
        follow_addresses();
        set_option(port_.own_socket(), SOL_SOCKET, SO_TIMESTAMPNS, 1);
    }

    [[nodiscard]] std::uint32_t seat() const noexcept { return port_.seat(); }

    void serve(Client& client) override {
        client_ = &client;
        mailbox_ = open_mailbox(seat_mailbox(seat()));
    }
    [[nodiscard]] std::uint64_t now() const noexcept override { return now_ns(); }
    void set_alarm(std::uint64_t time) noexcept override { alarm_.set(time); }
    [[nodiscard]] std::uint16_t source_port(const Addresses& addresses) const noexcept override {
        return (is_ipv4(addresses.remote) ? ipv4_ : ipv6_).port();
    }
    [[nodiscard]] std::uint32_t most_in_burst() const noexcept override {
        return std::min(ipv4_.most_in_burst(), ipv6_.most_in_burst());
    }
    // The kernel's figure includes its own overhead, which for a full packet is a little over as much again.
    [[nodiscard]] std::uint64_t room() const noexcept override {
        int bytes = 0;
        socklen_t length = sizeof bytes;
        getsockopt(port_.own_socket().get(), SOL_SOCKET, SO_RCVBUF, &bytes, &length);
        return std::clamp(bytes / 3, 1 << 16, 1 << 21);
    }
    bool receive() noexcept override {
        if (reading_) return false;
        // In a dialogue, the kernel can free a datagram once the reply has left.
        if (std::exchange(has_peeked_, false))
            syscall(SYS_recvfrom, port_.own_socket().get(), nullptr, 0, 0, nullptr, nullptr);
        const bool peeks = used_ == 0 && (ipv4_.is_prepared() || ipv6_.is_prepared());
        const std::size_t count = read(port_.own_socket(), peeks ? MSG_PEEK : 0);
        has_peeked_ = peeks && count != 0;
        // Where packets come singly, one call takes too few for a program that polls only now and then.
        for (int calls = 1; calls < most_calls_in_turn && has_filled_call_with_single_packets(); ++calls)
            read(port_.own_socket());
        count_drops(port_.own_socket(), count, own_drops_);
        if (count == 0) {
            ipv4_.prepare();
            ipv6_.prepare();
        }
        return count != 0;
    }
    void wake_on_arrival(bool wanted) noexcept override { own_watch_.set_enabled(wanted); }

    void send(std::span<const Burst> bursts) noexcept override {
        while (!bursts.empty()) {
            const bool ipv4 = is_ipv4(bursts[0].addresses.remote);
            std::size_t count = 1;
            while (count < bursts.size() && is_ipv4(bursts[count].addresses.remote) == ipv4) ++count;
            (ipv4 ? ipv4_ : ipv6_).send(bursts.first(count));
            bursts = bursts.subspan(count);
        }
    }

    [[nodiscard]] int last_send_error() const noexcept override {
        return std::max(ipv4_.recent_error(), ipv6_.recent_error());
    }

    void knock(const ibv_gid& host) noexcept override {
        try {
            if (!knocker_) {
                knocker_.emplace(worker_.core.reactor, interface_,
                                 [this](const ibv_gid& closed) { client_->on_port_closed(closed); });
            }
            knocker_->knock(host);
        } catch (const std::exception&) {  // Lost, like any packet.
        }
    }

    void join(const ibv_gid& group) override {
        const bool ipv4 = is_ipv4(group);
        Descriptor socket = open_udp_socket(ipv4 ? AF_INET : AF_INET6, interface_);
        set_option(socket, SOL_SOCKET, SO_REUSEPORT, 1);
        set_option(socket, SOL_SOCKET, SO_RCVBUF, group_buffer);
        set_option(socket, IPPROTO_UDP, UDP_NO_CHECK6_RX, 1);
        ask_for_local_addresses(socket, true);
        const SocketAddress address = socket_address(group, udp_port, interface_.index);
        group_req request{.gr_interface = interface_.index};
        std::memcpy(&request.gr_group, &address, sizeof address);
        if (bind(socket.get(), &address.any, sizeof address) != 0 ||
            setsockopt(socket.get(), ipv4 ? SOL_IP : SOL_IPV6, MCAST_JOIN_GROUP, &request, sizeof request) != 0)
            refuse_errno("join the multicast group on the network");
        groups_.try_emplace(key_of(group), worker_.core.reactor, std::move(socket),
                            [this, drops = std::make_shared<std::uint32_t>()](const Descriptor& from) {
                                count_drops(from, read(from), *drops);
                            });
    }
    void leave(const ibv_gid& group) noexcept override { groups_.erase(key_of(group)); }

    std::unique_ptr<Mailbox> open_mailbox(std::string_view name) override {
        Descriptor socket = rendezvous_.open_mailbox(mailbox_name(name));
        if (!socket) refuse(EADDRINUSE, "another process of this fabric answers for {} on the network", name);
        return std::make_unique<WatchedSocket>(worker_.core.reactor, std::move(socket),
                                               [this](const Descriptor& from) { read_mail(from); });
    }
    bool forward(std::string_view name, const Addresses& addresses,
                 std::span<const std::byte> bytes) noexcept override {
        try {
            std::vector<std::byte> mail(sizeof addresses + bytes.size());
            std::memcpy(mail.data(), &addresses, sizeof addresses);
            std::memcpy(&mail[sizeof addresses], bytes.data(), bytes.size());
            return rendezvous_.post(mailbox_name(name), mail);
        } catch (const std::exception&) {
            return true;  // Lost, like any packet.
        }
    }

private:
    [[nodiscard]] std::string mailbox_name(std::string_view name) const {
        return fmt::format("w{}/{}", interface_.index, name);
    }

    void follow_addresses() noexcept {
        followed_ = device_.interface();
        only_ipv4_ = only_ipv4_address(*followed_);
        ask_for_local_addresses(port_.own_socket(), !is_ipv4(only_ipv4_));
    }

    // Only a full socket drops, and that then has more than a few datagrams to give.
    void count_drops(const Descriptor& socket, std::size_t just_read, std::uint32_t& counted) noexcept {
        if (just_read <= 2) return;
        const std::uint32_t drops = drops_of(socket);
        worker_.counters.wire.overload += drops - std::exchange(counted, drops);
    }

    [[nodiscard]] bool has_filled_call_with_single_packets() const noexcept {
        return used_ == bursts_in_call && std::ranges::all_of(messages_, [](const mmsghdr& message) {
                   return message.msg_len <= longest_headers + longest_payload + icrc_size;
               });
    }

    // Returns the number of datagrams. The flags count only after a lull.
    std::size_t read(const Descriptor& socket, int flags = 0) noexcept {
        if (std::exchange(reading_, true)) return 0;  // The buffers are in use.
        if (rarely(followed_ != device_.interface())) follow_addresses();
        for (std::size_t index = 0; index < used_; ++index) {
            letters_[index].bytes = {&buffers_[index * longest_datagram], longest_datagram};
            messages_[index].msg_hdr = letters_[index].header(sizeof(Letter::control));
        }
        // After a lull one datagram is likely, and looking for a second would only delay it.
        if (used_ == 0) {
            const long length = syscall(SYS_recvmsg, socket.get(), &messages_[0].msg_hdr, flags);
            messages_[0].msg_len = static_cast<unsigned>(length);
            used_ = length >= 0 ? 1 : 0;
        } else {
            used_ = std::max(syscall(SYS_recvmmsg, socket.get(), messages_.data(), bursts_in_call, 0, nullptr), 0L);
        }
        for (std::size_t index = 0; index < used_; ++index) {
            if (messages_[index].msg_len != 0) client_->on_burst(burst_in(index));  // An empty one is a knock.
        }
        reading_ = false;
        return used_;
    }

    [[nodiscard]] Burst burst_in(std::size_t index) noexcept {
        const Letter& letter = letters_[index];
        msghdr& message = messages_[index].msg_hdr;
        const unsigned length = messages_[index].msg_len;
        Burst burst{{.local = only_ipv4_, .remote = gid_in(letter.address), .interface = position_of(device_.port())},
                    ntohs(letter.address.ipv6.sin6_port),
                    length,
                    {&buffers_[index * longest_datagram], length}};
        for (cmsghdr* entry = CMSG_FIRSTHDR(&message); entry != nullptr; entry = CMSG_NXTHDR(&message, entry)) {
            if (entry->cmsg_level == IPPROTO_UDP && entry->cmsg_type == UDP_GRO) {
                std::memcpy(&burst.packet_size, CMSG_DATA(entry), sizeof burst.packet_size);
            } else if (entry->cmsg_level == SOL_SOCKET && entry->cmsg_type == SCM_TIMESTAMPNS) {
                timespec arrival{};
                std::memcpy(&arrival, CMSG_DATA(entry), sizeof arrival);
                const std::uint64_t now = now_ns(CLOCK_REALTIME_COARSE);
                burst.age_ns = now - std::min<std::uint64_t>(now, arrival.tv_sec * 1'000'000'000 + arrival.tv_nsec);
            } else if (entry->cmsg_type == (entry->cmsg_level == SOL_IP ? IP_ORIGDSTADDR : IPV6_ORIGDSTADDR)) {
                SocketAddress local{};
                std::memcpy(&local, CMSG_DATA(entry), std::min(sizeof local, entry->cmsg_len - CMSG_LEN(0)));
                burst.addresses.local = gid_in(local);
            }
        }
        return burst;
    }

    void read_mail(const Descriptor& socket) noexcept {
        std::array<std::byte, sizeof(Addresses) + longest_headers + longest_payload> mail;
        const std::size_t length = Rendezvous::take_mail(socket, mail);
        if (length <= sizeof(Addresses)) return;
        Addresses addresses{};
        std::memcpy(&addresses, mail.data(), sizeof addresses);
        client_->on_forwarded(addresses, std::span(mail).subspan(sizeof addresses, length - sizeof addresses));
    }

    Worker& worker_;
    const Device& device_;
    const settings::Interface& interface_;  // As it was at first, for its name and index.
    const settings::Interface* followed_ = nullptr;
    Client* client_ = nullptr;
    Rendezvous rendezvous_;
    SharedPort port_;
    SendingSocket ipv4_{AF_INET, interface_, worker_.counters};
    SendingSocket ipv6_{AF_INET6, interface_, worker_.counters};
    ibv_gid only_ipv4_{};  // A packet for any other then fails its ICRC.
    std::uint32_t own_drops_ = drops_of(port_.own_socket());

    ZeroedArray<std::byte> buffers_{bursts_in_call * longest_datagram};
    std::array<Letter, bursts_in_call> letters_{};
    std::array<mmsghdr, bursts_in_call> messages_{};
    std::size_t used_ = bursts_in_call;  // Entries that must be set up again.
    bool reading_ = false;
    bool has_peeked_ = false;

    Alarm alarm_;
    Watch common_watch_;
    Watch own_watch_;
    std::unique_ptr<Mailbox> mailbox_;
    std::map<GidKey, WatchedSocket> groups_;
    std::optional<Knocker> knocker_;
};

}  // namespace

SeatedMedium open_udp_medium(Worker& worker) {
    try {
        SharedPort::Seat seat = SharedPort::take_seat(worker.core.settings);
        std::vector<std::unique_ptr<Medium>> media;
        while (media.size() < seat.doors.size())
            media.push_back(std::make_unique<UdpMedium>(worker, static_cast<std::uint8_t>(media.size()), seat));
        return {media.size() == 1 ? std::move(media.front()) : join_rails(worker.core.devices, std::move(media)),
                seat.number};
    } catch (const Refusal& refusal) {
        complain(refusal.what());  // No errno could tell the user what to do.
        throw;
    }
}

}  // namespace anyverbs::nic::roce
