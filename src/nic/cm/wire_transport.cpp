#include "nic/cm/wire_transport.hpp"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "nic/cm/keepalive.hpp"
#include "nic/cm/local_ports.hpp"
#include "nic/cm/route.hpp"
#include "nic/cm/wire_peer.hpp"
#include "nic/links/roce/roce_link.hpp"
#include "nic/links/roce/steering.hpp"

namespace anyverbs::nic::cm {
namespace {

constexpr std::size_t most_half_open = 1024;
constexpr std::size_t most_peers = 131072;
// A connection that has ended is remembered for two of these, to answer duplicates.
constexpr std::uint64_t sweep_interval_ns = 10'000'000'000;

// A listener also has a mailbox, for the requests that other processes of this host read.
class WireBinding final : public Binding {
public:
    WireBinding(WireAgent& agent, std::unique_ptr<Binding> local, const Service& service)
        : agent_(agent), local_(std::move(local)), service_(service) {}

    [[nodiscard]] std::uint16_t port() const noexcept override { return local_->port(); }
    void turn_outgoing() noexcept override { local_->turn_outgoing(); }
    void listen(bool ipv6_only) override {
        local_->listen(ipv6_only);
        for (const std::string& name : port_names({service_.space, service_.address.with_port(port())}, ipv6_only))
            mailboxes_.push_back(agent_.link()->medium().open_mailbox(name));
    }

private:
    WireAgent& agent_;
    std::unique_ptr<Binding> local_;
    Service service_;
    std::vector<std::unique_ptr<roce::Medium::Mailbox>> mailboxes_;
};

}  // namespace

WireTransport::WireTransport(std::unique_ptr<Transport> local, WireAgent& agent, Receiver& receiver)
    : local_(std::move(local)),
      agent_(agent),
      receiver_(receiver),
      sweep_(agent.core.control.timers, [this] { sweep(); }) {
    agent.transport = this;
}

WireTransport::~WireTransport() {
    if (agent_.transport == this) agent_.transport = nullptr;
}

std::unique_ptr<Binding> WireTransport::bind(const Service& service, PortUse use, bool ipv6_only) {
    return std::make_unique<WireBinding>(agent_, local_->bind(service, use, ipv6_only), service);
}

Contact WireTransport::reach(const Service& service, const Peer* outdated) {
    if (service.address.is_local()) return local_->reach(service, outdated);
    return {add_peer(service.address.as_gid()), false};
}

void WireTransport::drop_peers() noexcept {
    local_->drop_peers();
    for (const auto& [number, peer] : peers_) peer->abandon();
    peers_.clear();
    keepalive_.forget();
    by_requester_.clear();
    half_open_.clear();
}

void WireTransport::take_request(const roce::Addresses& ends, const Mad& mad) {
    const std::pair name(key_of(ends.remote), mad.message.sender);
    auto peer = by_requester_.contains(name) ? by_requester_[name].lock() : nullptr;
    if (!peer) {
        if (half_open_.size() >= most_half_open)
            std::erase_if(half_open_,
                          [](const auto& other) { return other.expired() || !other.lock()->is_half_open(); });
        if (half_open_.size() >= most_half_open || peers_.size() >= most_peers)
            return void(++agent_.core.workers.first().counters.wire.overload);
        by_requester_[name] = half_open_.emplace_back(peer = add_peer(ends.remote));
    }
    peer->take(ends, mad);
}

bool WireTransport::take_answer(const roce::Addresses& ends, const Mad& mad) {
    const Message& message = mad.message;
    std::shared_ptr<WirePeer> peer;
    if (const auto found = peers_.find(message.receiver); found != peers_.end()) {
        peer = found->second;
    } else if (const auto asked = by_requester_.find({key_of(ends.remote), message.sender});
               asked != by_requester_.end() && message.receiver == 0) {
        peer = asked->second.lock();
    }
    if (!peer || !same_gid(peer->host(), ends.remote)) return false;
    peer->take(ends, mad);
    if (message.kind == MessageKind::disconnect_request) keepalive_.on_disconnected(*peer);
    return true;
}

bool WireTransport::is_connected(std::uint32_t number, const ibv_gid& host) const noexcept {
    const auto found = peers_.find(number);
    return found != peers_.end() && same_gid(found->second->host(), host) && !found->second->is_finished();
}

void WireTransport::disconnect_all() noexcept {
    for (const auto& [number, peer] : peers_) peer->disconnect();
}

// Its number is hard to guess, and leads answers to this process.
std::shared_ptr<WirePeer> WireTransport::add_peer(const ibv_gid& host) {
    std::uint32_t number = 0;
    do {
        number = (static_cast<std::uint32_t>(random_bits()) & ~number_at(roce::seats - 1)) |
                 number_at(agent_.link()->seat());
    } while (peers_.contains(number));
    if (!sweep_.running()) sweep_.start(sweep_interval_ns);
    keepalive_.start();
    return peers_.emplace(number, std::make_shared<WirePeer>(agent_, receiver_, number, host)).first->second;
}

void WireTransport::sweep() {
    std::erase_if(peers_, [](const auto& entry) {
        return entry.second.use_count() == 1 && !entry.second->awaits_answer() && ++entry.second->idle_sweeps > 2;
    });
    std::erase_if(by_requester_, [](const auto& entry) { return entry.second.expired(); });
    if (!peers_.empty()) sweep_.start(sweep_interval_ns);
}

}  // namespace anyverbs::nic::cm
