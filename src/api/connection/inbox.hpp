// The messages that come to a connection: puts them in order, drops those that come twice, and fetches the long ones.
#pragma once

#include <deque>
#include <optional>

#include "api/connection/buffers.hpp"
#include "api/connection/transfers.hpp"

namespace anyverbs::detail {

class Inbox {
public:
    Inbox(Rails& rails, Transfers& transfers, Buffers& buffers, std::size_t budget)
        : rails_(rails), transfers_(transfers), buffers_(buffers), budget_(budget) {}

    // It keeps the receive, or posts it again. False if the peer had no credit for it.
    bool arrive(const protocol::Header& header, unsigned rail, std::uint32_t slot, std::uint32_t length);
    void note_written(std::uint32_t offer) {
        peer_written_ = std::max(peer_written_, protocol::widen(peer_written_, offer));
    }
    // Starts on the long messages that the budget has room for, and notes those that have become whole.
    void fetch() {
        if (last_long_ > released_ || !coming_.empty()) fetch_long();
    }
    // Moves all messages out of their receives as far as the budget goes, so that the peer can send more.
    void take_in() { take_in(arrived_); }

    // The next message, if all of it is here. It stays valid until any other call.
    std::optional<Bytes> peek();
    // Starts on the next message if it is long, whatever the budget. False if there is nothing to start on.
    bool fetch_next();
    void pop();

    // Fills in its part of a header that is about to be sent.
    void tell(protocol::Header& header) {
        header.released = told_released_ = static_cast<std::uint32_t>(released_);
        header.fetched = told_fetched_ = static_cast<std::uint32_t>(fetched_);
    }
    [[nodiscard]] bool owes_notice() const {
        return static_cast<std::uint32_t>(released_) - told_released_ >= protocol::window / 2 ||
               static_cast<std::uint32_t>(fetched_) != told_fetched_ || (awaits_write() && granted_ == fetched_);
    }
    // The body of a notice.
    Bytes grant();

    // When the connection has ended. False if some of the `sent` messages cannot be received.
    bool close(std::optional<std::uint32_t> sent);

private:
    // A message that is still in its receive.
    struct Arrival {
        bool is_here = false;
        protocol::Kind kind{};
        std::uint8_t rail = 0;
        std::uint32_t slot = 0;
        std::uint32_t length = 0;
    };
    struct Taken {
        Buffer buffer;
        std::uint64_t whole_at;  // It is whole once this many parts and offers are.
    };
    // A part or an offer that is not whole yet.
    struct Coming {
        MutableBytes room;
        Ticket read;  // An offer has none.
    };

    [[nodiscard]] Arrival& oldest() { return arrivals_[released_ % protocol::window]; }
    [[nodiscard]] Bytes body_of(const Arrival& arrival) const {
        return rails_[arrival.rail].received(arrival.slot, arrival.length).subspan(protocol::Header::size);
    }
    [[nodiscard]] bool awaits_write() const { return !coming_.empty() && coming_.front().read == 0; }
    void release_oldest();
    void take_oldest();
    void take_long(const Arrival& arrival);
    void take_in(std::uint64_t until);
    void fetch_long();
    void note_whole();

    Rails& rails_;
    Transfers& transfers_;
    Buffers& buffers_;
    std::size_t budget_;

    std::array<Arrival, protocol::window> arrivals_{};  // A ring from `released_`, with no gap up to `arrived_`.
    std::uint64_t arrived_ = 0;
    std::uint64_t released_ = 0;
    std::uint64_t last_long_ = 0;  // `arrived_` just after the latest long message.
    std::deque<Taken> taken_;      // Older than all arrivals.
    std::size_t taken_bytes_ = 0;

    std::span<std::byte> unannounced_;  // The rest of the last message taken, if more of its parts are to come.
    std::deque<Coming> coming_;
    std::uint64_t fetched_ = 0;
    std::uint64_t granted_ = 0;
    std::int64_t peer_written_ = 0;
    std::uint32_t told_released_ = 0;
    std::uint32_t told_fetched_ = 0;
    std::array<std::byte, 4 + RemoteBuffer::serialized_size> grant_{};
};

}  // namespace anyverbs::detail
