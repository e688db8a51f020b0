#include "nic/local/inbound.hpp"

#include <algorithm>
#include <cerrno>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/transport/responder.hpp"
#include "nic/transport/send_run.hpp"

namespace anyverbs::nic::local {
namespace {

// How much one round takes in. The requester hears of it only at the end.
constexpr std::uint32_t requests_in_round = 32;
constexpr std::uint32_t bytes_in_round = 16 * 1024;

constexpr std::uint32_t head_start_ns = 500;
constexpr std::uint32_t prefetch_distance = 2;  // In slots. Further ahead, the requester may not have written them yet.

std::byte* payload_of(Channel& channel, Slot& slot) noexcept {
    return slot.carriage == Carriage::in_data ? &channel.data[slot.data_offset] : slot.bytes.data();
}

}  // namespace

Inbound::Inbound(Descriptor socket, const Identity& self, Peer::OnClosed on_closed)
    : peer_(
          std::move(socket),
          [this, self](const Message& message, std::span<Descriptor> files) {
              return on_message(message, files, self);
          },
          std::move(on_closed)) {}

bool Inbound::on_message(const Message& message, std::span<Descriptor> files, const Identity& self) noexcept {
    try {
        if (message.kind == Message::Kind::hello && channel_ == nullptr) {
            if (!files[0])
                refuse(EMFILE, "cannot take a peer's channel: too many open files. Raise the limit with `ulimit -n`");
            mapping_ = Mapping(files[0], sizeof(Channel), message.offset);
            channel_ = mapping_.as<Channel>();
            node_ = message.number % node_count;
            peer_.join(channel_->responder, channel_->requester);
            peer_.meet(files[0], self.file.directory());
            self.introductions.make(welcome_, {.kind = Message::Kind::welcome});
            return true;
        }
        if (message.kind != Message::Kind::want_share) return false;
        lend_share(message.number);
    } catch (const std::exception& error) {
        complain(error.what());
    }
    return channel_ != nullptr;
}

void Inbound::lend_share(std::uint32_t serial) {
    const Share* share = engine().shared_files.find(serial);
    if (share == nullptr) {
        peer_.send({.kind = Message::Kind::forget_share, .number = serial});
        return;
    }
    lent_shares_.insert(serial);
    if (const auto path = share->open_path(); *path) {
        peer_.send({.kind = Message::Kind::share,
                    .number = serial,
                    .writable = share->range.writable ? 1U : 0U,
                    .address = share->address,
                    .length = share->length,
                    .offset = share->range.offset},
                   {path->get()});
    }
}

void Inbound::revoke(const Revoked& revoked) noexcept {
    if (channel_ == nullptr) return;
    shared_copy_.await_helper(revoked);
    peer_.await_hazard([&](std::uint64_t hazard) { return Hazard::concerns(hazard, revoked); });
}

void Inbound::forget_share(std::uint32_t serial) noexcept {
    if (lent_shares_.erase(serial) != 0) peer_.send({.kind = Message::Kind::forget_share, .number = serial});
}

inline bool Inbound::serve_at_once(const Slot& slot, const std::byte* bytes) const noexcept {
    if (!is_addressed(slot.request.transport)) return Responder::serve_at_once(slot.request, bytes);
    return (refused_initiators_.empty() || std::ranges::count(refused_initiators_, slot.request.source) == 0) &&
           Responder::serve_addressed_at_once(slot.request, slot.addressed.access_key, bytes);
}

bool Inbound::serve() noexcept {
    const std::uint32_t first = consumed_;
    // A request that has only just come is probably alone, and finding that out can cost as much as fetching it did.
    const bool in_stream = next_slot().in_stream;
    const std::uint32_t limit = std::exchange(idle_looks_, 0) != 0 && !in_stream ? 1 : requests_in_round;
    std::uint32_t bytes = 0;
    set_serving(true);
    // A steady stream has filled at least half as many slots as last time.
    for (std::uint32_t ahead = 1; in_stream && ahead < last_round_ / 2; ++ahead)
        __builtin_prefetch(&channel_->slot(first + ahead));
    do {
        Slot& slot = next_slot();
        if (in_stream) __builtin_prefetch(&channel_->slot(consumed_ + prefetch_distance));
        std::byte* payload = payload_of(*channel_, slot);
        const bool at_once = !rarely(!slot.is_short || slot.is_recalled() || !serve_at_once(slot, payload));
        if (!at_once) {
            const Verdict verdict = serve_in_full(slot, payload);
            if (verdict.outcome == Outcome::later) break;
            if (!verdict.accepted()) channel_->verdicts[consumed_ % Channel::slot_count] = verdict;
        }
        ++consumed_;
        bytes += slot.request.length;
        if (limit != 1 && at_once && has_request() && SendRun::can_follow(slot.request))
            bytes = serve_run(slot.request, first + limit, bytes);
    } while (consumed_ - first < limit && bytes < bytes_in_round && has_request());

    set_serving(false);
    last_round_ = consumed_ - first;
    if (consumed_ == first) return false;
    // Before the program can see a completion, since it may then exit. Pairs with the acquire in Outbound::attend().
    channel_->consumed.store(consumed_, std::memory_order_release);
    // Pairs with the load in Outbound::recall_stalled_writes().
    if (rarely(std::exchange(serving_writes_, false))) channel_->serving_writes.store(false, std::memory_order_release);
    peer_.notify();
    // Having caught up with a stream, let it get ahead again. In lockstep, every slot would change hands twice.
    if (in_stream && consumed_ - first < limit && bytes < bytes_in_round) hold_off_.start(head_start_ns);
    return true;
}

// Serves up to the slot `end`. Returns `bytes`, plus those that it has taken.
[[gnu::flatten]] std::uint32_t Inbound::serve_run(const Request& first, std::uint32_t end,
                                                  std::uint32_t bytes) noexcept {
    SendRun run(first);
    Channel& channel = *channel_;
    std::uint32_t index = consumed_;
    for (; index != end && bytes < bytes_in_round; ++index) {
        Slot& slot = channel.slot(index);
        // Pairs with the release in Outbound::publish().
        if (rarely(slot.turn.load(std::memory_order_acquire) != index + 1 || !slot.is_short || slot.is_recalled()))
            break;
        __builtin_prefetch(&channel.slot(index + prefetch_distance));
        if (!run.serve(slot.request, payload_of(channel, slot))) break;
        bytes += slot.request.length;
    }
    consumed_ = index;
    return bytes;
}

Verdict Inbound::serve_in_full(Slot& slot, std::byte* bytes) noexcept {
    if (slot.is_plain_write()) {
        // Pairs with the marks and the load in Outbound::recall_stalled_writes().
        if (!std::exchange(serving_writes_, true)) channel_->serving_writes.exchange(true);
    }
    // An initiator's request must be seen in its turn, since it decides what becomes of those that follow.
    if (slot.recalled && slot.request.transport != Transport::dc) return {Outcome::resend};
    Request request;
    if (slot.is_short) {
        std::memcpy(&request, &slot.request, Slot::short_request);
        request.total = request.length;
        request.offset = 0;
        request.access_key = slot.addressed.access_key;
    } else {
        request = slot.request;
    }
    if (request.transport == Transport::dc) return serve_initiator(request, slot, bytes);
    return slot.carriage == Carriage::by_reference ? pull(request, slot) : Responder::serve(request, bytes);
}

// Keeps an initiator's requests in order, across all the targets of this process.
Verdict Inbound::serve_initiator(const Request& request, const Slot& slot, std::byte* bytes) noexcept {
    if (request.has(Request::chained) && std::ranges::count(refused_initiators_, request.source) != 0)
        return {Outcome::dropped};
    std::erase(refused_initiators_, request.source);
    try {
        if (refused_initiators_.size() == refused_initiators_.capacity())
            refused_initiators_.reserve(refused_initiators_.size() * 2 + 4);
    } catch (const std::bad_alloc&) {
        return {Outcome::later};
    }
    const Verdict verdict = slot.is_recalled()                        ? Verdict{Outcome::resend}
                            : slot.carriage == Carriage::by_reference ? pull(request, slot)
                                                                      : Responder::serve(request, bytes);
    if (!verdict.accepted() && verdict.outcome != Outcome::later) refused_initiators_.push_back(request.source);
    return verdict;
}

// Copies a request's data straight from the requester's memory.
Verdict Inbound::pull(const Request& request, const Slot& slot) noexcept {
    if (shared_copy_.helper_late()) return {Outcome::later};
    if (!peer_.can_copy() || !peer_.alive()) return {Outcome::resend};
    Responder responder(request);
    if (const Verdict verdict = responder.admit(); !verdict.accepted()) return verdict;
    if (responder.memory().any_indirect()) return {Outcome::resend};
    const Piece& last = *(responder.memory().end() - 1);
    const std::size_t tail = tail_length(address_of(last.address), last.length);
    {
        const Hazard hazard(peer_.ours(), request);
        if (slot.recalled.load(std::memory_order_relaxed)) return {Outcome::resend};
        std::uint64_t source = slot.reference.address;
        for (const Piece& piece : responder.memory()) {
            const auto length = static_cast<std::uint32_t>(piece.length - (&piece == &last ? tail : 0));
            if (piece.address != nullptr) {
                const int error = shared_copy_.worth_asking(length)
                                      ? shared_copy_.drive(qpn_of(request.destination), Direction::from_peer,
                                                           piece.address, source, length)
                                      : peer_.copy(Direction::from_peer, piece.address, source, length);
                if (error != 0) return {error == EINPROGRESS ? Outcome::later : Outcome::resend};
            }
            source += piece.length;
        }
    }
    const bool placed =
        last.address == nullptr ||
        try_copy<copy_in_order>(last.address + last.length - tail, slot.reference.last_bytes.end() - tail, tail);
    return placed ? responder.commit() : responder.memory_gone();
}

}  // namespace anyverbs::nic::local
