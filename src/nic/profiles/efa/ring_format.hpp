// The entries of EFA's rings. Their numbers are in the host's byte order.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "nic/profiles/efa/profile.hpp"

namespace anyverbs::nic::efa {

enum class RingOperation : std::uint8_t { send, read, write };

// An lkey in the low 24 bits, or an rkey.
struct RingBuffer {
    std::uint32_t length;
    std::uint32_t key;
    std::uint64_t address;
};

struct SendEntry {
    static constexpr std::uint32_t narrow_length = 64;
    enum Form : std::uint8_t {
        operation_bits = 15,
        with_immediate = 16,
        is_inline = 32,
        is_extended = 64,
        is_header = 128
    };
    enum Handling : std::uint8_t { phase = 1, first = 4, last = 8, wants_completion = 16 };

    std::uint16_t request_id;
    std::uint8_t form;
    std::uint8_t handling;
    std::uint16_t destination;
    std::uint16_t count;  // Of inline bytes, or of buffers.
    std::uint32_t immediate;
    std::uint16_t address_number;
    std::uint16_t hints;
    std::uint32_t qkey;
    std::array<std::uint32_t, 3> unused;
    // A read or a write begins with the remote one. Inline data takes the place of the local ones.
    std::array<RingBuffer, 6> buffers;
};
static_assert(sizeof(SendEntry) == 2 * SendEntry::narrow_length);

// One buffer of a receive.
struct ReceiveEntry {
    static constexpr std::uint32_t last = 1U << 31;

    std::uint64_t address;
    std::uint16_t request_id;
    std::uint16_t length;
    std::uint32_t key_and_marks;
};

struct CompletionEntry {
    enum Flag : std::uint8_t { phase = 1, of_send = 2, of_receive = 4, with_immediate = 8, unsolicited = 128 };
    static constexpr unsigned operation_shift = 4;

    struct Head {
        std::uint16_t request_id;
        std::uint8_t status;
        std::uint8_t flags;
    } head;
    std::uint16_t queue_pair;
    // The rest is for a receive.
    std::uint16_t length;
    std::uint16_t address_number;
    std::uint16_t source;
    std::uint32_t immediate;
    union {
        ibv_gid source_gid;         // Of a send from a peer without an address handle.
        std::uint16_t length_high;  // Of a write.
    };
};
static_assert(sizeof(CompletionEntry) == 32);

}  // namespace anyverbs::nic::efa
