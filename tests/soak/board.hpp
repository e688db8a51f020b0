// The memory that the supervisor and its workers share. It has no locks, so any worker may be killed at any moment.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "soak/plan.hpp"
#include "support/device.hpp"

namespace anyverbs::soak {

struct Post {
    unsigned host;
    bool veteran;  // It is never killed, so its memory and descriptors show any leak.
    bool direct_copy;
};

inline constexpr std::array<Post, 6> posts{{
    {.host = 0, .veteran = true, .direct_copy = true},
    {.host = 0, .veteran = false, .direct_copy = true},
    {.host = 0, .veteran = false, .direct_copy = true},
    {.host = 0, .veteran = false, .direct_copy = false},
    {.host = 1, .veteran = true, .direct_copy = true},
    {.host = 1, .veteran = false, .direct_copy = true},
}};

// The route that an operation is eligible for. The NIC may still choose the ring.
enum class Route : std::uint8_t { ring, mapped, cross_memory, nic_thread, wire };
inline constexpr std::array route_names{"ring", "mapped", "cross-memory", "NIC thread", "RoCE"};

// What an end tells its peer.
struct Card {
    test::Address sender;
    test::Address receiver;
    std::uint32_t shared_queue;
    test::Remote window;
};

enum class Stage : std::uint8_t {
    closed,
    invited,
    created,   // Its card is there.
    ready,     // It is connected, and has posted receives.
    sent,      // All its operations have succeeded.
    finished,  // It has also received all of its peer's.
    quiet,     // Its queue pairs are gone, so nothing may touch its memory.
};

struct alignas(64) End {
    unsigned post;
    Card card;
    std::atomic<Stage> stage;
    std::atomic<std::uint32_t> posted;     // Raised before the call.
    std::atomic<std::uint32_t> succeeded;  // All operations before this one have.
    std::atomic<std::uint32_t> heard;      // The peer's messages that no longer need a receive.
};

// Two workers, or one with itself, between which the supervisor starts one session after another.
struct Lane {
    Plan plan;
    std::atomic<bool> disturbed;  // Set before anything that excuses an error completion.
    std::array<End, 2> ends;
};

struct Footprint {
    long descriptors;
    long shared_mappings;
    long heap_kib;
    long private_kib;
};

using Count = std::atomic<std::uint64_t>;

struct Tally {
    std::array<std::array<Count, route_names.size()>, type_names.size()> operations;  // That succeeded.
    std::array<Count, mishap_names.size()> mishaps;
    std::array<Count, remap_names.size()> remaps;
    Count bytes;
    Count failed;  // Operations that a disturbance ended with an error or a flush.
    Count lost;    // Messages of UC and UD, where the rules allow it.
    Count forks;
};

struct Board {
    std::array<Lane, posts.size() * (posts.size() + 1) / 2> lanes;
    Tally tally;
    // The supervisor raises a flag, and that worker lowers it when it has measured itself.
    std::array<std::atomic<bool>, posts.size()> measuring;
    std::array<Footprint, posts.size()> footprints;
    std::array<std::atomic<bool>, posts.size()> leaving;  // That worker is to exec.
    std::atomic<bool> over;
};

}  // namespace anyverbs::soak
