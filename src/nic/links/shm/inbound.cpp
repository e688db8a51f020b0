#include "nic/links/shm/inbound.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/links/shm/shm_link.hpp"
#include "nic/transport/responder.hpp"
#include "nic/transport/send_run.hpp"

namespace anyverbs::nic::shm {
namespace {

constexpr std::size_t always_polled = 4;  // So few channels cost a poll less than announcing an arrival would.
constexpr std::uint32_t shortest_interruptible = 16 * 1024;  // A process is seldom stopped inside a shorter copy.

SendRun::Arrival words_in(Slot& slot) noexcept { return {&slot.request, slot.at(Slot::place_for(ShortForm::words))}; }

}  // namespace

Inbound::Inbound(ShmLink& link, PeerProcess& peer, std::shared_ptr<ChannelMapping> mapping, std::uint32_t node,
                 std::uint32_t their_worker)
    : channel_(mapping->channel()),
      worker_(link.worker()),
      consumed_(channel_.consumed),
      tag_(Channel::tag(node, their_worker)),
      node_(node),
      end_(peer, channel_.responder, channel_.requester, channel_.batch),
      link_(link),
      mapping_(std::move(mapping)) {
    link.enrol(*this);
    end_.face(their_worker);
    end_.report_each_notice(false);
    end_.ours().is_inspected = worker_.hooks != nullptr;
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
    // We may have come further than a proxy that has cancelled our copy, and has then done nothing.
    if (static_cast<std::int32_t>(consumed_ - channel_.consumed) <= 0) return void(consumed_ = channel_.consumed);
    channel_.consumed = consumed_;
    end_.notify();
}

// The slot that a proxy was killed in may or may not have taken effect. So of what follows it, only what promises no
// order is served.
void Inbound::drain() noexcept {
    consumed_ = channel_.consumed;
    if (channel_.has_proxy.exchange(false)) {
        for (std::uint32_t index = ++consumed_; channel_.slot(index).turn == index + 1; ++index) {
            Slot& slot = channel_.slot(index);
            if (slot.request.transport != TransportType::ud) slot.recalled = true;
        }
    }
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

inline bool Inbound::serve_fast(const Slot& slot, const std::byte* bytes) const noexcept {
    const Request& head = slot.request;
    if (rarely(head.operation != Operation::send)) return false;
    if (!rarely(head.transport != TransportType::rc)) return Responder::serve_fast(worker_, head, bytes);
    return is_addressed(head.transport) &&
           (head.transport != TransportType::dc || !channel_.initiators.is_broken(head.source)) &&
           Responder::serve_addressed_fast(worker_, head, slot.after_head<std::uint64_t>(), bytes);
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

// A few words that have only just come are probably alone, and somebody is waiting for them.
[[gnu::flatten]] bool Inbound::serve(Slot& slot) noexcept {
    const auto lone_short = std::bit_cast<std::uint8_t>(Slot::Form{.carriage = Carriage::in_slot, .is_short = true});
    if (rarely(slot.request.operation != Operation::send) && serve_copies()) return true;
    if (!begin_delivery(*worker_.record, tag_)) return yield_to_proxy();
    if (rarely(idle_looks_ == 0) || rarely(std::bit_cast<std::uint8_t>(slot.form) != lone_short) ||
        rarely(slot.is_recalled()) || rarely(!is_few_words(slot.request.length)))
        return serve_round();
    QpContext* target = SendRun::target_of(worker_, slot.request);
    if (rarely(target == nullptr) ||
        rarely(SendRun::serve<true>(worker_, *target, 1, [&](std::uint32_t) { return words_in(slot); }) == 0))
        return serve_round();
    idle_looks_ = 0;
    ++consumed_;
    acknowledge();
    return true;
}

// All at once, or each short payload would wait for its own lines. The hardware sees to long ones.
inline void Inbound::prefetch_payloads() const noexcept {
    std::uint32_t bytes = 0;
    for (std::uint32_t index = consumed_; index != consumed_ + requests_in_round && bytes < bytes_in_round; ++index) {
        Slot& slot = channel_.slot(index);
        // Pairs with the release in Outbound::publish().
        if (slot.turn.load(std::memory_order_acquire) != index + 1 || slot.form.carriage != Carriage::in_data ||
            slot.request.length >= shortest_string_copy)
            return;
        for (std::uint32_t done = 0; done < slot.request.length; done += cache_line)
            prefetch_to_read(channel_.payload_of(slot) + done);
        bytes += slot.request.length;
    }
}

// Stops after about `budget` bytes, and returns how many it has taken. Those of a few words are not counted.
template <bool is_words>
[[gnu::flatten]] std::uint32_t Inbound::serve_run(QpContext& target, std::uint32_t most,
                                                  std::uint32_t budget) noexcept {
    Channel& channel = channel_;
    const std::uint32_t first = consumed_;
    std::uint32_t bytes = 0;
    consumed_ += SendRun::serve<is_words>(worker_, target, most, [&](std::uint32_t count) -> SendRun::Arrival {
        const std::uint32_t index = first + count;
        Slot& slot = channel.slot(index);
        // Pairs with the release in Outbound::publish().
        if (rarely(slot.turn.load(std::memory_order_acquire) != index + 1) || rarely(!slot.form.is_short) ||
            rarely(slot.is_recalled()) || rarely(is_words ? !is_few_words(slot.request.length) : bytes >= budget))
            return {};
        if (is_words) {
            if (slot.form.in_stream)
                prefetch(index + prefetch_distance,
                         Slot::place_for(ShortForm::words) + slot.request.length > cache_line);
            return words_in(slot);
        }
        if (slot.form.in_stream) prefetch(index + prefetch_distance, slot.uses_second_line());
        bytes += slot.request.length;
        return {&slot.request, payload_of(slot)};
    });
    return bytes;
}

bool Inbound::serve_round() noexcept {
    const std::uint32_t first = consumed_;
    // A request that has only just come is probably alone, and finding that out can cost as much as fetching it did.
    const bool in_stream = next_slot().form.in_stream;
    const std::uint32_t limit = std::exchange(idle_looks_, 0) != 0 && !in_stream ? 1 : requests_in_round;
    std::uint32_t bytes = 0;
    if (in_stream && next_slot().form.carriage == Carriage::in_data) prefetch_payloads();
    do {
        Slot& slot = next_slot();
        if (QpContext* target = slot.form.is_short ? SendRun::target_of(worker_, slot.request) : nullptr) {
            const std::uint32_t before = consumed_;
            const std::uint32_t most = first + limit - before;
            bytes += is_few_words(slot.request.length) ? serve_run<true>(*target, most, 0)
                                                       : serve_run<false>(*target, most, bytes_in_round - bytes);
            if (consumed_ != before) continue;
        }
        if (in_stream) prefetch(consumed_ + prefetch_distance, slot.uses_second_line());
        std::byte* payload = payload_of(slot);
        const bool served_fast = !rarely(!slot.form.is_short || slot.is_recalled() || !serve_fast(slot, payload));
        const Served served = served_fast ? Served::yes : serve_in_full(slot, payload, false);
        if (rarely(served == Served::by_proxy)) return yield_to_proxy();
        if (rarely(served == Served::needs_all_workers)) {
            acknowledge();
            serve_with_all_workers();
            return true;
        }
        ++consumed_;
        bytes += slot.request.length;
    } while (consumed_ - first < limit && bytes < bytes_in_round && has_request() &&
             !next_slot().request.is_plain_copy());

    acknowledge();
    // Having caught up with a stream, let it get ahead again. In lockstep, every slot would change hands twice.
    if (in_stream && consumed_ - first < limit && bytes < bytes_in_round && !has_request())
        hold_off_.start(head_start_ns);
    return true;
}

Inbound::Served Inbound::serve_in_full(Slot& slot, std::byte* bytes, bool has_all) noexcept {
    const Request request = slot.whole_request();
    if (!has_all && rarely(Responder::needs_all_workers(worker_, request))) return Served::needs_all_workers;
    // An initiator's request must be seen in its turn even if it is recalled, since it decides what becomes of the
    // next.
    const Verdict verdict = channel_.initiators.keep(request, [&] {
        if (slot.is_recalled()) return Verdict{Syndrome::resend};
        // A late helper may still write to the receive that this queue pair holds.
        if (shared_copy_.holds_up(qpn_of(request.destination))) return Verdict{Syndrome::busy};
        if (slot.form.carriage == Carriage::by_reference ||
            (request.length >= shortest_interruptible && is_interruptible(request)))
            return copy_long(request, slot, bytes);
        return Responder::serve(worker_, request, bytes);
    });
    if (std::exchange(was_taken_over_, false)) return Served::by_proxy;
    if (!verdict.is_ack()) channel_.verdicts[consumed_ % Channel::slot_count] = verdict;
    worker_.bytes_copied += request.length;
    return Served::yes;
}

// Between deliveries, since another worker may be waiting for one to end. If it fails, the next poll tries again.
void Inbound::serve_with_all_workers() noexcept {
    const Exclusive all(worker_.core, std::try_to_lock);
    if (!all) return;
    if (!begin_delivery(*worker_.record, tag_)) return void(yield_to_proxy());
    if (serve_in_full(next_slot(), payload_of(next_slot()), true) == Served::by_proxy) return void(yield_to_proxy());
    ++consumed_;
    acknowledge();
}

}  // namespace anyverbs::nic::shm
