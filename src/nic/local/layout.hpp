// Everything that two processes share, and say to each other over their socket. Change `protocol` with any of it.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "nic/memory/key_record.hpp"
#include "nic/transport/request.hpp"
#include "nic/transport/responder_record.hpp"

namespace anyverbs::nic::local {

inline constexpr std::uint32_t protocol = 6;

// Processors fetch cache lines in pairs, so what different processes write is kept this far apart.
inline constexpr std::size_t apart = 2 * cache_line;

// One for each process, mapped by all its peers. It starts a file, in which the channels from that process follow it.
// Untouched parts take no memory.
struct Directory {
    static constexpr std::size_t group_buckets = 4096;

    alignas(apart) std::atomic<std::uint32_t> attention;
    std::atomic<std::uint32_t> life;  // A robust futex: the NIC thread's id, which the kernel marks when that ends.
    pid_t pid;                        // As its owner sees it.
    std::uint64_t incarnation;        // Random. A peer that can read it from the process has the right process.
    std::uint64_t own_address;        // Of this struct in its owner, or zero if the owner declines direct copies.

    alignas(apart) std::array<ResponderRecord, queues_per_node> queue_pairs;
    std::array<SharedQueueRecord, queues_per_node> shared_queues;
    std::array<KeyRecord, key_slots> keys;
    std::array<std::atomic<std::uint32_t>, group_buckets> members;

    // Counts the members of the group, and of any that hashes alike.
    std::atomic<std::uint32_t>& members_of(const ibv_gid& group) noexcept {
        return members[((group.global.subnet_prefix ^ group.global.interface_id) * 0x9e3779b97f4a7c15) >> 52];
    }
};

enum class CopyStage : std::uint8_t { none, offered, claimed, done };

// The back half of a copy between the two processes, which the one that drives the copy offers to the other.
struct CopyJob {
    std::atomic<CopyStage> stage;  // A helper that fails puts `none` back.
    bool to_helper;
    std::uint32_t length;
    std::atomic<int> driver_cpu;
    std::uint64_t driver_address;
    std::uint64_t helper_address;
};

// What one end of a channel shows the other.
struct Side {
    alignas(
        apart) std::atomic<std::uint64_t> hazard;  // Odd while this end may be touching the other's memory. See Hazard.
    alignas(apart) std::atomic<bool> can_copy;     // This end may call process_vm_* on the other.
    alignas(apart) CopyJob job;
};

enum class Carriage : std::uint8_t { in_slot, in_data, by_reference };

// A short send fits in the first cache line, which is the one that the responder polls.
struct alignas(apart) Slot {
    static constexpr std::size_t room = 32;
    static constexpr std::size_t short_request = offsetof(Request, total);

    std::atomic<std::uint32_t> turn;  // The count of slots produced, this one included. Stored last.
    Carriage carriage;
    bool is_short;               // Only the first `short_request` bytes of the request are written.
    bool in_stream;              // Several requests were outstanding before it, so more are likely to follow.
    std::atomic<bool> recalled;  // It must not be carried out.
    union {
        std::array<std::byte, room> bytes;
        std::uint32_t data_offset;
        struct {
            std::array<std::byte, room - sizeof(std::uint64_t)> bytes;
            std::uint64_t access_key;
        } addressed;  // For a short DC or SRD send.
        struct {
            std::uint64_t address;
            std::array<std::byte, 8> last_bytes;  // Saves a system call for storing the tail last.
        } reference;
    };
    Request request;

    [[nodiscard]] bool is_recalled() const noexcept { return recalled.load(std::memory_order_relaxed); }
    // The requester can take it back, and do it with a system call.
    [[nodiscard]] bool is_plain_write() const noexcept {
        return request.operation == Operation::write && request.transport == Transport::rc &&
               !request.has(Request::with_immediate) && carriage != Carriage::by_reference;
    }
};
static_assert(offsetof(Slot, request) + Slot::short_request == cache_line);

// Slots are used in a shuffled order. In a straight one, the responder's hardware prefetcher keeps taking the lines
// that the requester is about to write. The first few stay together, so that a channel that is hardly used takes one
// page.
inline constexpr auto slot_order = [] {
    constexpr std::size_t together = 20;
    std::array<std::uint8_t, 256> order{};
    std::uint32_t random = 1;
    for (std::size_t i = 0; i < order.size(); ++i) {
        random = random * 1664525 + 1013904223;
        const std::size_t first = i < together ? 0 : together;
        const std::size_t other = first + (random >> 16) % (i - first + 1);
        order[i] = order[other];
        order[other] = static_cast<std::uint8_t>(i);
    }
    return order;
}();

// Carries the requests of all queue pairs of one process to one other. Verdicts and fetched data come back in place,
// so a responder never needs room of its own.
struct Channel {
    static constexpr std::uint32_t slot_count = slot_order.size();
    static constexpr std::uint32_t data_size = 2 * 1024 * 1024;

    alignas(apart) std::atomic<std::uint32_t> consumed;
    // Set by the responder before it looks whether a plain write is recalled, and cleared after it has counted that.
    alignas(apart) std::atomic<bool> serving_writes;
    // The same around every round, and without a fence. See Outbound::recall().
    std::atomic<bool> serving;
    Side requester;
    Side responder;
    // Written only to refuse, and cleared by the requester: while all is well these lines never move.
    alignas(apart) std::array<Verdict, slot_count> verdicts;
    std::array<Slot, slot_count> slots;
    alignas(4096) std::array<std::byte, data_size> data;

    Slot& slot(std::uint32_t index) noexcept { return slots[slot_order[index % slot_count]]; }
};

struct Message {
    enum class Kind : std::uint32_t {
        hello = 1,  // `number` is the sender's node. With its file, which has the channel at `offset`.
        welcome,    // With the sender's file.
        wake,
        want_share,  // `number` is a share's serial, as for the next two.
        share,       // With an O_PATH descriptor of the file.
        forget_share,
    };

    std::uint32_t version = protocol;  // First in every version.
    Kind kind{};
    std::uint32_t number = 0;
    std::uint32_t writable = 0;
    std::uint64_t address = 0;
    std::uint64_t length = 0;
    std::uint64_t offset = 0;
};

}  // namespace anyverbs::nic::local
