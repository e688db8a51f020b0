// Connection management between hosts, by the standard messages on QP 1.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "nic/cm/keepalive.hpp"
#include "nic/cm/wire_agent.hpp"

namespace anyverbs::nic::cm {

// It leaves ports, and the peers of this host, to `local`.
class WireTransport final : public Transport {
public:
    WireTransport(std::unique_ptr<Transport> local, WireAgent& agent, Receiver& receiver);
    ~WireTransport() override;

    std::unique_ptr<Binding> bind(const Service& service, PortUse use, bool ipv6_only) override;
    Contact reach(const Service& service, const Peer* outdated) override;
    void drop_peers() noexcept override;

    void take_request(const roce::Addresses& ends, const Mad& mad);
    // False if it is for no connection of ours.
    bool take_answer(const roce::Addresses& ends, const Mad& mad);
    [[nodiscard]] bool is_connected(std::uint32_t number, const ibv_gid& host) const noexcept;
    void on_port_closed(const ibv_gid& host) { keepalive_.on_port_closed(host); }
    void disconnect_all() noexcept;

private:
    std::shared_ptr<WirePeer> add_peer(const ibv_gid& host);
    void sweep();

    std::unique_ptr<Transport> local_;
    WireAgent& agent_;
    Receiver& receiver_;
    Keepalive::Peers peers_;
    Keepalive keepalive_{agent_, peers_};
    std::map<std::pair<GidKey, std::uint32_t>, std::weak_ptr<WirePeer>> by_requester_;
    std::vector<std::weak_ptr<WirePeer>> half_open_;  // And some that are no longer.
    Timer sweep_;
};

}  // namespace anyverbs::nic::cm
