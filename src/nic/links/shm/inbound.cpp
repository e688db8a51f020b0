#include "nic/links/shm/inbound.hpp"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/links/shm/shm_link.hpp"
#include "nic/transport/responder.hpp"
#include "nic/transport/send_run.hpp"

namespace anyverbs::nic::shm {
namespace {

// How much one round takes in. The requester hears of it only at the end.
constexpr std::uint32_t requests_in_round = 32;
constexpr std::uint32_t bytes_in_round = 16 * 1024;

constexpr std::size_t always_polled = 4;  // So few channels cost a poll less than announcing an arrival would.
constexpr std::uint32_t head_start_ns = 500;
constexpr std::uint32_t prefetch_distance = 2;  // In slots. Further ahead, the requester may not have written them yet.

}  // namespace

Inbound::Inbound(ShmLink& link, PeerProcess& peer, std::shared_ptr<ChannelMapping> mapping, std::uint32_t node,
                 std::uint32_t their_worker)
    : channel_(mapping->channel()),
      worker_(link.worker()),
      consumed_(channel_.consumed),
      tag_(Channel::tag(node, their_worker)),
      node_(node),
      end_(peer, channel_.responder, channel_.requester),
      link_(link),
      mapping_(std::move(mapping)) {
    link.enrol(*this);
    end_.face(their_worker);
    end_.report_each_notice(false);
    channel_.attached = true;
    after_proxy();
}

Inbound::~Inbound() { link_.dismiss(*this); }

// In two steps, since a requester makes no fence between its request and its look at the mark.
void Inbound::rest() noexcept {
    if (link_.inbounds().size() <= always_polled || !channel_.requester.has_directory || shared_copy_.was_late())
        return;
    if (!channel_.dormant.exchange(true)) {
        dormant_since_ns_ = now_ns();
    } else if (now_ns() - dormant_since_ns_ > longest_buffered_store_ns && !has_request()) {
        link_.inbounds().remove(*this);
    }
}

// A proxy that still has the channel announces an arrival when it lets go.
void Inbound::after_proxy() noexcept {
    if (channel_.has_proxy) {
        channel_.dormant = true;
        if (channel_.has_proxy) return link_.inbounds().remove(*this);
    }
    consumed_ = channel_.consumed;
}

// The slot that a proxy was killed in may have taken effect, and must not do so twice.
void Inbound::drain() noexcept {
    consumed_ = channel_.consumed + (channel_.has_proxy.exchange(false) ? 1 : 0);
    while (progress(PollMode::thorough)) {
    }
}

void Inbound::wake_up() noexcept {
    if (channel_.has_proxy) return;
    if (place == inactive) consumed_ = channel_.consumed;  // A proxy may have been at work.
    if (!has_request() && channel_.requester.job.stage != CopyStage::offered) return;
    channel_.dormant = false;
    idle_looks_ = 1;
    link_.inbounds().add(*this);
}

bool Inbound::revoke(const Revoked& revoked) noexcept {
    return shared_copy_.has_let_go(revoked) &&
           end_.has_let_go(revoked, [&](std::uint64_t hazard) { return Hazard::concerns(hazard, revoked); });
}

inline std::byte* Inbound::payload_of(Slot& slot) noexcept {
    if (slot.carriage != Carriage::in_data) return slot.bytes.data();
    if (rarely(slot.data_offset + slot.request.length > open_size_)) {
        mapping_->widen();
        open_size_ = Channel::data_size;
    }
    return &channel_.data[slot.data_offset];
}

inline bool Inbound::serve_fast(const Slot& slot, const std::byte* bytes) const noexcept {
    const Request& head = slot.request;
    if (!rarely(head.transport != TransportType::rc)) return Responder::serve_fast(worker_, head, bytes);
    return is_addressed(head.transport) &&
           (head.transport != TransportType::dc || !channel_.initiators.is_broken(head.source)) &&
           Responder::serve_addressed_fast(worker_, head, slot.addressed.access_key, bytes);
}

// Before the program can see a completion, since it may then exit.
inline void Inbound::acknowledge() noexcept {
    channel_.consumed.store(consumed_, std::memory_order_release);  // Pairs with the acquire in Outbound::attend().
    end_delivery(*worker_.record);
    end_.notify();
}

bool Inbound::yield_to_proxy() noexcept {
    end_delivery(*worker_.record);
    return replay_proxy_log(worker_, false) || !has_active_proxy(worker_);
}

bool Inbound::serve() noexcept {
    if (!begin_delivery(*worker_.record, tag_)) return yield_to_proxy();
    const std::uint32_t first = consumed_;
    // A request that has only just come is probably alone, and finding that out can cost as much as fetching it did.
    const bool in_stream = next_slot().in_stream;
    const std::uint32_t limit = std::exchange(idle_looks_, 0) != 0 && !in_stream ? 1 : requests_in_round;
    std::uint32_t bytes = 0;

    // A steady stream has filled at least half as many slots as last time.
    for (std::uint32_t ahead = 1; in_stream && ahead < last_round_ / 2; ++ahead)
        __builtin_prefetch(&channel_.slot(first + ahead));
    do {
        Slot& slot = next_slot();
        if (in_stream) __builtin_prefetch(&channel_.slot(consumed_ + prefetch_distance));
        std::byte* payload = payload_of(slot);
        const bool served_fast = !rarely(!slot.is_short || slot.is_recalled() || !serve_fast(slot, payload));
        if (!served_fast && rarely(!serve_in_full(slot, payload, false))) {
            acknowledge();
            serve_with_all_workers();
            return true;
        }
        ++consumed_;
        bytes += slot.request.length;
        if (limit != 1 && served_fast && has_request() && SendRun::can_follow(worker_, slot.request))
            bytes = serve_run(slot.request, first + limit, bytes);
    } while (consumed_ - first < limit && bytes < bytes_in_round && has_request());

    last_round_ = consumed_ - first;
    acknowledge();
    // Having caught up with a stream, let it get ahead again. In lockstep, every slot would change hands twice.
    if (in_stream && consumed_ - first < limit && bytes < bytes_in_round) hold_off_.start(head_start_ns);
    return true;
}

// Serves up to the slot `end`. Returns `bytes`, plus those that it has taken.
[[gnu::flatten]] std::uint32_t Inbound::serve_run(const Request& first, std::uint32_t end,
                                                  std::uint32_t bytes) noexcept {
    SendRun run(worker_, first);
    Channel& channel = channel_;
    std::uint32_t index = consumed_;
    for (; index != end && bytes < bytes_in_round; ++index) {
        Slot& slot = channel.slot(index);
        // Pairs with the release in Outbound::publish().
        if (rarely(slot.turn.load(std::memory_order_acquire) != index + 1 || !slot.is_short || slot.is_recalled()))
            break;
        __builtin_prefetch(&channel.slot(index + prefetch_distance));
        if (!run.serve(slot.request, payload_of(slot))) break;
        bytes += slot.request.length;
    }
    consumed_ = index;
    return bytes;
}

bool Inbound::serve_in_full(Slot& slot, std::byte* bytes, bool has_all) noexcept {
    const Request request = slot.whole_request();
    if (!has_all && rarely(Responder::needs_all_workers(worker_, request))) return false;
    // An initiator's request must be seen in its turn even if it is recalled, since it decides what becomes of the
    // next.
    const Verdict verdict = channel_.initiators.keep(request, [&] {
        if (slot.is_recalled()) return Verdict{Syndrome::resend};
        // A late helper may still write to the receive that this queue pair holds.
        if (shared_copy_.holds_up(qpn_of(request.destination))) return Verdict{Syndrome::busy};
        return slot.carriage == Carriage::by_reference ? pull(request, slot)
                                                       : Responder::serve(worker_, request, bytes);
    });
    if (!verdict.is_ack()) channel_.verdicts[consumed_ % Channel::slot_count] = verdict;
    worker_.bytes_copied += request.length;
    return true;
}

// Between deliveries, since another worker may be waiting for one to end. If it fails, the next poll tries again.
void Inbound::serve_with_all_workers() noexcept {
    const Exclusive all(worker_.core, std::try_to_lock);
    if (!all) return;
    if (!begin_delivery(*worker_.record, tag_)) return void(yield_to_proxy());
    serve_in_full(next_slot(), payload_of(next_slot()), true);
    ++consumed_;
    acknowledge();
}

// Copies a request's data straight from the requester's memory.
Verdict Inbound::pull(const Request& request, const Slot& slot) noexcept {
    if (!end_.peer().can_copy() || !end_.peer().alive()) return {Syndrome::resend};
    Responder responder(worker_, request);
    if (const Verdict verdict = responder.admit(); !verdict.is_ack()) return verdict;
    if (responder.memory().any_indirect()) return {Syndrome::resend};
    const IoSegment& last = *(responder.memory().end() - 1);
    const std::size_t tail = tail_length(address_of(last.address), last.length);
    {
        const Hazard hazard(end_.ours(), request, false);
        if (slot.recalled.load(std::memory_order_relaxed)) return {Syndrome::resend};
        std::uint64_t source = slot.reference.address;
        for (const IoSegment& piece : responder.memory()) {
            const auto length = static_cast<std::uint32_t>(piece.length - (&piece == &last ? tail : 0));
            if (piece.address != nullptr) {
                const int error = shared_copy_.worth_asking(length)
                                      ? shared_copy_.drive(qpn_of(request.destination), Direction::from_peer,
                                                           piece.address, source, length)
                                      : end_.copy(Direction::from_peer, piece.address, source, length);
                if (error != 0) return {error == EINPROGRESS ? Syndrome::busy : Syndrome::resend};
            }
            source += piece.length;
        }
    }
    const bool placed =
        last.address == nullptr ||
        try_copy<copy_in_order>(last.address + last.length - tail, slot.reference.last_bytes.end() - tail, tail);
    return placed ? responder.commit() : responder.memory_gone();
}

}  // namespace anyverbs::nic::shm
