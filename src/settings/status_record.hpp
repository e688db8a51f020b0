// What a process tells `anyverbs top`. To whoever connects to its socket it passes a file, which holds one
// ProcessStatus and then a QueuePairStatus for each queue pair.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "settings/count_record.hpp"

namespace anyverbs::settings {

// The abstract name of the socket is anyverbs/UID/SITE/status/NODE.
inline constexpr std::string_view status_folder = "status/";

// The message that comes with the file. It changes with the layout of anything here.
inline constexpr std::uint64_t status_format = 2;

struct TrafficStatus {
    std::uint64_t requests;
    std::uint64_t request_bytes;
    std::uint64_t receives;
    std::uint64_t receive_bytes;
    std::uint64_t served;
    std::uint64_t served_bytes;
    std::uint64_t retries;
    std::uint64_t errors;
};

// The size is zero if there is no such queue.
struct QueueStatus {
    std::uint32_t used;
    std::uint32_t size;
};

// A text ends at its first zero, or with its array.
struct QueuePairStatus {
    TrafficStatus traffic;
    QueueStatus sends;
    QueueStatus receives;
    QueueStatus send_completions;
    QueueStatus receive_completions;
    std::uint32_t number;
    std::uint32_t peer;       // Zero if it has none.
    std::uint32_t peer_node;  // Zero if no process of this machine can have the peer.
    std::uint16_t shares_receives;
    std::uint16_t peer_simulated_host;       // One more than its number, or zero.
    std::array<std::uint8_t, 16> peer_host;  // A GID. Zero unless the peer is on another host.
    std::array<char, 16> device;
    std::array<char, 8> type;
    std::array<char, 8> state;
};

struct ProcessStatus {
    std::uint64_t time_ns;  // Of its monotonic clock.
    TrafficStatus traffic;
    std::uint64_t resent_packets;
    std::array<char, 64> program;
    AllPorts ports;
    std::uint64_t collector;  // The one that adds up its ports, or zero.
};

static_assert(std::has_unique_object_representations_v<QueuePairStatus> &&
              std::has_unique_object_representations_v<ProcessStatus>);

}  // namespace anyverbs::settings
