// The switch's memory, which follows the Topology in the fabric's file. Untouched parts take no room.
//
// A process with a raw packet queue pair has a seat. With it come a table for its rules, and a ring from each seat.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "nic/base/system.hpp"
#include "nic/links/eswitch/rule_table.hpp"
#include "settings/topology.hpp"

namespace anyverbs::nic::eswitch {

inline constexpr std::uint32_t seats = 128;
inline constexpr std::uint32_t ring_bytes = 2 << 20;
// A sender waits while so many of its frames, or half a ring, are unread.
inline constexpr std::uint32_t window = 256;

struct alignas(apart) Station {
    // Zero until its process has a rule. The release store pairs with the acquire in Peers::meet_all().
    std::atomic<std::uint32_t> incarnation;
    std::atomic<std::uint32_t> host;  // Its row of the Topology.
    std::atomic<std::uint32_t> poll_state;
    std::atomic<bool> is_past_window;  // A sender may have more than that unread.
    std::array<std::atomic<std::uint64_t>, seats / 64> senders;
};

// How far one end of a ring has come. They are never reset, so a seat can change hands at any moment.
// Without the alignment, clang would call libatomic to load one.
struct alignas(std::uint64_t) RingMark {
    std::uint32_t bytes;
    std::uint32_t frames;
};

struct RingMarks {
    alignas(apart) std::atomic<RingMark> written;
    alignas(apart) std::atomic<RingMark> read;
};

struct Board {
    std::atomic<std::uint32_t> last_serial;
    alignas(apart) std::atomic<std::uint32_t> generation;  // It changes when a station gets an incarnation.
    std::array<Station, seats> stations;
    std::array<std::array<RingMarks, seats>, seats> marks;  // By receiver, and then by sender.

    // Never zero.
    std::uint32_t next_serial() noexcept {
        const std::uint32_t serial = ++last_serial;
        return serial != 0 ? serial : ++last_serial;
    }
};

inline constexpr std::uint64_t largest_page = 1 << 16;
inline constexpr std::uint64_t board_offset = round_up<std::uint64_t>(sizeof(settings::Topology), largest_page);
inline constexpr std::uint64_t table_bytes = round_up<std::uint64_t>(sizeof(RuleTable), largest_page);
inline constexpr std::uint64_t seat_bytes = table_bytes + std::uint64_t{seats} * ring_bytes;

constexpr std::uint64_t table_offset(std::uint32_t seat) noexcept {
    return board_offset + round_up<std::uint64_t>(sizeof(Board), largest_page) + seat * seat_bytes;
}
constexpr std::uint64_t ring_offset(std::uint32_t receiver, std::uint32_t sender) noexcept {
    return table_offset(receiver) + table_bytes + std::uint64_t{sender} * ring_bytes;
}

// This process's place at the switch.
struct Seat {
    const Descriptor& file;
    Board& board;
    std::uint32_t number;

    [[nodiscard]] Station& station() const noexcept { return board.stations[number]; }
};

}  // namespace anyverbs::nic::eswitch
