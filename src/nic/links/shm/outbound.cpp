#include "nic/links/shm/outbound.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <utility>

#include "nic/base/refusal.hpp"
#include "nic/links/shm/node.hpp"
#include "nic/links/shm/shm_link.hpp"
#include "nic/transport/ordered_requester.hpp"

namespace anyverbs::nic::shm {
namespace {

constexpr std::uint32_t shortest_by_reference = 16 * 1024;
constexpr std::uint32_t shortest_pipelined = 64 * 1024;  // Both cores can work on one such message.
constexpr std::uint32_t longest_answer_time_ns = 400;
constexpr std::uint32_t segments_under_suspicion = 1024;
constexpr std::uint32_t looks_between_clock_readings = 64;
constexpr std::uint64_t prod_after_ns = 40'000;
constexpr std::uint64_t quickest_reply_ns = 3'000;  // On a card.
constexpr std::uint64_t datagram_lifetime_ns = 500'000'000;

}  // namespace

Outbound::Outbound(ShmLink& link, Outgoing& connection, std::uint32_t first_qpn)
    : link_(link),
      connection_(connection),
      worker_(link.worker()),
      channel_offset_(link.node().file().find_room()),
      mapping_(std::make_shared<ChannelMapping>(link.node().file().descriptor(), channel_offset_)),
      channel_(mapping_->channel()),
      data_(*mapping_, link.node().wide_rings),
      end_(connection.peer, channel_.requester, channel_.responder, channel_.batch),
      hello_(connection.peer,
             [this] {
                 release_waiting();
                 worker_.wake_thread();
             }),
      visits_(link.node().number(), worker_.index),
      shortcut_(worker_.counters, visits_, end_, shared_copy_, channel_offset_),
      proxy_(end_, channel_, visits_, link.node().number(), worker_.index, link.node().proxy_turns),
      datagram_lifetime_(worker_.timers, [this] { on_datagram_lifetime(); }) {
    Node& node = link.node();
    link.enrol(*this);
    channel_.first_qpn = first_qpn;
    node.file().take_room();
    if (connection.peer.met()) face_peer();
    node.introductions().make(
        hello_,
        {.kind = Message::Kind::hello, .number = node.number(), .channel = channel_offset_, .worker = worker_.index});
}

Outbound::~Outbound() { link_.dismiss(*this); }

void Outbound::face_peer() noexcept {
    if (Directory* directory = end_.peer().directory()) lane_ = channel_.settle_lane(*directory);
    end_.face(lane_);
    if (place != inactive) end_.report_each_notice(is_proxy_);
    if (produced_ != retired_) notify_slowly();
}

void Outbound::activate() noexcept {
    link_.activate(*this);
    end_.report_each_notice(is_proxy_);
}

void Outbound::deactivate() noexcept {
    link_.outbounds().remove(*this);
    end_.report_each_notice(true);
}

void Outbound::notify_slowly() noexcept {
    owes_wake_ = false;
    if (rarely(place == inactive)) activate();
    if (is_proxy_) worker_.wake_thread();
    std::atomic_thread_fence(std::memory_order_seq_cst);  // Pairs with the exchange in Inbound::rest().
    if (channel_.dormant.load(std::memory_order_relaxed)) end_.their_worker()->announce_arrival(link_.node().number());
    end_.wake();
}

bool Outbound::has_just_sent() const noexcept { return hold_off_.age_ns() < quickest_reply_ns; }

// A datagram completes at once, and must then survive our exit. So it waits until the peer can find the channel.
inline bool Outbound::is_too_soon(const Transfer& transfer) const noexcept {
    return transfer.request.transport == TransportType::ud && hello_.linked();
}

SendStatus Outbound::transmit(Transfer& transfer) noexcept {
    Request& request = transfer.request;
    if (is_too_soon(transfer)) [[unlikely]] {
        return hold(transfer);
    }
    if (shared_copy_.holds_up(qpn_of(request.source))) return await_helper(transfer);
    if (request.operation == Operation::send || request.has(Request::with_immediate) || !can_take_shortcut())
        return enqueue(transfer, false);
    const bool is_timed = has_choice(transfer);
    if (is_timed && choice_.prefers_ring()) return enqueue(transfer, true);
    const std::uint64_t start_ns = is_timed ? rough_ns() : 0;
    switch (shortcut_.attempt(transfer, is_timed && choice_.is_timing())) {
        case Shortcut::Result::done: break;
        case Shortcut::Result::possible_when_alone: return SendStatus::when_alone;
        case Shortcut::Result::helper_late: return await_helper(transfer);
        case Shortcut::Result::not_possible: return enqueue(transfer, false);
    }
    if (is_timed) choice_.on_copied(1, request.length, start_ns);
    return SendStatus::finished;
}

std::size_t Outbound::copy_batch(Request& request, std::span<const BatchEntry> batch) noexcept {
    if (shared_copy_.holds_up(qpn_of(request.source))) return 0;
    const std::uint64_t start_ns = rough_ns();
    const std::size_t finished = shortcut_.copy_batch(request, batch);
    std::uint64_t bytes = 0;
    for (const BatchEntry& entry : batch.first(finished)) bytes += entry.length;
    if (finished != 0) choice_.on_copied(finished, bytes, start_ns);
    return finished;
}

bool Outbound::can_take_shortcut() noexcept {
    if (rarely(!shortcut_.is_open()) && connection_.records != nullptr && channel_.attached)
        shortcut_.open(*connection_.records, lane_);
    return shortcut_.is_open();
}

// One short request that the program waits for is always quickest as a system call.
inline bool Outbound::has_choice(const Transfer& transfer) const noexcept {
    const Request& request = transfer.request;
    return request.is_plain_copy() &&
           (transfer.has_company || choice_.is_timing() || request.total >= shortest_pipelined) &&
           may_choose_ring(request.key);
}

// On our own core the peer's thread would serve each request as it came. So it is left to nap until the program's next
// poll.
inline bool Outbound::can_put_off_waking() noexcept {
    return place != inactive && !channel_.dormant.load(std::memory_order_relaxed) && end_.shares_core() &&
           !worker_.has_sleepers();
}

SendStatus Outbound::await_helper(Transfer& transfer) noexcept {
    activate();
    awaiting_helper_.push_back(transfer.sender);
    return SendStatus::when_roomy;
}

inline bool Outbound::could_refer(const Transfer& transfer) const noexcept {
    const Request& request = transfer.request;
    if (request.length < shortest_by_reference) return false;
    // A recalled request is sent again, which only a reliable responder can tell from a new one.
    const IoSegment& first = *transfer.local.begin();
    return is_reliable(request.transport) && !fetches(request.operation) && suspect_segments_ == 0 &&
           first.address != nullptr && first.length >= shortest_by_reference &&
           channel_.responder.can_copy.load(std::memory_order_relaxed);
}

inline bool Outbound::makes_room(std::uint32_t place_in_slot, std::uint32_t length) noexcept {
    if (rarely(pending_.is_full(produced_ - retired_))) pending_.enlarge(retired_);
    return has_room(place_in_slot, length);
}

void Outbound::notify_of_chosen() noexcept {
    if (end_.may_be_unwatched() && can_put_off_waking()) {
        owes_wake_ = true;
    } else {
        notify();
    }
}

// The slot has what the shortest sends leave out.
const Cookie& Outbound::whole_cookie(std::uint32_t index) noexcept {
    Pending& pending = pending_[index];
    if (pending.is_short && pending.carriage == Carriage::in_slot) {
        const Request& head = channel_.slot(index).request;
        pending.cookie.psn = head.psn;
        pending.cookie.offset = 0;
        pending.cookie.length = head.length;
    }
    return pending.cookie;
}

inline SendStatus Outbound::enqueue(Transfer& transfer, bool is_chosen) noexcept {
    Request& request = transfer.request;
    const bool is_timed = is_chosen || could_refer(transfer);
    const bool by_reference = is_timed && !choice_.prefers_ring();
    request.length =
        by_reference ? transfer.local.begin()->length : std::min(request.length, DataRing::longest_payload);
    const bool is_short = request.operation == Operation::send && request.length == request.total &&
                          request.length < shortest_by_reference &&
                          (request.transport == TransportType::rc || request.transport == TransportType::uc);
    const std::uint32_t place_in_slot = Slot::place_for(is_short ? std::optional(ShortForm::send) : std::nullopt);
    if (!makes_room(place_in_slot, by_reference ? 0 : request.length) ||
        (is_timed && !is_chosen && !by_reference && choice_.ring_is_backlogged())) [[unlikely]] {
        return hold(transfer);
    }

    Slot& slot = next_slot();
    std::byte* bytes = nullptr;
    if (by_reference) {
        bytes = transfer.local.begin()->address;
        slot.reference.address = address_of(bytes);
        if (!try_copy<copy_bytes>(slot.reference.last_bytes.data(), bytes + request.length - 8, 8))
            return SendStatus::faulted;
        ++references_;
        worker_.counters.cross_memory_bytes += request.length;
    } else {
        bytes = room_for(slot, place_in_slot, request.length);
        if (!fetches(request.operation) && !transfer.local.gather(bytes, request.length)) return SendStatus::faulted;
        take_room(slot, place_in_slot, request.length);
        worker_.counters.ring_bytes += request.length;
    }
    const bool awaits_verdict = request.transport != TransportType::ud;
    const Carriage carriage = by_reference ? Carriage::by_reference : Slot::carriage_for(place_in_slot, request.length);
    // Of a constant length either way, so that it needs no call.
    if (is_short) {
        std::memcpy(&slot.request, &request, Slot::head_size);
    } else {
        slot.request = request;
    }
    const std::uint32_t index = produced_;
    publish(slot, index, index - retired_, is_short, carriage, !is_short);
    pending_[index] = {transfer.cookie(), data_.end(), awaits_verdict, is_short, carriage, is_timed, bytes};
    if (is_timed) choice_.on_sent(!by_reference, request.length);
    is_chosen ? notify_of_chosen() : notify();
    if (suspect_segments_ != 0) --suspect_segments_;
    return awaits_verdict ? SendStatus::in_flight : SendStatus::finished;
}

bool Outbound::holds_back(Transfer& transfer) noexcept {
    return (is_too_soon(transfer) || !makes_room(Slot::place_for({}), transfer.request.length)) &&
           hold(transfer) == SendStatus::when_roomy;
}

SendStatus Outbound::hold(Transfer& transfer) noexcept {
    // As a switch does, give up on a receiver that takes nothing, so that it cannot block datagrams to others for ever.
    if (transfer.request.transport == TransportType::ud && !hello_.linked() && !end_.peer().is_self()) {
        if (congested_) return SendStatus::unreachable;
        if (!datagram_lifetime_.running()) datagram_lifetime_.start(datagram_lifetime_ns);
    }
    waiting_.push_back(transfer.sender);
    return SendStatus::when_roomy;
}

// Whoever waited may have gone, or it may be we who have not run.
void Outbound::on_datagram_lifetime() noexcept {
    if (waiting_.empty() || channel_.consumed != retired_) return;
    congested_ = true;
    worker_.runnable.take(waiting_);
}

[[gnu::flatten]] bool Outbound::attend() noexcept {
    if (rarely(!awaiting_helper_.empty()) && !shared_copy_.helper_late()) worker_.runnable.take(awaiting_helper_);
    const std::uint32_t consumed =
        channel_.consumed.load(std::memory_order_acquire);  // Pairs with Inbound::acknowledge().
    if (rarely(owes_wake_)) notify_slowly();
    if (consumed == retired_) {
        if ((references_ != 0 && shared_copy_.help()) || (rarely(is_proxy_) && act_as_proxy())) return true;
        if (++idle_looks_ % looks_between_clock_readings == 0) watch_for_stall();
        return false;
    }
    const bool timing = choice_.is_timing();
    while (retired_ != consumed && retired_ != produced_) {
        const Verdict verdict = channel_.verdicts[retired_ % Channel::slot_count];
        if (rarely(!verdict.is_ack())) note_nak(verdict);
        if (verdict.is_ack() && pending_[retired_].is_short) {
            retire_short_sends(consumed);
        } else {
            retire(verdict);
        }
    }
    if (timing) choice_.take_time();
    // Down by 1 after a wait that was long enough, and up by 8 after one that was not, so one in nine is too short.
    answer_time_ns_ =
        idle_looks_ == 0 ? std::max(answer_time_ns_, 1U) - 1 : std::min(answer_time_ns_ + 8, longest_answer_time_ns);
    idle_looks_ = 0;
    prod_at_ns_ = 0;
    if (rarely(!waiting_.empty() || congested_ || datagram_lifetime_.running())) release_waiting();
    return true;
}

void Outbound::note_nak(Verdict verdict) noexcept {
    channel_.verdicts[retired_ % Channel::slot_count] = {};
    has_withdrawn_ = false;
    const bool recalled = channel_.slot(retired_).recalled.load(std::memory_order_relaxed);
    if (verdict.syndrome == Syndrome::resend && !recalled && channel_.responder.can_copy) {
        suspect_segments_ = segments_under_suspicion;
    }
}

void Outbound::retire(Verdict verdict) noexcept {
    const Cookie& cookie = whole_cookie(retired_);
    const Pending& oldest = pending_[retired_++];
    if (oldest.carriage == Carriage::in_data) data_.retire_to(oldest.data_end);
    if (oldest.carriage == Carriage::by_reference) --references_;
    if (oldest.is_timed) choice_.on_retired(oldest.carriage != Carriage::by_reference, cookie.length);
    if (oldest.awaits_verdict) Requester::settle(worker_, cookie, verdict, oldest.bytes);
}

// As many as the same queue pair had accepted in a row.
inline void Outbound::retire_short_sends(std::uint32_t consumed) noexcept {
    const Cookie& cookie = rarely(worker_.hooks != nullptr) ? whole_cookie(retired_) : pending_[retired_].cookie;
    std::uint32_t end = retired_;
    do {
        const Pending& pending = pending_[end++];
        if (pending.carriage == Carriage::in_data) data_.retire_to(pending.data_end);
        if (pending.is_timed) choice_.on_retired(true, pending.cookie.length);
    } while (end != consumed && pending_[end].is_short && pending_[end].cookie.epoch == cookie.epoch &&
             channel_.verdicts[end % Channel::slot_count].is_ack());
    Requester::settle_sends(worker_, cookie, end - std::exchange(retired_, end));
}

void Outbound::release_waiting() noexcept {
    congested_ = false;
    datagram_lifetime_.cancel();
    if (!waiting_.empty() && !Sender::linked()) worker_.runnable.push_back(*this);
}

// One that finds no room goes to the back, and the rest stay where they are until more slots are retired.
void Outbound::run() noexcept {
    for (const std::uint64_t end = worker_.bytes_copied + max_segment; Sender* sender = waiting_.first();) {
        if (worker_.bytes_copied >= end) return worker_.run_later(*this);
        sender->unlink();
        sender->run();
        if (waiting_.last() == sender) return;
    }
}

// The peer's program may have stopped polling since its last tick. We are polling, and need not wait for the next.
void Outbound::watch_for_stall() noexcept {
    const std::uint64_t hazard = channel_.responder.hazard.load(std::memory_order_relaxed);
    const bool copying = std::exchange(stalled_hazard_, hazard) != hazard;
    const std::uint64_t now = now_ns();
    if (prod_at_ns_ == 0 || copying) {
        prod_at_ns_ = now + prod_after_ns;
    } else if (now > prod_at_ns_) {
        prod_at_ns_ = UINT64_MAX;
        end_.prod();
    }
    if (prod_at_ns_ == UINT64_MAX) suspect_stop(now);
}

void Outbound::give_up() noexcept {
    attend();
    while (retired_ != produced_) retire({Syndrome::dropped});
    worker_.runnable.take(waiting_);
    worker_.runnable.take(awaiting_helper_);
    worker_.wake_thread();
}

}  // namespace anyverbs::nic::shm
