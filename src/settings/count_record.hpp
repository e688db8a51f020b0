// What a process has sent and received. The counts lie in the file that it shares with its peers, so that they can add
// what they have done in its name, and so that a collector can read them after its death.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "settings/hosts.hpp"

namespace anyverbs::settings {

// Messages of one kind.
struct Flow {
    std::uint64_t messages;
    std::uint64_t bytes;
    std::uint64_t further_packets;  // Beyond the first of each, had they crossed a wire.

    // `mtu` is an ibv_mtu, or zero for the largest.
    void add(std::uint32_t length, unsigned mtu) noexcept {
        ++messages;
        bytes += length;
        add_packets(length, mtu);
    }
    void add_packets(std::uint32_t length, unsigned mtu) noexcept {
        if (length > 256) further_packets += (length - 1) >> (mtu != 0 ? 7 + mtu : 12);
    }
};

// As the target of one-sided requests that take no receive.
struct Served {
    Flow written;
    Flow read;  // Atomics too.
};

struct PortCounts {
    Flow pushed;    // Sends and writes that succeeded.
    Flow received;  // Receives that completed.
    Flow fetched;   // Reads and atomics that succeeded.
    Served served;
};

// Packets. All after the first three were dropped.
struct WireCounts {
    std::uint64_t sent;
    std::uint64_t received;
    std::uint64_t resent;
    std::uint64_t malformed;
    std::uint64_t bad_icrc;
    std::uint64_t not_allowed;
    std::uint64_t no_queue;
    std::uint64_t out_of_window;
    std::uint64_t overload;
};

using AllPorts = std::array<PortCounts, max_nics>;

// Of one worker, or a sum.
struct Counts {
    std::uint64_t errors;        // Error completions other than flushes.
    std::uint64_t raw_requests;  // Taken from rings that the program writes itself.
    std::uint64_t ring_bytes;
    std::uint64_t mapped_bytes;
    std::uint64_t cross_memory_bytes;
    Flow local;  // Send-queue work that stays in the NIC, such as binding a window.
    AllPorts ports;
    WireCounts wire;

    Counts& operator+=(const Counts& other) noexcept;
    Counts& operator-=(const Counts& other) noexcept;

    // These are over all ports.
    [[nodiscard]] Flow requests() const noexcept;
    [[nodiscard]] Flow receives() const noexcept;
    [[nodiscard]] Flow served() const noexcept;
};

// Whatever has another writer lies this far off, since processors fetch cache lines in pairs.
inline constexpr std::size_t counts_apart = 128;

struct alignas(counts_apart) WorkerCounts : Counts {};
using AllWorkers = std::array<WorkerCounts, 33>;

// What other processes have carried out in this one's name. Each of their workers has a place to itself for each port,
// and so needs no atomic instruction.
class Visitors {
public:
    // `worker` must be one that no other living worker uses. When the places run out, the last visitors share one.
    Served& place_for(std::uint32_t worker, unsigned port) noexcept;
    void add_to(Counts& sum) const noexcept;

private:
    struct alignas(counts_apart) Place {
        std::atomic<std::uint32_t> owner;  // Zero, or one more than a worker and a port.
        Served served;
    };
    static constexpr std::uint32_t capacity = 8192;

    std::atomic<std::uint32_t> used_;
    std::array<Served, max_nics> shared_;
    std::array<Place, capacity> places_;
};

// Null `visitors` count as none.
Counts sum_of(std::span<const WorkerCounts> workers, const Visitors* visitors) noexcept;

}  // namespace anyverbs::settings
