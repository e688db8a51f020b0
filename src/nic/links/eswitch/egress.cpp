#include "nic/links/eswitch/egress.hpp"

#include <algorithm>
#include <cstring>

#include "nic/ethernet/offloads.hpp"
#include "nic/transport/frame_losses.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic::eswitch {
namespace {

using settings::Topology;

// As a switch does, give up on a receiver that takes nothing, so that it cannot hold up frames to others for ever.
constexpr std::uint64_t patience_ns = 500'000'000;
constexpr std::uint64_t retry_ns = 100'000;
constexpr std::uint64_t retry_while_polled_ns = 1'000'000;
constexpr std::size_t usual_hits = 64;

}  // namespace

Egress::Egress(Worker& worker, Peers& peers)
    : worker_(worker),
      peers_(peers),
      host_(Topology::row_of(worker.core.settings.host)),
      retry_(worker.timers, [this] { worker_.runnable.take(waiting_); }) {
    hits_.reserve(usual_hits);
}

SendStatus Egress::transmit(Transfer& transfer) noexcept {
    const Request& request = transfer.request;
    const QpContext& owner = *worker_.core.queues.find_qp(qpn_of(request.source));
    const Offloads offloads = Offloads::in(request.immediate);
    SendStatus status = SendStatus::when_roomy;
    may_wait_ = !transfer.is_duplicate;
    try {
        peers_.refresh();
        status = rarely(offloads.mss != 0)
                     ? send_segments(owner, transfer, offloads)
                     : send(owner, transfer.local, offloads.header_length + request.length, request, 0);
    } catch (const std::exception& error) {
        complain(error.what());
    }
    return rarely(status == SendStatus::when_roomy) ? hold(transfer.sender) : status;
}

// Lowers the request's length to what has gone, if it must wait in the middle.
SendStatus Egress::send_segments(const QpContext& owner, Transfer& transfer, Offloads offloads) {
    Request& request = transfer.request;
    std::uint32_t done = 0;
    do {
        const std::uint32_t length = std::min<std::uint32_t>(offloads.mss, request.length - done);
        IoVector bytes;
        if (!transfer.sender.find_memory(transfer.cookie(), done, length, bytes)) return SendStatus::faulted;
        const SendStatus status = send(owner, bytes, offloads.header_length + length, request, request.offset + done);
        if (status != SendStatus::finished && done == 0) return status;
        if (status != SendStatus::finished) break;
        done += length;
    } while (done != request.length);
    request.length = done;
    return SendStatus::finished;
}

inline SendStatus Egress::send(const QpContext& owner, const IoVector& bytes, std::uint32_t length,
                               const Request& request, std::uint32_t offset) {
    const Device& device = owner.device();
    const auto lose = [&](FrameLoss loss) {
        explain_loss(owner, loss, {frame_.data(), length});
        return SendStatus::finished;
    };
    if (!bytes.gather(frame_.data(), std::min(length, ethernet::longest_frame))) return SendStatus::faulted;
    if (rarely(length > ethernet::longest_frame_for(device.ethernet_mtu()))) return lose(FrameLoss::too_long);
    if (rarely(device.has_lost_carrier())) return lose(FrameLoss::port_down);

    const Offloads offloads = Offloads::in(request.immediate);
    std::span frame(frame_.data(), length);
    if (rarely(offloads.is_tso()))
        ethernet::make_segment(frame, offset, offloads.mss, offset + length - offloads.header_length == request.total);
    if (rarely(length < ethernet::shortest_frame)) {
        frame = {frame_.data(), ethernet::shortest_frame};
        std::ranges::fill(frame.subspan(length), std::byte{0});
    }
    const ethernet::Headers headers(frame);
    match(device, headers.key);
    const bool had_match = !hits_.empty();
    if (rarely(hits_.size() > 1)) keep_winners();
    const bool has_way = !device.host() || cross_network(device);
    // It goes to all of them or, for now, to none.
    if (std::ranges::any_of(hits_, [this](const Hit& hit) { return must_wait_for(hit); }))
        return SendStatus::when_roomy;

    if (offloads.network_checksum || offloads.transport_checksum) ethernet::fill_checksums(frame, headers, offloads);
    if (rarely(worker_.hooks != nullptr)) worker_.hooks->on_frame(frame);
    for (const Hit& hit : hits_) write(owner, hit, frame);
    return !had_match ? lose(FrameLoss::no_rule) : !has_way ? lose(FrameLoss::cut_off) : SendStatus::finished;
}

// The switch knows where each port's own MAC is, and floods any other. The sender's port gets back only multicast and
// what is sent to itself, and its sniffer sees a frame once, as it leaves.
inline void Egress::match(const Device& from, const MatchKey& key) {
    const Mac& destination = key.outer.destination_mac;
    const std::uint32_t source = host_ << 8 | position_of(from.port());
    const std::optional<std::uint32_t> only = [&]() -> std::optional<std::uint32_t> {
        if (destination == from.mac()) return source;
        const auto port = port_with(destination);
        return port ? std::optional(Topology::row_of(port->first) << 8 | port->second) : std::nullopt;
    }();
    const auto is_reached = [&](const RuleGroup& group, std::uint32_t port) {
        if (group.is_egress) return port == source;
        if (port == source && group.stage == ethernet::sniffer_stage) return false;
        return only ? port == *only : port != source || ethernet::is_multicast(destination);
    };

    hits_.clear();
    for (Peer& peer : peers_) {
        const RuleTable& table = peer.rules();
        const auto visit = [&](const RuleGroup& group, std::uint32_t index) {
            const std::uint32_t port = peer.host << 8 | group.rail;
            const std::uint32_t slot = is_reached(group, port) ? table.find(index, key) : 0;
            if (slot == 0) return;
            const std::uint64_t table_rank = group.is_egress ? 0 : port + 1;
            hits_.push_back({.rank = table_rank << 40 | std::uint64_t{group.stage} << 32 | group.serial,
                             .digest = group.digest,
                             .peer = &peer,
                             .slot = slot,
                             .serial = table.entries[slot].serial,
                             .rail = group.rail,
                             .stage = group.stage,
                             .is_egress = group.is_egress,
                             .drops = table.entries[slot].drops});
        };
        for (const std::size_t before = hits_.size(); rarely(!table.read(visit));) hits_.resize(before);
    }
}

// In each stage the oldest mask wins, for all the processes that have it. After a trap only a sniffer sees the frame.
void Egress::keep_winners() noexcept {
    std::ranges::sort(hits_, {}, &Hit::rank);
    std::optional<Hit> winner;
    bool is_trapped = false;
    bool is_sent = true;
    auto kept = hits_.begin();
    for (const Hit& hit : hits_) {
        const bool shares_stage = winner && winner->rank >> 32 == hit.rank >> 32;
        if (winner && winner->rank >> 40 != hit.rank >> 40) is_trapped = false;
        if (shares_stage ? hit.digest != winner->digest
                         : !is_sent || (is_trapped && hit.stage != ethernet::sniffer_stage))
            continue;
        winner = hit;
        is_trapped |= hit.drops || ethernet::traps(hit.stage);
        is_sent &= !(hit.is_egress && hit.drops);
        *kept++ = hit;
    }
    hits_.erase(kept, hits_.end());
}

bool Egress::cross_network(const Device& from) noexcept {
    const Place near{*from.host(), position_of(from.port())};
    for (Hit& hit : hits_) {
        if (hit.peer->host == host_) continue;
        const settings::Crossing crossing =
            worker_.core.topology.cross(near, {static_cast<std::uint8_t>(hit.peer->host), hit.rail});
        hit.delay_ns = crossing.latency_ns;
        if (crossing.stopped_by != nullptr) hit.peer = nullptr;
    }
    return std::erase_if(hits_, [](const Hit& hit) { return hit.peer == nullptr; }) == 0 || !hits_.empty();
}

// A long cable holds more frames than the window.
inline bool Egress::must_wait_for(const Hit& hit) noexcept {
    Peer& peer = *hit.peer;
    if (!rarely(!peer.ring.is_within(window))) return false;
    if (may_wait_ && (hit.delay_ns == 0 || !peer.ring.is_within(UINT32_MAX))) {
        const std::uint64_t now = now_ns();
        if (peer.awaited_since_ns == 0 || peer.awaited_at != peer.ring.frames_read()) {
            peer.awaited_since_ns = now;
            peer.awaited_at = peer.ring.frames_read();
        }
        if (now - peer.awaited_since_ns < patience_ns + hit.delay_ns) return true;
    }
    peer.station.is_past_window = true;
    return false;
}

inline void Egress::write(const QpContext& owner, const Hit& hit, std::span<const std::byte> frame) noexcept {
    Peer& peer = *hit.peer;
    const FrameRecord record{.length = static_cast<std::uint32_t>(frame.size()),
                             .slot = hit.slot,
                             .serial = hit.serial,
                             .due_ns = rarely(hit.delay_ns != 0) ? now_ns() + hit.delay_ns : 0,
                             .domain = !peer.socket && !hit.is_egress ? owner.transport_domain() : nullptr};
    if (peer.ring.write(record, frame)) return peers_.wake(peer);
    ++worker_.counters.wire.overload;
    explain_loss(owner, FrameLoss::receiver_stalled, frame);
}

SendStatus Egress::hold(Sender& sender) noexcept {
    waiting_.push_back(sender);
    if (!retry_.running()) retry_.start(worker_.poll_state() == PollState::polled ? retry_while_polled_ns : retry_ns);
    return SendStatus::when_roomy;
}

// Waiting for half the window keeps the two ends from running in lockstep.
void Egress::resume_if_roomy() noexcept {
    for (Peer& peer : peers_) {
        if (peer.awaited_since_ns == 0 || !peer.ring.is_within(window / 2)) continue;
        peer.awaited_since_ns = 0;
        worker_.runnable.take(waiting_);
    }
}

}  // namespace anyverbs::nic::eswitch
