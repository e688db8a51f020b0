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
    const Bytes body = body_of(arrival);
    if (arrival.kind == Kind::short_message) {
        taken_.push_back({{std::pmr::new_delete_resource(), body.size()}, 0});
        std::ranges::copy(body, taken_.back().buffer.bytes().begin());
    } else {
        const RemoteBuffer source = RemoteBuffer::parse(body);
        if (source.length == 0) fail("Connection", EPROTO, "the peer announced a long message that is empty");
        const bool is_read = arrival.kind == Kind::long_message;
        taken_.push_back({buffers_.take(source.length), fetched_ + coming_.size() + 1});
        coming_.push_back(
            {taken_.back().buffer.bytes(), is_read ? std::optional(source) : std::nullopt, announced_bytes_});
        if (is_read) announced_bytes_ += source.length;
    }
    taken_bytes_ += taken_.back().buffer.bytes().size() + bookkeeping;
    release_oldest();
}

void Inbox::take_in(std::uint64_t until) {
    try {
        while (released_ < until && taken_bytes_ < budget_) take_oldest();
    } catch (const Error&) {  // The message stays where it is, and peek() reports why.
        take_cause();
    }
}

void Inbox::fetch_long() {
    take_in(last_long_);
    for (Coming& message : coming_) {
        if (!message.source || peer_copied_ <= message.start) continue;
        const std::uint64_t ready = std::min<std::uint64_t>(peer_copied_ - message.start, message.room.size());
        if (ready == message.asked) continue;
        const Move part{reinterpret_cast<std::uintptr_t>(message.room.data()) + message.asked,
                        message.source->address + message.asked,
                        ready - message.asked,
                        buffers_.local_key(message.room),
                        message.source->key,
                        0};
        message.last_read = transfers_.add(Transfers::Lane::mail, {.kind = Job::Kind::read, .only = part});
        message.asked = ready;
    }
    note_whole();
}

void Inbox::note_whole() {
    for (; !coming_.empty(); coming_.pop_front(), ++fetched_) {
        const Coming& message = coming_.front();
        const bool is_whole = message.source ? message.asked == message.room.size() &&
                                                   message.last_read <= transfers_.succeeded(Transfers::Lane::mail)
                                             : std::cmp_greater(peer_written_, fetched_);
        if (!is_whole) break;
    }
    granted_ = std::max(granted_, fetched_);
}

// Only the oldest long message has one. Each notice repeats it, in case an earlier one was lost.
Bytes Inbox::grant() {
    if (!awaits_write()) return {};
    granted_ = fetched_ + 1;
    store(grant_.data(), static_cast<std::uint32_t>(granted_));
    std::ranges::copy(buffers_.remote(coming_.front().room).serialize(), grant_.begin() + 4);
    return grant_;
}

std::optional<Bytes> Inbox::peek(bool may_fetch) {
    if (taken_.empty()) {
        if (released_ == arrived_) return std::nullopt;
        if (oldest().kind == Kind::short_message) return body_of(oldest());
        if (!may_fetch) return std::nullopt;
        take_oldest();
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
