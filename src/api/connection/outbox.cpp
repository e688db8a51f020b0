#include "api/connection/outbox.hpp"

namespace anyverbs::detail {

using protocol::Header;
using protocol::Kind;
using protocol::slot_size;
using protocol::window;

namespace {

constexpr std::size_t most_long = 8;
constexpr std::size_t part_size = 4 << 20;

}  // namespace

void Outbox::open() {
    slots_ = make_slots(rails_.domain(), window);
    slot_keys_ = rails_.local_keys(slots_.slice().key).value_or(RailKeys{});
}

bool Outbox::has_room(std::size_t size) const {
    const bool has_buffer = size <= protocol::longest_body || outgoing_.empty() ||
                            (outgoing_messages_ < most_long && outgoing_bytes_ + size <= budget_);
    return slotted_ == accepted_ && has_free_slot() && has_buffer;
}

void Outbox::add(Bytes message, Barrier barrier, Ticket ticket) {
    const bool is_long = message.size() > protocol::longest_body;
    Buffer buffer = is_long ? buffers_.take(message.size()) : Buffer();
    if (ticket != 0 && !has_room(message.size())) {
        forget_holds();
        holds_.push_back({ticket, accepted_ + 1, is_long ? long_accepted() : 0});
    }
    if (!is_long) return accept(Kind::short_message, message, barrier);
    copying_ = {std::move(buffer), barrier, message.size(), long_accepted()};
    outgoing_bytes_ += message.size();
    ++outgoing_messages_;
    copy_more(message);
}

bool Outbox::copy_more(Bytes message) {
    if (copying_.left == 0) return false;
    const std::size_t length = std::min(copying_.left, part_size);
    std::size_t place = copying_.used;
    if (copying_.free_places.empty()) {
        copying_.used += length;
    } else {
        place = copying_.free_places.back();
        copying_.free_places.pop_back();
    }
    const std::span part = copying_.message.bytes().subspan(place, length);
    copy_bytes(message.last(copying_.left).first(length), part.data());
    copying_.left -= length;
    outgoing_.push_back({copying_.left == 0 ? std::move(copying_.message) : Buffer(), place});

    std::array<std::byte, RemoteBuffer::serialized_size + 8> body;
    copy_bytes(buffers_.remote(part).serialize(), body.data());
    store(&body[RemoteBuffer::serialized_size], std::uint64_t{message.size()});
    accept(Kind::part, body, copying_.barrier);
    return true;
}

void Outbox::offer(const Slice& message, Ticket ticket) {
    outgoing_.push_back({{}, 0, message, ticket});
    accept(Kind::offer, RemoteBuffer{.length = message.length}.serialize(), {ticket - 1, false});
}

void Outbox::accept(Kind kind, Bytes body, Barrier barrier) {
    if (slotted_ == accepted_ && has_free_slot()) {
        put_in_slot(kind, body, barrier);
    } else {
        waiting_.push_back({kind, {body.begin(), body.end()}, barrier});
    }
    ++accepted_;
}

void Outbox::put_in_slot(Kind kind, Bytes body, Barrier barrier) {
    const std::size_t place = slotted_ % window;
    copy_bytes(body, &slots_.as()[place * slot_size + Header::size]);
    letters_[place] = {
        Letter::State::unsent, kind, 0, static_cast<std::uint32_t>(Header::size + body.size()), slotted_++, barrier};
}

Outbox::Letter* Outbox::next_to_post() {
    for (; !waiting_.empty() && has_free_slot(); waiting_.pop_front())
        put_in_slot(waiting_.front().kind, waiting_.front().body, waiting_.front().barrier);
    if (rails_[rails_.first_live()].in_flight() >= Rail::send_depth) return nullptr;
    if (to_repeat_ != 0) {
        --to_repeat_;
        return &*std::ranges::find(letters_, Letter::State::to_repeat, &Letter::state);
    }
    if (posted_ == slotted_) return nullptr;
    Letter& letter = letters_[posted_ % window];
    constexpr auto lane = Transfers::Lane::program;
    const bool trails = letter.barrier.may_trail && rails_.keep_order();
    if (letter.barrier.ticket > (trails ? transfers_.posted(lane) : transfers_.succeeded(lane))) return nullptr;
    ++posted_;
    return &letter;
}

void Outbox::send(Letter& letter, Header header) {
    const auto place = static_cast<std::uint32_t>(letter.number % window);
    std::byte* packet = &slots_.as()[place * slot_size];
    header.kind = letter.kind;
    tell(header);
    header.number = static_cast<std::uint32_t>(letter.number);
    header.put(packet);
    letter.state = Letter::State::in_flight;
    letter.rail = rails_.first_live();
    rails_[letter.rail].send({reinterpret_cast<std::uintptr_t>(packet), letter.length, slot_keys_[letter.rail]},
                             tag(Purpose::message, place));
}

void Outbox::complete(const Completion& completion) {
    letters_[value_of(completion)].state = Letter::State::delivered;
    delivered_ = delivered();
    while (delivered_ != posted_ && letters_[delivered_ % window].state == Letter::State::delivered) ++delivered_;
}

void Outbox::tell(Header& header) {
    if (header.kind == Kind::notice) header.number = static_cast<std::uint32_t>(told_written_ = written());
    if (header.kind == Kind::goodbye) header.number = static_cast<std::uint32_t>(accepted_);
}

bool Outbox::hear_news(const Header& header) {
    const std::int64_t released = protocol::widen(peer_released_, header.released);
    const std::int64_t fetched = protocol::widen(fetched_, header.fetched);
    if (std::cmp_greater(released, posted_) || std::cmp_greater(fetched, long_accepted())) return false;
    if (std::cmp_greater(released, peer_released_)) peer_released_ = released;
    for (; std::cmp_less(fetched_, fetched); ++fetched_, outgoing_.pop_front()) {
        const Outgoing& oldest = outgoing_.front();
        if (copying_.left != 0 && fetched_ >= copying_.first_part) copying_.free_places.push_back(oldest.place);
        outgoing_bytes_ -= oldest.message.bytes().size();
        if (!oldest.message.bytes().empty()) --outgoing_messages_;
        if (oldest.ticket == 0) continue;
        if (written() <= fetched_) return false;  // The device may still be reading it.
        transfers_.release(oldest.ticket);
    }
    return true;
}

bool Outbox::take_grant(Bytes body) try {
    if (body.size() != 4 + RemoteBuffer::serialized_size) return false;
    const std::int64_t number = protocol::widen(fetched_, load<std::uint32_t>(body.data()));
    if (std::cmp_less_equal(number, std::max(granted_, fetched_))) return true;
    if (std::cmp_not_equal(number, fetched_ + 1) || outgoing_.empty() || outgoing_.front().ticket == 0) return false;
    const Slice& source = outgoing_.front().offered;
    const RemoteBuffer room = RemoteBuffer::parse(body.subspan(4));
    granted_before_ = std::exchange(granted_, number);
    write_ = transfers_.add(Transfers::Lane::mail,
                            {.kind = Job::Kind::write,
                             .only = {source.address, room.address, source.length, source.key, room.key, 0},
                             .placeholder = outgoing_.front().ticket});
    return true;
} catch (const Error&) {
    return false;
}

// Even one that has completed: the peer's device may have failed before its program saw it.
void Outbox::repeat_those_on(unsigned rail) {
    for (Letter& letter : letters_) {
        const bool is_sent = letter.state == Letter::State::in_flight || letter.state == Letter::State::delivered;
        if (!is_sent || letter.length == 0 || letter.rail != rail) continue;
        letter.state = letter.number < peer_released_ ? Letter::State::delivered : Letter::State::to_repeat;
        if (letter.state == Letter::State::to_repeat) ++to_repeat_;
    }
}

}  // namespace anyverbs::detail
