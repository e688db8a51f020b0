// The RoCEv2 link: checks what arrives, finds the connection that it is for, and keeps the connections' time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <utility>

#include "nic/links/roce/datagram_route.hpp"
#include "nic/links/roce/medium.hpp"
#include "nic/links/roce/outbox.hpp"
#include "nic/links/roce/rx_connection.hpp"
#include "nic/links/roce/tx_connection.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::roce {

// Whoever has registered for QP 1. `bytes` is a whole packet, for passing it on.
class ManagementAgent {
public:
    virtual void take(const Addresses& addresses, const Packet& packet, std::span<const std::byte> bytes,
                      bool forwarded) = 0;
    // False unless the packet is a connection request, and some process listens for it.
    virtual bool pass_to_listener(const Addresses& addresses, std::span<const std::byte> bytes) noexcept = 0;
    virtual void on_port_closed(const ibv_gid& host) = 0;
    virtual void say_goodbye() noexcept = 0;

protected:
    ~ManagementAgent() = default;
};

class RoceLink final : public Link, private Medium::Client {
public:
    RoceLink(Worker& worker, ManagementAgent& agent, std::unique_ptr<Medium> medium, std::uint32_t seat);

    Route* route(const QpContext& owner, const Path& path, std::uint32_t destination_qpn) noexcept override;
    void flush() noexcept override;
    [[nodiscard]] int last_send_error() const noexcept override { return medium_->last_send_error(); }
    bool progress(PollMode mode) noexcept override;
    void set_polled(bool polled) noexcept override;
    bool recall(std::uint32_t qpn, std::uint64_t since_ns) noexcept override;
    void release_receives(std::uint32_t qpn) noexcept override;
    void forget_peer(std::uint32_t qpn) noexcept override;
    void join(const ibv_gid& group) override;
    void leave(const ibv_gid& group) noexcept override;
    void say_goodbye() noexcept override;

    // For the connection manager.
    [[nodiscard]] std::uint32_t seat() const noexcept { return seat_; }
    [[nodiscard]] Medium& medium() const noexcept { return *medium_; }
    void send_management(const Addresses& addresses, std::span<const std::byte> datagram) noexcept;

private:
    // Our queue pair, then for a session the peer's host and its queue pair or session. The rest is zero.
    using Name = std::tuple<std::uint32_t, GidKey, std::uint64_t>;

    void on_burst(const Burst& burst) noexcept override;
    void on_forwarded(const Addresses& addresses, std::span<const std::byte> bytes) noexcept override;
    void on_alarm() noexcept override;
    void on_port_closed(const ibv_gid& host) override;

    void turn_away(const Burst& burst, std::span<const std::byte> bytes) noexcept;
    void dispatch(const Addresses& addresses, std::span<const std::byte> bytes, bool forwarded,
                  std::uint64_t age_ns) noexcept;
    void take_response(const Addresses& addresses, const Packet& packet) noexcept;
    void take_connected(const Addresses& addresses, const Packet& packet);
    void take_in_session(const Addresses& addresses, const Packet& packet);
    void give_to(RxConnection& rx, const Addresses& addresses, const Packet& packet, ResponderRecord& record) noexcept;
    bool send_owed() noexcept;
    void ensure_alarm(std::uint64_t time) noexcept;
    void put_off_alarm(std::uint64_t now) noexcept;
    void check_deadlines(std::uint64_t now) noexcept;
    void sweep(std::uint64_t now) noexcept;
    void choose_reader(std::uint64_t now) noexcept;

    Worker& worker_;
    ManagementAgent& agent_;
    std::unique_ptr<Medium> medium_;
    std::uint32_t seat_;
    Outbox outbox_{*medium_, worker_.counters};
    DatagramRoute datagrams_{outbox_};
    DatagramAssembly assembly_;
    IntrusiveList<TxConnection> eager_;
    IntrusiveList<TxConnection::Outstanding> outstanding_;  // And some that have become idle.
    IntrusiveList<RxConnection> owing_;
    std::map<std::pair<GidKey, std::uint32_t>, std::shared_ptr<RemoteProcess>> processes_;  // By host and seat.
    std::map<Name, TxConnection> tx_connections_;
    std::map<Name, RxConnection> rx_connections_;
    std::map<GidKey, std::uint32_t> groups_;
    std::uint32_t sessions_ = 0;
    std::uint32_t management_psn_ = 0;

    std::uint64_t due_ns_ = UINT64_MAX;  // No deadline is sooner.
    std::uint64_t alarm_ns_ = UINT64_MAX;
    std::uint64_t put_off_ns_ = 0;
    std::uint64_t sweep_ns_ = 0;
    bool in_receive_ = false;
    bool polled_ = false;
    std::uint64_t heard_ns_ = 0;
    std::uint64_t busy_until_ns_ = 0;       // Until then, the program's polls read the socket.
    std::uint64_t one_sided_until_ns_ = 0;  // Until then, the NIC thread does too.
};

}  // namespace anyverbs::nic::roce
