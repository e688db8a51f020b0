// The messages that leave a connection. Each keeps its slot until the peer has released it, so that it can be sent
// again if its rail is lost.
#pragma once

#include <deque>
#include <vector>

#include "api/connection/buffers.hpp"
#include "api/connection/transfers.hpp"

namespace anyverbs::detail {

class Outbox {
public:
    // A message goes when the program's operations up to this one have finished. If `may_trail`, it is enough that they
    // are ahead of it on a queue pair that keeps order.
    struct Barrier {
        Ticket ticket;
        bool may_trail;
    };

    Outbox(Rails& rails, Transfers& transfers, Buffers& buffers, std::size_t budget)
        : rails_(rails), transfers_(transfers), buffers_(buffers), budget_(budget) {}

    // Once the rails have their domain.
    void open();
    [[nodiscard]] bool is_open() const { return static_cast<bool>(slots_); }

    // Whether send() may take a message. The two below take one even if not.
    [[nodiscard]] bool has_room(std::size_t size) const;
    // Of a long message it copies only the first part, so that the peer can read that meanwhile. Call copy_more() with
    // the same message until it is false. If there was no room, it holds `ticket` back for as long as send() would
    // wait.
    void add(Bytes message, Barrier barrier, Ticket ticket);
    bool copy_more(Bytes message);
    // The placeholder with that ticket is released when the peer has the bytes.
    void offer(const Slice& message, Ticket ticket);

    [[nodiscard]] bool holds_back(Ticket ticket) {
        forget_holds();
        return !holds_.empty() && holds_.front().ticket <= ticket;
    }
    // Whether some ticket may be waiting for the peer to receive.
    [[nodiscard]] bool is_backed_up() { return !waiting_.empty() || holds_back(UINT64_MAX); }

    // `base` gives a header with all that is not the outbox's.
    template <class Base>
    void post(const Base& base) {
        while (Letter* letter = posted_ != accepted_ || to_repeat_ != 0 ? next_to_post() : nullptr)
            send(*letter, base());
    }
    void complete(const Completion& completion);
    // These two are false if the peer has broken the protocol.
    bool hear(const protocol::Header& header) {
        const bool has_news = header.released != static_cast<std::uint32_t>(peer_released_) ||
                              header.fetched != static_cast<std::uint32_t>(fetched_);
        return !has_news || hear_news(header);
    }
    bool take_grant(Bytes body);
    // For a rail that has been closed while others go on.
    void repeat_those_on(unsigned rail);

    // Fills in its part of a header that is about to be sent.
    void tell(protocol::Header& header);
    [[nodiscard]] bool owes_notice() const { return told_written_ != written(); }

    [[nodiscard]] std::uint64_t accepted() const { return accepted_; }
    [[nodiscard]] std::uint64_t delivered() const { return std::max(delivered_, peer_released_); }
    [[nodiscard]] bool has_none_in_flight() const { return delivered() == posted_; }
    [[nodiscard]] std::uint64_t long_accepted() const { return fetched_ + outgoing_.size(); }
    [[nodiscard]] std::uint64_t long_delivered() const { return fetched_; }

private:
    struct Letter {
        enum class State : std::uint8_t { unsent, in_flight, to_repeat, delivered };

        State state = State::delivered;
        protocol::Kind kind{};
        std::uint8_t rail = 0;
        std::uint32_t length = 0;
        std::uint64_t number = 0;
        Barrier barrier{};
    };
    // One that has no slot yet.
    struct Waiting {
        protocol::Kind kind;
        std::vector<std::byte> body;
        Barrier barrier;
    };
    // It lasts until so many letters have had a slot, and the peer has so many parts and offers.
    struct Hold {
        Ticket ticket;
        std::uint64_t slotted;
        std::uint64_t fetched;
    };
    // A part or an offer that the peer does not have yet.
    struct Outgoing {
        Buffer message;  // With its last part.
        std::size_t place = 0;
        Slice offered{};
        Ticket ticket = 0;
    };
    // The long message that is being copied. The place of a part that has been read is used again, since it is likely
    // to be in a cache.
    struct Copying {
        Buffer message;
        Barrier barrier{};
        std::size_t left = 0;
        std::uint64_t first_part = 0;
        std::size_t used = 0;
        std::vector<std::size_t> free_places{};
    };

    [[nodiscard]] bool has_free_slot() const {
        return slotted_ - peer_released_ < protocol::window &&
               letters_[slotted_ % protocol::window].state == Letter::State::delivered;
    }
    [[nodiscard]] std::uint64_t written() const {
        return write_ <= transfers_.succeeded(Transfers::Lane::mail) ? granted_ : granted_before_;
    }
    void forget_holds() {
        while (!holds_.empty() && holds_.front().slotted <= slotted_ && holds_.front().fetched <= fetched_)
            holds_.pop_front();
    }
    void accept(protocol::Kind kind, Bytes body, Barrier barrier);
    void put_in_slot(protocol::Kind kind, Bytes body, Barrier barrier);
    Letter* next_to_post();
    void send(Letter& letter, protocol::Header header);
    bool hear_news(const protocol::Header& header);

    Rails& rails_;
    Transfers& transfers_;
    Buffers& buffers_;
    std::size_t budget_;
    MemoryRegion slots_;
    RailKeys slot_keys_{};

    std::array<Letter, protocol::window> letters_{};
    std::deque<Waiting> waiting_;
    std::deque<Hold> holds_;
    // Counts of messages, each at most the one before.
    std::uint64_t accepted_ = 0;
    std::uint64_t slotted_ = 0;
    std::uint64_t posted_ = 0;
    std::uint64_t delivered_ = 0;
    std::uint64_t peer_released_ = 0;
    std::uint32_t to_repeat_ = 0;

    std::deque<Outgoing> outgoing_;
    std::size_t outgoing_bytes_ = 0;
    std::uint64_t fetched_ = 0;
    std::size_t outgoing_messages_ = 0;
    Copying copying_;
    // The numbers, from 1, of the last two offers that have had a grant, and the write of the last.
    std::uint64_t granted_ = 0;
    std::uint64_t granted_before_ = 0;
    Ticket write_ = 0;
    std::uint64_t told_written_ = 0;
};

}  // namespace anyverbs::detail
