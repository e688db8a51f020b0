// The memory that the supervisor and its workers share. It has no locks, so any worker may be killed at any moment.
#pragma once

#include <netinet/in.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "soak/plan.hpp"
#include "support/device.hpp"

namespace anyverbs::soak {

// Each island is a fabric of its own, and is named for what lies between its hosts.
struct Post {
    Path island;
    unsigned host = 0;
    bool veteran = false;  // It is never killed, so its memory and descriptors show any leak.
    bool direct_copy = true;
};

inline constexpr std::array<Post, 10> posts{{
    {.island = Path::one_host, .veteran = true},
    {.island = Path::one_host},
    {.island = Path::one_host},
    {.island = Path::one_host, .direct_copy = false},
    {.island = Path::simulated_hosts, .veteran = true},
    {.island = Path::simulated_hosts},
    {.island = Path::simulated_hosts, .host = 1},
    {.island = Path::roce, .veteran = true},
    {.island = Path::roce},
    {.island = Path::roce, .host = 1},
}};

// Calls `visit` with each pair of posts of one island, and each post with itself.
constexpr void for_each_pair(auto visit) {
    for (unsigned first = 0; first < posts.size(); ++first) {
        for (unsigned second = first; second < posts.size(); ++second) {
            if (posts.at(first).island == posts.at(second).island) visit(first, second);
        }
    }
}

inline constexpr std::size_t lane_count = [] {
    std::size_t count = 0;
    for_each_pair([&](unsigned, unsigned) { ++count; });
    return count;
}();

// The route that an operation is eligible for. The NIC may still choose the ring.
enum class Route : std::uint8_t { ring, mapped, cross_memory, nic_thread, simulated, wire };
inline constexpr std::array route_names{"ring", "mapped", "cross-memory", "NIC thread", "simulated", "RoCE"};

// What an end tells its peer.
struct Card {
    test::Address sender;
    test::Address receiver;
    std::uint32_t shared_queue;
    test::Remote window;
    sockaddr_in listener;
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
    std::atomic<bool> hurried;    // A rest is due, so a stream is to move to ERR instead of going on to its end.
    std::array<End, 2> ends;
};

// It only grows during a session, but for the step to closed.
inline std::uint64_t progress_of(const Lane& lane) {
    std::uint64_t sum = 0;
    for (const End& end : lane.ends)
        sum += static_cast<unsigned>(end.stage.load()) + end.posted + end.succeeded + end.heard;
    return sum;
}

struct Footprint {
    long descriptors;
    long shared_mappings;
    long shared_files;
    long threads;
    long heap_kib;
    long private_kib;
};

using Count = std::atomic<std::uint64_t>;

struct Tally {
    std::array<std::array<Count, route_names.size()>, type_names.size()> operations;  // That succeeded.
    std::array<Count, trait_names.size()> operations_with;
    std::array<Count, mishap_names.size()> mishaps;
    std::array<Count, remap_names.size()> remaps;
    Count bytes;
    Count failed;  // Operations that a disturbance ended with an error or a flush.
    Count lost;    // Messages of UC and UD, where the rules allow it.
    Count forks;
    Count joins;
    Count connections;  // Ends that the connection manager connected.
    Count disconnections;
};

struct Board {
    std::array<Lane, lane_count> lanes;
    Tally tally;
    // The supervisor raises a flag, and that worker lowers it when it has measured itself.
    std::array<std::atomic<bool>, posts.size()> measuring;
    std::array<Footprint, posts.size()> footprints;
    std::array<std::atomic<bool>, posts.size()> leaving;  // That worker is to exec.
    std::array<std::atomic<bool>, posts.size()> over;     // That worker is to exit.
};

}  // namespace anyverbs::soak
