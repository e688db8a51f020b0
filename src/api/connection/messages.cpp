// A session's messages, by the rules of protocol.hpp.
#include <algorithm>

#include "api/connection/session.hpp"
#include "api/failure.hpp"

namespace anyverbs::detail {

using protocol::slot_size;
using protocol::window;

namespace {

// What a message costs in memory besides its bytes, so that empty ones too use up the budget.
constexpr std::size_t bookkeeping = 64;

}  // namespace

MemoryPool& Session::pool() {
    if (!pool_) pool_ = MemoryPool(id_.domain(), Access::local_write | Access::remote_read);
    return pool_;
}

std::uint32_t Session::header(protocol::Kind kind) {
    owed_.kind = kind;
    return std::exchange(owed_, {}).pack();
}

bool Session::can_send(std::size_t size) const {
    const bool has_buffer = size <= slot_size || outgoing_.empty() ||
                            (outgoing_.size() < protocol::most_long && outgoing_bytes_ + size <= options_.send_buffer);
    return established_ && is_open() && !broken_ && credits_ != 0 && sent_ - delivered_ < window && waiting_.empty() &&
           in_flight_ < work_depth && has_buffer;
}

void Session::send(Bytes message) {
    auto kind = protocol::Kind::short_message;
    std::array<std::byte, RemoteBuffer::serialized_size> announcement;
    if (message.size() > slot_size) {
        const MutableBytes copy = outgoing_.emplace_back(pool().raw(), message.size()).bytes();
        std::ranges::copy(message, copy.begin());
        outgoing_bytes_ += copy.size();
        ++long_sent_;
        kind = protocol::Kind::long_message;
        announcement = pool_.remote(copy).serialize();
        message = announcement;
    }
    const bool is_inlined = message.size() <= inline_size_;
    Slice source = Slice::unregistered(message);
    if (!is_inlined) {
        source = send_slot(sent_ % window).slice(0, message.size());
        std::ranges::copy(message, reinterpret_cast<std::byte*>(source.address));
    }
    post(Work::send(source).id(tag(Purpose::message)).immediate(header(kind)).inlined(is_inlined));
    --credits_;
    ++sent_;
}

void Session::send_notice() {
    const bool is_due = closing_ || owed_.credits >= window / 2 || owed_.fetched != 0;
    if (!is_due || ended_ || goodbye_posted_ || in_flight_ == send_depth) return;
    const auto kind = closing_ ? protocol::Kind::goodbye : protocol::Kind::notice;
    post(Work().id(tag(closing_ ? Purpose::goodbye : Purpose::notice)).immediate(header(kind)));
    goodbye_posted_ = closing_;
}

void Session::post_receive(std::uint32_t slot) {
    if (!ended_ && !pair_->post(Receive(receive_slot(slot), tag(Purpose::receive, slot)))) note_refusal();
}

void Session::arrive(const Completion& completion) {
    const auto immediate = completion.immediate();
    const auto told = protocol::Header::unpack(immediate.value_or(UINT32_MAX));
    if (told.kind > protocol::Kind::goodbye || completion.opcode() != Opcode::receive) {
        return note_breach("sent something that is not a message");
    }
    if (credits_ + told.credits > window || told.fetched > outgoing_.size()) {
        return note_breach("acknowledged more than was sent");
    }
    established_ = true;  // Data can overtake the connection manager's last word.
    credits_ += told.credits;
    for (int i = 0; i < told.fetched; ++i) {
        outgoing_bytes_ -= outgoing_.front().bytes().size();
        outgoing_.pop_front();
    }

    const Arrival arrival{static_cast<std::uint32_t>(completion.id()), completion.length(),
                          told.kind == protocol::Kind::long_message};
    heard_goodbye_ |= told.kind == protocol::Kind::goodbye;
    if (told.kind >= protocol::Kind::notice) return post_receive(arrival.slot);
    if (arrived_ - released_ == window) return note_breach("sent more than it had credit for");
    arrivals_[arrived_++ % window] = arrival;
    if (arrival.is_long) last_long_ = arrived_;
}

void Session::release_oldest() {
    post_receive(arrivals_[released_ % window].slot);
    ++released_;
    ++owed_.credits;
}

void Session::take_oldest() {
    const Arrival& arrival = arrivals_[released_ % window];
    if (!arrival.is_long) {
        const Buffer& copy = taken_.emplace_back(std::pmr::new_delete_resource(), arrival.size);
        std::ranges::copy(bytes_of(arrival), copy.bytes().begin());
    } else {
        const RemoteBuffer source = RemoteBuffer::parse(bytes_of(arrival));
        if (source.length <= slot_size) fail("Connection", EPROTO, "the peer announced a long message that is short");
        Buffer& copy = taken_.emplace_back(pool().raw(), source.length);
        copy.fetch = ++fetches_started_;
        for (std::uint64_t done = 0; done < source.length;) {
            const std::uint64_t size = std::min<std::uint64_t>(source.length - done, longest_operation_);
            Work read = Work::read(pool_.slice(copy.bytes().subspan(done, size)), source.slice(done, size));
            done += size;
            enqueue(read.id(tag(Purpose::fetch, done == source.length ? 1 : 0)));
        }
    }
    taken_bytes_ += taken_.back().bytes().size() + bookkeeping;
    release_oldest();
}

void Session::take_in(std::uint64_t until) {
    if (!is_open()) return;
    try {
        while (released_ < until && taken_bytes_ < options_.receive_buffer) take_oldest();
    } catch (const Error&) {  // The message stays where it is, and peek() reports why.
        take_cause();
    }
    if (established_) send_notice();
}

std::optional<Bytes> Session::peek() {
    if (taken_.empty()) {
        if (released_ == arrived_) return std::nullopt;
        const Arrival& arrival = arrivals_[released_ % window];
        if (!arrival.is_long) return bytes_of(arrival);
        if (!is_open()) return std::nullopt;
        take_oldest();
    }
    if (taken_.front().fetch > fetches_done_) return std::nullopt;
    return taken_.front().bytes();
}

void Session::pop() {
    if (taken_.empty()) {
        release_oldest();
    } else {
        taken_bytes_ -= taken_.front().bytes().size() + bookkeeping;
        taken_.pop_front();
    }
    if (last_long_ > released_) take_in(last_long_);
    if (is_open()) send_notice();
}

}  // namespace anyverbs::detail
