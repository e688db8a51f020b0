// One process of another host. All connections to it fill one socket, so they share an allowance and take turns at it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "nic/base/intrusive_list.hpp"

namespace anyverbs::nic::roce {

class TxConnection;

struct RemoteProcess {
    // Most of what is in flight on a long path is on the way, and not in the socket.
    [[nodiscard]] bool is_far() const noexcept { return shortest_trip_ns >= 1'000'000; }
    [[nodiscard]] std::uint64_t allowance() const noexcept {
        return is_far() ? std::max<std::uint64_t>(room, 4 << 20) : room;
    }
    [[nodiscard]] bool is_full() const noexcept { return in_flight >= allowance(); }

    void on_round_trip(std::uint64_t time_ns) noexcept {
        shortest_trip_ns = round_trip_ns == 0 ? time_ns : std::min(shortest_trip_ns + shortest_trip_ns / 16, time_ns);
        round_trip_ns = round_trip_ns == 0 ? time_ns : (3 * round_trip_ns + time_ns) / 4;
        longest_trip_ns = time_ns;
    }

    std::uint64_t room = 0;  // In bytes, with each packet counted as a whole MTU, read responses too.
    std::uint64_t in_flight = 0;
    std::uint64_t round_trip_ns = 0;     // Zero until one has been timed.
    std::uint64_t shortest_trip_ns = 0;  // Of late.
    // What the last one took at most. An answer to a packet that has been sent twice tells no more than that.
    std::uint64_t longest_trip_ns = 0;
    std::uint64_t answered_ns = 0;
    IntrusiveList<TxConnection> waiting;
    const TxConnection* called = nullptr;  // It has left `waiting`, and goes before those that are still there.
};

}  // namespace anyverbs::nic::roce
