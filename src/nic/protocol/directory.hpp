// What a process shows the others of its host: the records by which they apply its rules, and the state of its workers.
// Untouched parts take no memory.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "nic/protocol/key_record.hpp"
#include "nic/protocol/numbers.hpp"
#include "nic/protocol/request.hpp"
#include "nic/protocol/responder_record.hpp"
#include "settings/count_record.hpp"

namespace anyverbs::nic {

inline constexpr std::uint32_t max_workers = 32;
inline constexpr std::uint32_t no_receive = UINT32_MAX;

// Whether a peer that has left a worker something must wake the NIC thread. The bits above these count the worker's
// sleeps, so that each peer wakes it once for each.
enum class PollState : std::uint32_t {
    asleep,  // It must.
    awake,   // The thread will look again before it sleeps.
    polled,  // The program is polling, and the thread looks once a tick in case it stops.
};
inline constexpr std::uint32_t poll_state_values = 4;
constexpr PollState poll_state_in(std::uint32_t word) noexcept { return PollState{word % poll_state_values}; }

// As poll_state_in(word) == PollState::polled, in one instruction.
static_assert(static_cast<int>(PollState::awake) == 1 && static_cast<int>(PollState::polled) == 2);
constexpr bool is_polled(std::uint32_t word) noexcept {
    return (word & static_cast<std::uint32_t>(PollState::polled)) != 0;
}

// What a proxy has done in the name of a stopped responder, which that must record when it goes on.
struct ProxyEntry {
    Request request;
    std::uint32_t claimed;  // The receive that it has taken, or no_receive.
    bool placed;            // It has taken effect, but for its receive and completion. Otherwise it has had a NAK.
    bool establishes;       // It was the first on its connection.
};

struct WorkerRecord {
    static constexpr std::uint32_t log_capacity = 65536;
    static constexpr std::uint32_t proxy_news = 1U << 31;
    // The values of `proxy`. Any greater one is the token of a ProxyRecord.
    enum : std::uint32_t { no_proxy, log_waits, replaying };
    // The values of `delivering`. Any other names the channel that is being served.
    enum : std::uint32_t { idle, busy_elsewhere };
    // Added to a channel's name while the worker only copies, under a hazard. The requester may cancel that and take
    // over.
    static constexpr std::uint32_t only_copying = 1U << 30;

    alignas(apart) std::atomic<std::uint32_t> poll_state;
    // One more than the CPU on which the NIC thread has just copied for it, if it will look again within a tick. Else
    // zero.
    std::atomic<int> napping_cpu;

    // A bit for each word of `arrivals` that is not zero, and `proxy_news`.
    alignas(apart) std::atomic<std::uint32_t> news;
    std::atomic<std::uint32_t> proxy;
    std::atomic<bool> wants_turn;  // Of the NIC thread.
    std::atomic<bool> is_back;     // It is waiting for a proxy to end its turn, which should then be the last.
    std::uint32_t logged;          // It belongs to whoever holds `proxy`, as does the log.
    std::uint64_t log_address;     // In the owner.
    // A bit for each node that has sent on a channel that the worker no longer polls.
    std::array<std::atomic<std::uint64_t>, node_count / 64> arrivals;

    // While it is not idle, receives and records may be half changed. It is stored without a fence.
    alignas(apart) std::atomic<std::uint32_t> delivering;

    void announce_arrival(std::uint32_t node) noexcept {
        arrivals[node / 64] |= 1ULL << node % 64;
        news |= 1U << node / 64;
    }
};

// The turn of another process as a proxy, and the means to end it if that process is itself stopped.
struct ProxyRecord {
    static std::uint32_t token_for(std::uint32_t node, std::uint32_t turn) noexcept {
        return 1U << 31 | turn * node_count | node;
    }

    std::atomic<std::uint32_t> token;  // Zero between turns.
    std::atomic<pid_t> thread;
    std::atomic<bool> can_be_cancelled;
    std::atomic<std::uint64_t> cancelled;  // A token. From then on that turn changes nothing.
    iovec remote;                          // What it gives to process_vm_*.
};

// What a proxy needs beside a queue pair's ResponderRecord. Addresses are in the owner.
struct ReceiveRecord {
    std::uint64_t receives;  // Of its ReceiveList.
    std::uint64_t held;      // Of the index of the receive that an unfinished message has taken.
    // Zero, or `claimed` with the index that stands for that until the log has been replayed.
    std::uint64_t held_by_proxy;

    static constexpr std::uint64_t claimed = 1ULL << 32;
};

// What requesters have carried out in a queue pair's name, for `top`. Several that reach a DC target or an SRD queue
// pair at once may lose each other's additions here, but not in Directory::visitors.
struct alignas(cache_line) VisitRecord {
    std::atomic<std::uint64_t> requests;
    std::atomic<std::uint64_t> bytes;
};

struct NodeRecords {
    std::array<ResponderRecord, queues_per_node> queue_pairs;
    std::array<ReceiveRecord, queues_per_node> receives;
    std::array<VisitRecord, queues_per_node> visits;
};

struct Directory {
    static constexpr std::size_t group_buckets = 4096;

    std::atomic<std::uint32_t> life;  // A robust futex: the NIC thread's id, which the kernel marks when that ends.
    pid_t pid;                        // As its owner sees it.
    std::uint32_t version;            // Of the link's protocol.
    std::uint64_t incarnation;        // Random. A peer that can read it from the process has the right process.
    std::uint64_t own_address;        // Of this struct in its owner, or zero if the owner declines direct copies.
    std::array<std::atomic<std::uint32_t>, max_nodes_in_process> node_numbers;  // Zero where there is none.

    std::array<WorkerRecord, max_workers> workers;
    std::array<ProxyRecord, node_count> proxies;  // By the first node of their process.
    std::array<NodeRecords, max_nodes_in_process> nodes;
    std::array<SharedQueueRecord, queues_per_node> shared_queues;  // Their numbers are all of the first node.
    std::array<KeyRecord, key_slots> keys;
    std::array<std::atomic<std::uint32_t>, group_buckets> members;
    settings::Visitors visitors;

    // Null if the process does not hold that node.
    NodeRecords* records_of(std::uint32_t node) noexcept {
        for (std::size_t place = 0; place < nodes.size() && node != 0; ++place) {
            if (node_numbers[place].load(std::memory_order_relaxed) == node) return &nodes[place];
        }
        return nullptr;
    }

    // Counts the members of the group, and of any that hashes alike.
    std::atomic<std::uint32_t>& members_of(const ibv_gid& group) noexcept {
        return members[((group.global.subnet_prefix ^ group.global.interface_id) * 0x9e3779b97f4a7c15) >> 52];
    }
};

}  // namespace anyverbs::nic
