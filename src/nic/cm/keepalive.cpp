#include "nic/cm/keepalive.hpp"

#include <algorithm>
#include <vector>

#include "nic/links/roce/roce_link.hpp"
#include "nic/links/roce/steering.hpp"

namespace anyverbs::nic::cm {
namespace {

constexpr std::uint64_t shortest_round_ns = 1'000'000'000;
constexpr std::uint64_t time_for_each_process_ns = 4'000'000;  // A large job must not flood its hosts.

std::pair<GidKey, std::uint32_t> process_of(const WirePeer& peer) noexcept {
    return {key_of(peer.host()), roce::seat_of(peer.remote_number())};
}

// One that names no receiver goes to the common seat.
void probe(const WireAgent& agent, WirePeer& peer, bool through_any_process) noexcept {
    ++peer.unanswered_probes;
    agent.transmit(peer.ends(), {.message = {.kind = MessageKind::receipt,
                                             .sender = peer.number(),
                                             .receiver = through_any_process ? 0 : peer.remote_number()},
                                 .transaction = peer.remote_number(),
                                 .about = Mad::About::other});
}

}  // namespace

void Keepalive::start() noexcept {
    if (!timer_.running()) timer_.start(std::max(shortest_round_ns, processes_.size() * time_for_each_process_ns));
}

void Keepalive::probe_all() {
    processes_.clear();
    if (peers_.empty() || agent_.link() == nullptr) return;
    std::vector<std::shared_ptr<WirePeer>> connected;
    for (const auto& [number, peer] : peers_) {
        if (peer->can_be_probed()) connected.push_back(peer);
    }
    std::ranges::sort(connected, {}, &WirePeer::birth_ns);
    std::optional<GidKey> last_knocked;
    for (const auto& peer : connected) processes_[process_of(*peer)].push_back(peer);
    for (const auto& [process, connections] : processes_) {
        WirePeer& oldest = *connections.front().lock();
        const bool is_silent = oldest.unanswered_probes != 0;
        // First, since Linux may refuse only one datagram a second aloud.
        if (is_silent && std::exchange(last_knocked, process.first) != process.first)
            agent_.link()->medium().knock(oldest.host());
        probe(agent_, oldest, is_silent);
    }
    start();
}

// The process's other connections are probably gone too. Each answer lets two more be asked about.
void Keepalive::on_disconnected(const WirePeer& peer) noexcept {
    const auto process = processes_.find(process_of(peer));
    if (peer.unanswered_probes == 0 || process == processes_.end()) return;
    auto& connections = process->second;
    for (int left = 2; left != 0 && !connections.empty(); connections.pop_front()) {
        const auto next = connections.front().lock();
        if (!next || !next->can_be_probed()) continue;
        probe(agent_, *next, true);
        --left;
    }
}

void Keepalive::on_port_closed(const ibv_gid& host) {
    const auto first = processes_.lower_bound({key_of(host), 0});
    for (auto process = first; process != processes_.end() && process->first.first == key_of(host); ++process) {
        for (const auto& connection : std::exchange(process->second, {})) {
            if (const auto peer = connection.lock(); peer && peer->can_be_probed()) peer->lose();
        }
    }
}

std::optional<std::uint32_t> probed_connection(const Mad& mad) noexcept {
    if (mad.message.kind != MessageKind::receipt || mad.about != Mad::About::other) return std::nullopt;
    return static_cast<std::uint32_t>(mad.transaction);
}

void answer_probe(const WireAgent& agent, const roce::Addresses& ends, const Mad& probe, bool is_connected) noexcept {
    agent.transmit(ends, {.message = {.kind = is_connected ? MessageKind::receipt : MessageKind::disconnect_request,
                                      .sender = *probed_connection(probe),
                                      .receiver = probe.message.sender},
                          .transaction = probe.transaction,
                          .about = Mad::About::reply});
}

}  // namespace anyverbs::nic::cm
