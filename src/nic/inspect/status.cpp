#include "nic/inspect/status.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <tuple>
#include <vector>

#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/objects/registry.hpp"
#include "nic/protocol/causes.hpp"
#include "settings/status_record.hpp"

namespace anyverbs::nic {
namespace {

using settings::ProcessStatus;
using settings::QueuePairStatus;
using settings::QueueStatus;

constexpr std::uint64_t pause_ns = 200'000'000;

constexpr std::array type_names{"RC", "UC", "UD", "XRC-SEND", "XRC-RECV", "DCI", "DCT", "SRD", "RAW", "RSS"};
static_assert(type_names.size() == static_cast<std::size_t>(QpKind::rss) + 1);

template <std::size_t Size>
void set_text(std::array<char, Size>& field, const char* text) noexcept {
    if (text != nullptr) std::memcpy(field.data(), text, strnlen(text, Size));
}

QueueStatus fill_of(ibv_cq* completions) noexcept {
    if (completions == nullptr) return {};
    CompletionQueue::from(completions).finish_purges();
    return {CompletionQueue::from(completions).unpolled(), static_cast<std::uint32_t>(completions->cqe)};
}

std::optional<Place> simulated_destination(const QueuePair& pair) noexcept {
    if (!pair.device().host()) return std::nullopt;
    const std::optional<Place> place = place_of(pair.path().destination_gid);
    return place ? place : place_of_lid(pair.path().destination_lid);
}

// Work from a ring holds no slot of the library's.
std::uint32_t unfinished_in(const QueuePair& pair) noexcept {
    std::uint32_t count = pair.send_queue().held();
    if (pair.rings() != nullptr)
        pair.requester().for_each_unfinished(
            [&](const Work& work, std::uint32_t) { count += work.is(Work::from_ring) ? 1 : 0; });
    return count;
}

QueuePairStatus status_of(QueuePair& pair) {
    const Traffic& traffic = pair.traffic();
    const ResponderRecord& record = pair.record();  // Another process may have changed an XRC target.
    const std::uint8_t state = std::min<std::uint8_t>(record.state, IBV_QPS_ERR);
    const VisitRecord& visits = pair.core().queues.visit_record(pair.number());
    QueuePairStatus status{
        .traffic = {traffic.requests, traffic.request_bytes, traffic.receives, traffic.receive_bytes,
                    traffic.served + visits.requests, traffic.served_bytes + visits.bytes, traffic.retries,
                    traffic.errors},
        .sends = {unfinished_in(pair), pair.attributes().cap.max_send_wr != 0 ? pair.attributes().cap.max_send_wr
                                                                              : pair.options().send_blocks},
        .receives = {pair.receives().waiting(), pair.receives().depth()},
        .send_completions = fill_of(pair.verbs()->send_cq),
        .receive_completions = fill_of(pair.verbs()->recv_cq),
        .number = pair.number(),
        .shares_receives = static_cast<std::uint16_t>(pair.shared_queue() != nullptr)};
    set_text(status.device, pair.device().name);
    set_text(status.type, type_names[static_cast<std::size_t>(pair.qp_kind())]);
    set_text(status.state, name_of(static_cast<ibv_qp_state>(state)));
    if (pair.qp_kind() == QpKind::rss) {
        std::tie(status.receives.used, status.receives.size) = pair.frame_target()->fill();
        status.state = {'-'};
    }
    if (is_addressed(pair.transport()) || pair.transport() == TransportType::raw || state < IBV_QPS_RTR) return status;

    status.peer = pair.attributes().dest_qp_num & low_24_bits;
    if (pair.path().destination == wire_port) {
        std::memcpy(status.peer_host.data(), &pair.path().destination_gid, status.peer_host.size());
        if (const auto place = simulated_destination(pair)) {
            status.peer_simulated_host = place->host + 1;
            status.peer_node = node_of(status.peer);
        }
    } else if (pair.path().destination != no_port) {
        status.peer_node = node_of(status.peer);
    }
    return status;
}

// A file, since a socket would not take thousands of queue pairs at once, and we wait for no reader.
Descriptor take_snapshot(const Registry& registry, const CountReporter& reporter) {
    const Exclusive all(registry.core);
    const Counters counters = registry.core.counters.sum();
    const settings::Flow requests = counters.requests();
    const settings::Flow receives = counters.receives();
    const settings::Flow served = counters.served();
    ProcessStatus process{.time_ns = now_ns(),
                          .traffic = {requests.messages, requests.bytes, receives.messages, receives.bytes,
                                      served.messages, served.bytes, 0, counters.errors},
                          .resent_packets = counters.wire.resent,
                          .ports = registry.core.counters.shared().ports,
                          .collector = reporter.keeper_of_ports()};
    set_text(process.program, program_invocation_short_name);
    std::vector<QueuePairStatus> pairs;
    registry.for_each_queue_pair([&](QueuePair& pair) {
        if (registry.core.queues.find_qp(pair.number()) != &pair) return;  // Inherited, or a further handle.
        process.traffic.retries += pairs.emplace_back(status_of(pair)).traffic.retries;
    });
    const std::size_t pairs_length = pairs.size() * sizeof(QueuePairStatus);
    Descriptor file = make_memory_file("anyverbs-status", sizeof process + pairs_length);
    write_bytes(file.get(), &process, sizeof process);
    write_bytes(file.get(), pairs.data(), pairs_length);
    return file;
}

}  // namespace

StatusServer::StatusServer(Registry& registry, const CountReporter& reporter)
    : registry_(registry), reporter_(reporter), pause_(registry.core.control.timers, [this] { listen(); }) {
    listen();
}

// The last owner of our node may still be closing its descriptors.
void StatusServer::listen() {
    if (!listener_) {
        listener_ = Rendezvous(registry_.core.settings.site())
                        .claim(fmt::format("{}{}", settings::status_folder, registry_.core.queues.node()));
    }
    if (!listener_) return pause_.start(pause_ns);
    watch_.emplace(registry_.core.reactor, listener_.get(), [this] { answer(); });
}

// Being watched is none of the program's business, so a failure is silent: `top` shows that no answer came.
void StatusServer::answer() {
    try {
        if (const Descriptor watcher = Rendezvous::accept(listener_)) {
            registry_.core.topology.note_news();  // That is how `anyverbs fault` tells of one that it has made.
            send_message(watcher, &settings::status_format, sizeof settings::status_format,
                         {take_snapshot(registry_, reporter_).get()});
        }
    } catch (const std::exception&) {
        watch_.reset();  // A watcher that stays in the backlog would keep this thread spinning.
        pause_.start(pause_ns);
    }
}

}  // namespace anyverbs::nic
