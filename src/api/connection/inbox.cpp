#include "api/connection/inbox.hpp"

namespace anyverbs::detail {

using protocol::Kind;
using protocol::window;

namespace {

// What a message costs in memory besides its bytes, so that empty ones too use up the budget.
constexpr std::size_t bookkeeping = 64;

}  // namespace

bool Inbox::arrive(const protocol::Header& header, unsigned rail, std::uint32_t slot, std::uint32_t length) {
    const std::int64_t place = protocol::widen(arrived_, header.number);
    if (std::cmp_greater_equal(place, released_ + window)) return false;
    Arrival& arrival = arrivals_[header.number % window];
    if (std::cmp_less(place, arrived_) || arrival.is_here) {
        rails_[rail].post_receive(slot);
        return true;
    }
    arrival = {true, header.kind, static_cast<std::uint8_t>(rail), slot, length};
    while (arrived_ != released_ + window && arrivals_[arrived_ % window].is_here) {
        if (arrivals_[arrived_++ % window].kind != Kind::short_message) last_long_ = arrived_;
    }
    return true;
}

void Inbox::release_oldest() {
    Arrival& arrival = oldest();
    arrival.is_here = false;
    rails_[arrival.rail].post_receive(arrival.slot);
    ++released_;
}

void Inbox::take_oldest() {
    const Arrival& arrival = oldest();
    if (arrival.kind != Kind::part && !unannounced_.empty())
        fail("Connection", EPROTO, "the peer left a message unfinished");
    if (arrival.kind == Kind::short_message) {
        const Bytes body = body_of(arrival);
        taken_.push_back({{std::pmr::new_delete_resource(), body.size()}, 0});
        copy_bytes(body, taken_.back().buffer.bytes().data());
        taken_bytes_ += body.size() + bookkeeping;
    } else {
        take_long(arrival);
    }
    release_oldest();
}

void Inbox::take_long(const Arrival& arrival) {
    constexpr std::size_t form = RemoteBuffer::serialized_size;
    const Bytes body = body_of(arrival);
    const bool is_part = arrival.kind == Kind::part;
    if (body.size() != (is_part ? form + 8 : form))
        fail("Connection", EPROTO, "the peer announced a long message wrongly");
    const RemoteBuffer source = RemoteBuffer::parse(body.first(form));
    const std::uint64_t left = !unannounced_.empty() ? unannounced_.size()
                               : is_part             ? load<std::uint64_t>(&body[form])
                                                     : source.length;
    if (source.length == 0 || source.length > left)
        fail("Connection", EPROTO, "the peer announced a part that does not fit its message");
    if (unannounced_.empty()) {
        taken_.push_back({buffers_.take(left), UINT64_MAX});
        taken_bytes_ += left + bookkeeping;
        unannounced_ = taken_.back().buffer.bytes();
    }
    const std::span room = std::exchange(unannounced_, unannounced_.subspan(source.length)).first(source.length);
    const Move move{reinterpret_cast<std::uintptr_t>(room.data()),
                    source.address,
                    room.size(),
                    buffers_.local_key(room),
                    source.key,
                    0};
    coming_.push_back(
        {room, is_part ? transfers_.add(Transfers::Lane::mail, {.kind = Job::Kind::read, .only = move}) : 0});
    if (unannounced_.empty()) taken_.back().whole_at = fetched_ + coming_.size();
}

void Inbox::take_in(std::uint64_t until) {
    try {
        while (released_ < until && (taken_bytes_ < budget_ || !unannounced_.empty())) take_oldest();
    } catch (const Error&) {  // The message stays where it is, and fetch_next() reports why.
        take_cause();
    }
}

void Inbox::fetch_long() {
    take_in(last_long_);
    note_whole();
}

bool Inbox::fetch_next() {
    if (released_ == arrived_ || (!taken_.empty() && unannounced_.empty())) return false;
    take_oldest();
    return true;
}

void Inbox::note_whole() {
    for (; !coming_.empty(); coming_.pop_front(), ++fetched_) {
        const Ticket read = coming_.front().read;
        if (read != 0 ? read > transfers_.succeeded(Transfers::Lane::mail)
                      : std::cmp_less_equal(peer_written_, fetched_))
            break;
    }
    granted_ = std::max(granted_, fetched_);
}

// Only an offer with nothing before it has one. Each notice repeats it, in case an earlier one was lost.
Bytes Inbox::grant() {
    if (!awaits_write()) return {};
    granted_ = fetched_ + 1;
    store(grant_.data(), static_cast<std::uint32_t>(granted_));
    std::ranges::copy(buffers_.remote(coming_.front().room).serialize(), grant_.begin() + 4);
    return grant_;
}

std::optional<Bytes> Inbox::peek() {
    if (taken_.empty()) {
        if (released_ == arrived_ || oldest().kind != Kind::short_message) return std::nullopt;
        return body_of(oldest());
    }
    if (taken_.front().whole_at > fetched_) return std::nullopt;
    return taken_.front().buffer.bytes();
}

void Inbox::pop() {
    if (taken_.empty()) return release_oldest();
    taken_bytes_ -= taken_.front().buffer.bytes().size() + bookkeeping;
    taken_.pop_front();
}

// A long message that is not whole is lost, and so that there is no gap, all after it are too.
bool Inbox::close(std::optional<std::uint32_t> sent) {
    note_whole();
    coming_.clear();
    unannounced_ = {};
    const auto unread = std::ranges::find_if(taken_, [&](const Taken& message) { return message.whole_at > fetched_; });
    std::uint64_t kept = released_;
    while (unread == taken_.end() && kept < arrived_ && arrivals_[kept % window].kind == Kind::short_message) ++kept;
    const bool has_all =
        unread == taken_.end() && kept == arrived_ && (!sent || *sent == static_cast<std::uint32_t>(kept));
    taken_.erase(unread, taken_.end());
    arrived_ = kept;
    last_long_ = 0;
    return has_all;
}

}  // namespace anyverbs::detail
