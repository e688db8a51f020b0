// The rings of ConnectX and EFA as a kernel sees them: the formats of their entries, and the counters that its threads
// share. Nothing here is for users.
#pragma once

#include <cstdint>

#include "anyverbs/kernel/ordering.hpp"

namespace anyverbs::detail::ring {

// A WQE is a run of these, four to a block, with big-endian fields.
struct alignas(16) Unit {
    std::uint64_t first;
    std::uint64_t second;
};

enum : std::uint8_t { op_write = 0x08, op_write_immediate = 0x09, op_send = 0x0a, op_send_immediate = 0x0b };
enum : std::uint8_t { op_read = 0x10, op_compare_swap = 0x11, op_fetch_add = 0x12 };
enum : std::uint8_t { op_nop = 0x00, op_dump = 0x23 };
inline constexpr std::uint32_t signalled = 0x08;
inline constexpr std::uint32_t fenced = 0x80;
inline constexpr std::uint32_t inline_data = 1U << 31;

ANYVERBS_ANYWHERE inline std::uint64_t two(std::uint32_t first, std::uint32_t second) {
    return std::uint64_t{big(second)} << 32 | big(first);
}
ANYVERBS_ANYWHERE inline std::uint64_t big(std::uint64_t value) {
    return two(static_cast<std::uint32_t>(value >> 32), static_cast<std::uint32_t>(value));
}

// Its first half is what rings the doorbell.
ANYVERBS_ANYWHERE inline Unit control(std::uint32_t index, std::uint32_t opcode, std::uint32_t queue_pair,
                                      std::uint32_t units, std::uint32_t flags, std::uint32_t immediate) {
    return {two((index & 0xffff) << 8 | opcode, queue_pair << 8 | units), two(flags, immediate)};
}
ANYVERBS_ANYWHERE inline Unit remote(std::uint64_t address, std::uint32_t key) { return {big(address), two(key, 0)}; }
ANYVERBS_ANYWHERE inline Unit operands(std::uint64_t swap_or_add, std::uint64_t compare) {
    return {big(swap_or_add), big(compare)};
}
ANYVERBS_ANYWHERE inline Unit pointer(std::uint64_t address, std::uint32_t length, std::uint32_t key) {
    return {two(length, key), big(address)};
}

// An entry of EFA's send ring is one block too, with little-endian fields.
namespace efa {

enum : std::uint32_t { op_send = 0, op_read = 1, op_write = 2, with_immediate = 0x10, is_inline = 0x20 };
// Added to a status, to tell it from ConnectX's syndromes.
inline constexpr std::uint32_t status_mark = 0x100;

// An address handle's number, a queue pair and its key, at their places in the first two units of an entry.
ANYVERBS_ANYWHERE inline void address(Unit* units, std::uint16_t handle, std::uint16_t queue_pair, std::uint32_t key) {
    units[0] = {std::uint64_t{queue_pair} << 32, std::uint64_t{handle} << 32};
    units[1] = {key, 0};
}
// Completes the first unit, of a request that is whole and wants a completion. `count` is of buffers or inline bytes.
ANYVERBS_ANYWHERE inline Unit head(Unit addressed, std::uint32_t id, std::uint32_t form, std::uint32_t count,
                                   std::uint32_t immediate) {
    return {addressed.first | (id & 0xffff) | (form | 0x80) << 16 | 0x1c000000 | std::uint64_t{count} << 48,
            addressed.second | immediate};
}
ANYVERBS_ANYWHERE inline std::uint64_t phase(std::uint32_t index, std::uint32_t entries) {
    return (index & entries) != 0 ? 0x01000000 : 0;
}
ANYVERBS_ANYWHERE inline Unit remote(std::uint64_t address, std::uint32_t length, std::uint32_t key) {
    return {std::uint64_t{key} << 32 | length, address};
}
ANYVERBS_ANYWHERE inline Unit pointer(std::uint64_t address, std::uint32_t length, std::uint32_t key) {
    return remote(address, length, key & 0xffffff);
}

}  // namespace efa

// In the last word of ConnectX's CQE, and the first of EFA's. It alone tells whether an entry is there: ConnectX's
// entries start with it set, and EFA's with it clear.
inline constexpr std::uint32_t owner_bit = 0x01000000;

struct Entries {
    unsigned char* start;
    std::uint32_t* record;
    std::uint32_t count;
    std::uint32_t size;
    std::uint32_t first = 0;  // That of a KernelQueue's first request.
    bool is_efa = false;

    [[nodiscard]] ANYVERBS_ANYWHERE std::uint32_t* owner_word(std::uint32_t index) const {
        return reinterpret_cast<std::uint32_t*>(start + std::uint64_t{index & (count - 1)} * size +
                                                (is_efa ? 0 : size - 4));
    }
    [[nodiscard]] ANYVERBS_ANYWHERE bool comes_set(std::uint32_t index) const {
        return ((index & count) != 0) != is_efa;
    }
    [[nodiscard]] ANYVERBS_ANYWHERE bool has(std::uint32_t index) const {
        return ((load(owner_word(index)) & owner_bit) != 0) == comes_set(index);
    }
    ANYVERBS_ANYWHERE void consume_up_to(std::uint32_t index) const { store(record, big(index & 0xffffff)); }
};

inline constexpr std::uint32_t deepest_unordered = 4096;
inline constexpr std::uint64_t must_ring = std::uint64_t{1} << 63;

// What the threads of a KernelQueue share. The 64-bit words count requests.
struct Counters {
    alignas(64) std::uint64_t reserved;
    alignas(64) std::uint64_t written;  // With `must_ring`, once a post has run out of time.
    std::uint64_t abandoned;            // A post that timed out, plus one; 0 while none has.
    std::uint32_t fetching;             // Whether a read or atomic has been written, and no fence since.
    alignas(64) std::uint64_t completed;
    std::uint64_t first_failed;  // Plus one; 0 while none has.
    std::uint32_t syndrome;
    std::uint32_t polling;
    // SRD completes requests in any order. Here are the entries taken, and a bit for each request beyond `completed`.
    std::uint32_t taken;
    std::uint32_t ended[deepest_unordered / 32];
};

enum class Format : std::uint8_t { rc, dc, srd };

struct SendRing {
    Unit* units;
    std::uint32_t* record;
    std::uint64_t* doorbell;
    std::uint32_t other_half;  // In words after `doorbell`.
    std::uint32_t blocks;
    std::uint32_t depth;
    std::uint32_t queue_pair;
    std::uint32_t most_unrung = 16;
    Format format = Format::rc;
    bool reads_back = false;  // The GPU may reorder what the NIC writes to it.
    // For SRD, which cannot inline a write: a registered word for each block, as kernels and as the NIC know them.
    std::uint32_t values_key = 0;
    std::uint64_t* values = nullptr;
    std::uint64_t values_address = 0;
};

}  // namespace anyverbs::detail::ring
