#include "nic/local/outbound.hpp"

#include <algorithm>
#include <cerrno>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/transport/requester.hpp"

namespace anyverbs::nic::local {
namespace {

constexpr std::uint32_t shortest_by_reference = 16 * 1024;
constexpr std::uint32_t prefetch_distance = 8;  // In slots, for a stream.
constexpr std::uint32_t longest_answer_time_ns = 400;
constexpr std::uint32_t segments_under_suspicion = 1024;
constexpr std::uint32_t looks_between_clock_readings = 64;
constexpr std::uint64_t patience_ns = 40'000;
constexpr std::uint64_t patience_with_writes_ns = 20'000'000;
constexpr std::uint64_t grace_ns = 20'000'000;
constexpr std::uint64_t longest_buffered_store_ns = 50'000;
constexpr std::uint64_t datagram_lifetime_ns = 500'000'000;

Carriage by_value(std::uint32_t length) noexcept {
    return length <= Slot::room ? Carriage::in_slot : Carriage::in_data;
}

}  // namespace

Outbound::Outbound(Descriptor socket, std::uint32_t node, const Identity& self, Peer::OnClosed on_closed)
    : channel_offset_(self.file.find_room()),
      mapping_(self.file.descriptor(), sizeof(Channel), channel_offset_),
      channel_(*mapping_.as<Channel>()),
      node_(node),
      peer_(
          std::move(socket),
          [this, self](const Message& message, std::span<Descriptor> files) {
              return on_message(message, files, self);
          },
          std::move(on_closed)),
      write_watch_(engine().reactor, [this] { recall_stalled_writes(); }),
      datagram_lifetime_(engine().reactor, [this] {
          congested_ = true;
          engine().runnable.take(waiting_);
      }) {
    peer_.join(channel_.requester, channel_.responder);
    self.file.take_room();
    self.introductions.make(hello_, {.kind = Message::Kind::hello, .number = self.node, .offset = channel_offset_});
}

bool Outbound::on_message(const Message& message, std::span<Descriptor> files, const Identity& self) noexcept {
    if (message.kind == Message::Kind::welcome && !peer_.met()) {
        peer_.meet(files[0], self.file.directory());
        if (produced_ != retired_) peer_.notify();
    } else if (message.kind == Message::Kind::share) {
        shortcut_.add_share(message, files[0]);
    } else if (message.kind == Message::Kind::forget_share) {
        shortcut_.forget_share(message.number);
    } else {
        return false;
    }
    return true;
}

// A datagram completes at once, and must then survive our exit. So it waits until the peer can find the channel.
inline bool Outbound::is_too_soon(const Transfer& transfer) const noexcept {
    return shared_copy_.was_late() || (transfer.request.transport == Transport::ud && hello_.linked());
}

Carried Outbound::carry(Transfer& transfer) noexcept {
    Request& request = transfer.request;
    if (is_too_soon(transfer)) [[unlikely]] {
        return hold(transfer);
    }
    if (request.operation != Operation::send && !request.has(Request::with_immediate) && !starts_stream(transfer)) {
        switch (shortcut_.attempt(transfer)) {
            case Shortcut::Result::done: return Carried::finished;
            case Shortcut::Result::possible_when_alone: return Carried::when_alone;
            case Shortcut::Result::helper_late: return hold(transfer);
            case Shortcut::Result::not_possible: break;
        }
    }
    return enqueue(transfer);
}

inline bool Outbound::starts_stream(const Transfer& transfer) noexcept {
    const Request& request = transfer.request;
    if (request.operation != Operation::write || request.transport != Transport::rc ||
        request.total > WriteStream::longest || !transfer.alone || produced_ != retired_ ||
        !shortcut_.needs_system_call(request.key) || !write_stream_.takes_ring(produced_))
        return false;
    if (!write_watch_.running()) write_watch_.start(patience_with_writes_ns);
    return true;
}

// A write needs nothing of its target's process, so it must not wait for one that is stopped.
void Outbound::recall_stalled_writes() noexcept {
    attend();
    if (retired_ == produced_) return;
    write_watch_.start(patience_with_writes_ns);
    if (std::exchange(consumed_at_last_look_, retired_) != retired_) return;
    std::uint32_t end = retired_;
    for (; end != produced_ && channel_.slot(end).is_plain_write(); ++end) channel_.slot(end).recalled = true;
    // Pairs with the exchange in Inbound::serve_in_full(): either the peer sees the marks, or we see that it is
    // serving.
    if (channel_.serving_writes) return;
    write_stream_.give_up();
    if (attend()) return;
    // They stay in the ring, for the peer to pass over.
    for (std::uint32_t index = retired_; index != end; ++index) {
        if (std::exchange(pending_[index].awaits_verdict, false))
            Requester::settle(pending_[index].ticket, {Outcome::resend}, nullptr);
    }
    write_watch_.cancel();
    release_waiting();
}

inline bool Outbound::could_refer(const Transfer& transfer) const noexcept {
    const Request& request = transfer.request;
    if (request.length < shortest_by_reference) return false;
    // A recalled request is sent again, which only a reliable responder can tell from a new one.
    const Piece& first = *transfer.local.begin();
    return is_reliable(request.transport) && !fetches(request.operation) && suspect_segments_ == 0 &&
           first.address != nullptr && first.length >= shortest_by_reference &&
           channel_.responder.can_copy.load(std::memory_order_relaxed);
}

inline bool Outbound::has_room(std::uint32_t length) const noexcept {
    return !pending_.is_full(produced_ - retired_) && (length <= Slot::room || data_.has_room(length));
}

inline bool Outbound::makes_room(std::uint32_t length) noexcept {
    if (rarely(pending_.is_full(produced_ - retired_))) pending_.enlarge(retired_);
    return has_room(length);
}

inline std::byte* Outbound::room_for(Slot& slot, std::uint32_t length) const noexcept {
    return length <= Slot::room ? slot.bytes.data() : data_.room_for(length);
}

inline void Outbound::take_room(std::uint32_t length) noexcept {
    if (length > Slot::room) data_.take(length);
}

// The responder is polling the slot, and takes its cache line back between stores that are not close together.
inline std::uint32_t Outbound::publish(Slot& slot, const Request& request, bool is_short, Carriage carriage,
                                       const std::byte* bytes) noexcept {
    const std::uint32_t index = produced_;
    const std::uint32_t outstanding = index - retired_;
    if (carriage == Carriage::in_data) slot.data_offset = static_cast<std::uint32_t>(bytes - channel_.data.data());
    if (is_short) {
        // Not one wide copy, which would wait for the narrow stores that have just made the request.
        slot.request.operation = Operation::send;
        slot.request.flags = request.flags;
        // With the two bit fields after it, which the compiler would store by reading the slot first.
        constexpr std::size_t at = offsetof(Request, transport);
        std::memcpy(reinterpret_cast<std::byte*>(&slot.request) + at, reinterpret_cast<const std::byte*>(&request) + at,
                    2);
        slot.request.destination = request.destination;
        slot.request.source = request.source;
        slot.request.psn = request.psn;
        slot.request.length = request.length;
        slot.request.immediate = request.immediate;
    } else {
        slot.request = request;
    }
    slot.carriage = carriage;
    slot.is_short = is_short;
    slot.in_stream = outstanding >= prefetch_distance;
    slot.recalled.store(false, std::memory_order_relaxed);
    slot.turn.store(index + 1, std::memory_order_release);  // Pairs with the acquire in Inbound::has_request().

    produced_ = index + 1;
    if (outstanding >= prefetch_distance) prefetch_to_write(&channel_.slot(index + prefetch_distance));
    if (outstanding == 0) hold_off_.start(answer_time_ns_);
    return index;
}

// `in_slot` promises whole words that fit the slot. Those need no call, and so few registers.
template <bool addressed, bool in_slot>
inline bool Outbound::send_short(const Request& request, const std::byte* bytes, std::uint32_t epoch,
                                 std::uint32_t work) noexcept {
    Slot& slot = next_slot();
    prefetch_to_write(&slot);
    const std::uint32_t needed = in_slot ? 0 : request.length + (addressed ? sizeof request.access_key : 0);
    if (rarely(shared_copy_.was_late() || !has_room(needed))) return false;
    std::byte* room = room_for(slot, needed);
    if (rarely(!(in_slot ? survives_word_copy(room, bytes, request.length)
                         : try_copy<copy_bytes>(room, bytes, request.length))))
        return false;
    if (addressed) slot.addressed.access_key = request.access_key;
    take_room(needed);
    const std::uint32_t index = publish(slot, request, true, by_value(needed), room);
    pending_[index] = {{qpn_of(request.source), epoch, work, request.psn, 0, request.length},
                       data_.end(),
                       true,
                       !addressed || request.transport != Transport::srd,
                       by_value(needed),
                       false,
                       room};
    if (needed > Slot::room && index - retired_ >= prefetch_distance) data_.prefetch(needed);
    engine().counters.ring_bytes += request.length;
    peer_.notify();
    return true;
}

[[gnu::flatten]] bool Outbound::send_any_short(const Request& request, const std::byte* bytes, std::uint32_t epoch,
                                               std::uint32_t work) noexcept {
    return send_short<false, false>(request, bytes, epoch, work);
}

inline Carried Outbound::enqueue(Transfer& transfer) noexcept {
    Request& request = transfer.request;
    const bool is_bulk = could_refer(transfer);
    const bool by_reference = is_bulk && !bulk_choice_.by_value();
    request.length =
        by_reference ? transfer.local.begin()->length : std::min(request.length, DataRing::longest_payload);
    if (!makes_room(by_reference ? 0 : request.length) ||
        (is_bulk && !by_reference && bulk_choice_.ring_is_backlogged())) [[unlikely]] {
        return hold(transfer);
    }

    Slot& slot = next_slot();
    std::byte* bytes = nullptr;
    if (by_reference) {
        bytes = transfer.local.begin()->address;
        slot.reference.address = address_of(bytes);
        if (!try_copy<copy_bytes>(slot.reference.last_bytes.data(), bytes + request.length - 8, 8))
            return Carried::faulted;
        ++references_;
        engine().counters.cross_memory_bytes += request.length;
    } else {
        bytes = room_for(slot, request.length);
        if (!fetches(request.operation) && !transfer.local.gather(bytes, request.length)) return Carried::faulted;
        take_room(request.length);
        engine().counters.ring_bytes += request.length;
    }
    const bool is_short = request.operation == Operation::send && request.length == request.total && !is_bulk &&
                          (request.transport == Transport::rc || request.transport == Transport::uc);
    const bool awaits_verdict = request.transport != Transport::ud;
    const Carriage carriage = by_reference ? Carriage::by_reference : by_value(request.length);
    const std::uint32_t index = publish(slot, request, is_short, carriage, bytes);
    pending_[index] = {transfer.ticket(), data_.end(), awaits_verdict, is_short, carriage, is_bulk, bytes};
    peer_.notify();
    if (is_bulk) bulk_choice_.on_sent(!by_reference, request.length);
    if (suspect_segments_ != 0) --suspect_segments_;
    return awaits_verdict ? Carried::in_flight : Carried::finished;
}

bool Outbound::holds_back(Transfer& transfer) noexcept {
    return (is_too_soon(transfer) || !makes_room(transfer.request.length)) && hold(transfer) == Carried::when_roomy;
}

Carried Outbound::hold(Transfer& transfer) noexcept {
    // As a switch does, give up on a receiver that takes nothing, so that it cannot block datagrams to others for ever.
    if (transfer.request.transport == Transport::ud && !hello_.linked()) {
        if (congested_) return Carried::unreachable;
        if (!datagram_lifetime_.running()) datagram_lifetime_.start(datagram_lifetime_ns);
    }
    waiting_.push_back(transfer.sender);
    return Carried::when_roomy;
}

[[gnu::flatten]] bool Outbound::attend() noexcept {
    if (shared_copy_.was_late() && !shared_copy_.helper_late()) [[unlikely]] {
        release_waiting();
    }
    const std::uint32_t consumed = channel_.consumed.load(std::memory_order_acquire);  // Pairs with Inbound::serve().
    if (consumed == retired_) {
        if (references_ != 0 && shared_copy_.help()) return true;
        if (++idle_looks_ % looks_between_clock_readings == 0) watch_for_stall();
        return false;
    }
    const bool timing = bulk_choice_.is_timing();
    while (retired_ != consumed && retired_ != produced_) {
        const Verdict verdict = channel_.verdicts[retired_ % Channel::slot_count];
        if (rarely(!verdict.accepted())) note_refusal(verdict);
        if (verdict.accepted() && pending_[retired_].is_short) {
            retire_short_sends(consumed);
        } else {
            retire(verdict);
        }
    }
    if (timing) bulk_choice_.take_time();
    // Settles where about one look in nine comes too soon.
    answer_time_ns_ =
        idle_looks_ == 0 ? std::max(answer_time_ns_, 1U) - 1 : std::min(answer_time_ns_ + 8, longest_answer_time_ns);
    idle_looks_ = 0;
    prod_at_ns_ = 0;
    if (retired_ == produced_) write_stream_.on_drained(produced_);
    if (rarely(!waiting_.empty() || congested_)) release_waiting();
    return true;
}

void Outbound::note_refusal(Verdict verdict) noexcept {
    channel_.verdicts[retired_ % Channel::slot_count] = {};
    const bool recalled = channel_.slot(retired_).recalled.load(std::memory_order_relaxed);
    if (verdict.outcome == Outcome::resend && !recalled && channel_.responder.can_copy) {
        suspect_segments_ = segments_under_suspicion;
    }
}

void Outbound::retire(Verdict verdict) noexcept {
    const Pending& oldest = pending_[retired_++];
    if (oldest.carriage == Carriage::in_data) data_.retire_to(oldest.data_end);
    if (oldest.carriage == Carriage::by_reference) --references_;
    if (oldest.is_bulk) bulk_choice_.on_retired(oldest.carriage != Carriage::by_reference, oldest.ticket.length);
    if (oldest.awaits_verdict) Requester::settle(oldest.ticket, verdict, oldest.bytes);
}

// As many as the same queue pair had accepted in a row.
inline void Outbound::retire_short_sends(std::uint32_t consumed) noexcept {
    const Ticket& ticket = pending_[retired_].ticket;
    std::uint32_t end = retired_;
    do {
        if (pending_[end].carriage == Carriage::in_data) data_.retire_to(pending_[end].data_end);
        ++end;
    } while (end != consumed && pending_[end].is_short && pending_[end].ticket.epoch == ticket.epoch &&
             channel_.verdicts[end % Channel::slot_count].accepted());
    Requester::settle_sends(ticket, end - std::exchange(retired_, end));
}

void Outbound::release_waiting() noexcept {
    congested_ = false;
    datagram_lifetime_.cancel();
    engine().runnable.take(waiting_);
}

// The peer's program may have stopped polling since its last tick. We are polling, and need not wait for the next.
void Outbound::watch_for_stall() noexcept {
    const std::uint64_t hazard = channel_.responder.hazard.load(std::memory_order_relaxed);
    const bool copying = std::exchange(stalled_hazard_, hazard) != hazard || hazard % 2 != 0;
    const std::uint64_t now = now_ns();
    if (prod_at_ns_ == 0 || copying) {
        prod_at_ns_ = now + patience_ns;
    } else if (now > prod_at_ns_) {
        prod_at_ns_ = UINT64_MAX;
        peer_.prod();
    }
}

void Outbound::revoke(const Revoked& revoked) noexcept {
    shared_copy_.await_helper(revoked);
    bool recalled = false;
    for (std::uint32_t index = retired_; references_ != 0 && index != produced_; ++index) {
        const Pending& sent = pending_[index];
        if (sent.carriage != Carriage::by_reference || !revoked.covers(sent.ticket.qpn, address_of(sent.bytes)))
            continue;
        channel_.slot(index).recalled.store(true, std::memory_order_relaxed);
        recalled = true;
    }
    if (!recalled) return;
    // Pairs with the fence in Hazard(): either the peer sees the mark, or we see its hazard.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    peer_.await_hazard([](std::uint64_t) { return true; });
}

void Outbound::recall(std::uint32_t qpn, bool to_self) noexcept {
    // Pairs with the release in Inbound::serve().
    const auto consumed = [this] { return channel_.consumed.load(std::memory_order_acquire); };
    const auto is_ours = [&](std::uint32_t index) {
        return pending_[index].awaits_verdict && pending_[index].ticket.qpn == qpn;
    };
    std::uint32_t end = produced_;
    while (end != retired_ && !is_ours(end - 1)) --end;
    const auto is_over = [&] { return static_cast<std::int32_t>(consumed() - end) >= 0; };
    if (end == retired_ || is_over()) return;

    // A card would have sent them at once, and programs count on that when they post a last message and disconnect.
    if (!to_self && stuck_at_ != consumed()) {
        peer_.prod();
        peer_.await(is_over, grace_ns);
        if (is_over()) return;
        stuck_at_ = consumed();
    }
    for (std::uint32_t index = retired_; index != end; ++index) {
        if (is_ours(index)) channel_.slot(index).recalled = true;
    }
    if (to_self) return;
    // Either the peer sees the marks, or we see that it is serving. Our pause stands in for its fence.
    for (const std::uint64_t start = now_ns(); now_ns() - start < longest_buffered_store_ns;) spin_pause();
    const std::uint32_t round = consumed();
    // Pairs with the release in Inbound::set_serving().
    peer_.await([&] { return !channel_.serving.load(std::memory_order_acquire) || consumed() != round || is_over(); });
}

void Outbound::give_up() noexcept {
    attend();
    while (retired_ != produced_) retire({Outcome::dropped});
    release_waiting();
}

}  // namespace anyverbs::nic::local

namespace anyverbs::nic {

[[gnu::flatten]] bool LocalRoute::send_at_once(const Request& request, const std::byte* bytes, std::uint32_t epoch,
                                               std::uint32_t work) noexcept {
    auto& outbound = static_cast<local::Outbound&>(*this);
    if (request.length <= local::Slot::room && request.length % 8 == 0)
        return outbound.send_short<false, true>(request, bytes, epoch, work);
    return outbound.send_any_short(request, bytes, epoch, work);
}

[[gnu::flatten]] bool LocalRoute::send_addressed_at_once(const Request& request, const std::byte* bytes,
                                                         std::uint32_t epoch, std::uint32_t work) noexcept {
    return static_cast<local::Outbound&>(*this).send_short<true, false>(request, bytes, epoch, work);
}

[[gnu::flatten]] bool LocalRoute::write_at_once(const Request& request, const std::byte* bytes) noexcept {
    auto& outbound = static_cast<local::Outbound&>(*this);
    return !outbound.shared_copy_.was_late() && outbound.shortcut_.write_at_once(request, bytes);
}

}  // namespace anyverbs::nic
