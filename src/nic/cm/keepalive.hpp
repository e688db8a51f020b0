// Finds the processes of other hosts that have gone without a disconnection. A kernel sends one for a process that is
// killed, and we have none. Silence proves nothing, so a connection ends only when its host says that it is gone.
//
// A probe is an MRA, which means nothing to an established connection, with the peer's id as its transaction. The
// answer is another MRA, or a DREQ. If the process does not answer, any process of its host is asked, and so is the
// host itself, in case it has none left.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "nic/base/timers.hpp"
#include "nic/cm/wire_agent.hpp"
#include "nic/cm/wire_peer.hpp"

namespace anyverbs::nic::cm {

class Keepalive {
public:
    // By the numbers of their connections.
    using Peers = std::map<std::uint32_t, std::shared_ptr<WirePeer>>;

    Keepalive(WireAgent& agent, const Peers& peers)
        : agent_(agent), peers_(peers), timer_(agent.core.control.timers, [this] { probe_all(); }) {}

    // Once `peers` has an entry.
    void start() noexcept;
    void forget() noexcept { processes_.clear(); }
    // After the peer has been given a DREQ.
    void on_disconnected(const WirePeer& peer) noexcept;
    void on_port_closed(const ibv_gid& host);

private:
    void probe_all();

    WireAgent& agent_;
    const Peers& peers_;
    // The connections of the last round by host and seat, oldest first: a later process may have taken the seat.
    std::map<std::pair<GidKey, std::uint32_t>, std::deque<std::weak_ptr<WirePeer>>> processes_;
    Timer timer_;
};

// The connection that a probe asks about. Nothing if it is no probe.
std::optional<std::uint32_t> probed_connection(const Mad& mad) noexcept;
void answer_probe(const WireAgent& agent, const roce::Addresses& ends, const Mad& probe, bool is_connected) noexcept;

}  // namespace anyverbs::nic::cm
