// What a requester asks of a responder, and what the responder answers. Every link carries these.
#pragma once

#include <endian.h>
#include <infiniband/verbs.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "nic/protocol/address.hpp"
#include "nic/protocol/numbers.hpp"

namespace anyverbs::nic {

enum class Operation : std::uint8_t {
    send,
    write,
    atomic_write,
    read,
    compare_swap,
    fetch_add,
    bind_window,
    invalidate,
    configure_key,
    copy,
    wait,  // For a completion on another queue.
    nop,
};

constexpr bool is_local(Operation operation) noexcept { return operation >= Operation::bind_window; }
constexpr bool is_atomic(Operation operation) noexcept {
    return operation == Operation::compare_swap || operation == Operation::fetch_add;
}
// Its data comes back from the responder.
constexpr bool fetches(Operation operation) noexcept { return operation == Operation::read || is_atomic(operation); }

constexpr std::uint32_t right_needed(Operation operation) noexcept {
    if (operation == Operation::send) return 0;
    if (operation == Operation::read) return IBV_ACCESS_REMOTE_READ;
    return is_atomic(operation) ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_REMOTE_WRITE;
}

// A queue pair and the port that it is on.
using QueueAddress = std::uint32_t;
constexpr QueueAddress queue_address(PortId port, std::uint32_t qpn) noexcept {
    return std::uint32_t{port} << 24 | (qpn & low_24_bits);
}
constexpr std::uint32_t qpn_of(QueueAddress address) noexcept { return address & low_24_bits; }
constexpr PortId port_of(QueueAddress address) noexcept { return static_cast<PortId>(address >> 24); }

enum class TransportType : std::uint8_t { uc, rc, xrc, dc, srd, ud, raw };

// A set of transports, so that their order means nothing.
template <TransportType... members>
constexpr bool is_one_of(TransportType transport) noexcept {
    return ((transport == members) || ...);
}
constexpr bool is_reliable(TransportType transport) noexcept {
    return !is_one_of<TransportType::uc, TransportType::ud, TransportType::raw>(transport);
}
// Each request names its destination, and the responder keeps nothing about the sender.
constexpr bool is_addressed(TransportType transport) noexcept {
    return is_one_of<TransportType::dc, TransportType::srd, TransportType::ud>(transport);
}
// It has no remote queue but its peer's own.
constexpr bool is_point_to_point(TransportType transport) noexcept {
    return is_one_of<TransportType::uc, TransportType::rc>(transport);
}

inline constexpr std::uint8_t retry_for_ever = 7;  // As an rnr_retry.
inline constexpr std::uint32_t controlled_qkey = 1U << 31;
inline constexpr std::uint32_t grh_length = sizeof(ibv_grh);

// Sequence numbers advance as they would on a wire, by one for each packet.
constexpr std::uint32_t psn_after(std::uint32_t psn, std::uint32_t length, unsigned mtu) noexcept {
    return (psn + 1 + (length == 0 ? 0 : (length - 1) >> (7 + mtu))) & low_24_bits;
}

struct AtomicMasks {
    std::uint64_t compare_or_boundary;  // No carry leaves a bit that is a boundary.
    std::uint64_t swap;
};

// One segment of a message. A link chooses how long its segments are; all carry the message's first sequence number.
struct Request {
    enum Flag : std::uint8_t {
        with_grh = IBV_WC_GRH,  // These three go into the completion as they are.
        with_immediate = IBV_WC_WITH_IMM,
        with_invalidate = IBV_WC_WITH_INV,
        masked = 4,            // An atomic of 4 or 8 bytes that has `masks`.
        from_known_host = 16,  // For EFA on the wire: the receiver has an address handle for the sender.
        solicited = 32,
        // For DC, which has no sequence numbers here: if the link refused the sender's last request, it drops this one.
        chained = 64,
        unsolicited = 128,  // For SRD: the sender counts on its write taking no receive.
    };

    Operation operation;
    std::uint8_t flags;
    TransportType transport;
    std::uint8_t mtu : 4;  // An ibv_mtu.
    std::uint8_t service_level : 4;
    QueueAddress destination;
    QueueAddress source;
    std::uint32_t psn;
    std::uint32_t length;
    std::uint32_t immediate;  // Or the key to invalidate, or the Offloads of a frame.

    // A send in one segment needs nothing from here on, but an addressed one its access key.
    std::uint32_t total;
    std::uint32_t offset;
    std::uint64_t remote_address;
    union {
        std::uint32_t key;
        std::uint32_t attempt;  // For a long DC send: see ResponderRecord::dc_attempt.
    };
    union {
        std::uint32_t srq_number;
        std::uint32_t address_number;  // For EFA on the wire: of the sender.
    };
    std::uint64_t access_key;  // The qkey, or the DC key.
    union {
        struct {
            std::uint64_t compare_or_add;
            std::uint64_t swap;
        } atomic;
        ibv_gid group;
    };
    AtomicMasks masks;

    [[nodiscard]] bool has(Flag flag) const noexcept { return (flags & flag) != 0; }
    // Of a sender on a simulated host. It lies in whichever field the transport leaves free.
    [[nodiscard]] std::uint16_t source_lid() const noexcept {
        return static_cast<std::uint16_t>(is_addressed(transport) ? address_number : access_key);
    }
    void set_source_lid(std::uint16_t lid) noexcept {
        if (is_addressed(transport)) address_number = lid;
        if (!is_addressed(transport)) access_key = lid;
    }
    [[nodiscard]] bool is_last() const noexcept { return offset + length == total; }
    // It only moves bytes, and needs nothing of the responder but its records. Its head is enough to tell.
    [[nodiscard]] bool is_plain_copy() const noexcept {
        return (operation == Operation::write || operation == Operation::read) && !has(with_immediate) && length != 0 &&
               is_one_of<TransportType::rc, TransportType::dc, TransportType::srd>(transport);
    }
    [[nodiscard]] bool needs_receive() const noexcept {
        return operation == Operation::send || (has(with_immediate) && is_last());
    }
    [[nodiscard]] std::uint32_t next_psn() const noexcept { return psn_after(psn, total, mtu); }
};

// The operation, flags, transport, MTU, service level and destination.
inline std::uint64_t kind_of(const Request& head) noexcept {
    static_assert(offsetof(Request, source) == sizeof(std::uint64_t));
    std::uint64_t kind = 0;
    std::memcpy(&kind, &head, sizeof kind);
    return kind;
}

// A copy of a request that is a whole message. What it states outright, the compiler need not check.
inline Request whole_message(const Request& request, Operation operation, TransportType transport = TransportType::rc,
                             std::uint64_t access_key = 0) noexcept {
    const bool is_send = operation == Operation::send;
    return {.operation = operation,
            .flags = request.flags,
            .transport = transport,
            .mtu = request.mtu,
            .service_level = request.service_level,
            .destination = request.destination,
            .source = request.source,
            .psn = request.psn,
            .length = request.length,
            .immediate = request.immediate,
            .total = request.length,
            .offset = 0,
            .remote_address = is_send ? 0 : request.remote_address,
            .key = is_send ? 0 : request.key,
            .access_key = access_key};
}

// What a masked atomic makes of a word.
inline std::uint64_t masked_result(const Request& request, std::uint64_t old) noexcept {
    const auto [operand, swap] = request.atomic;
    const auto [mask, swap_mask] = request.masks;
    if (request.operation == Operation::fetch_add)
        return ((old & ~mask) + (operand & ~mask)) ^ ((old ^ operand) & mask);
    return ((old ^ operand) & mask) == 0 ? (old & ~swap_mask) | (swap & swap_mask) : old;
}

template <class Word>
Word apply_masked(const Request& request, std::byte* address) noexcept {
    const std::atomic_ref word(*reinterpret_cast<Word*>(address));
    Word old = word;
    while (!word.compare_exchange_weak(old, static_cast<Word>(masked_result(request, old)))) {
    }
    return old;
}

// Carries out an atomic request on an aligned word, and stores what was there in `before`. Use it through survives().
inline void apply_atomic(const Request* request, std::byte* address, std::byte* before) noexcept {
    if (request->total == sizeof(std::uint32_t)) {
        // ConnectX gives only a result of eight bytes in the host's order.
        const std::uint32_t old = htobe32(apply_masked<std::uint32_t>(*request, address));
        std::memcpy(before, &old, sizeof old);
        return;
    }
    const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(address));
    std::uint64_t value = request->atomic.compare_or_add;
    if (request->has(Request::masked)) {
        value = apply_masked<std::uint64_t>(*request, address);
    } else if (request->operation == Operation::fetch_add) {
        value = word.fetch_add(value);
    } else {
        word.compare_exchange_strong(value, request->atomic.swap);
    }
    std::memcpy(before, &value, sizeof value);
}

enum class Syndrome : std::uint8_t {
    ack,
    dropped,  // Hardware would stay silent, and the requester would time out.
    rnr_nak,  // No receive is posted.
    nak_invalid_request,
    nak_remote_access,
    nak_remote_operation,
    no_such_queue,  // These three are for SRD, whose responder always answers.
    unknown_sender,
    feature_mismatch,
    timed_out,    // The link has tried for as long as the queue pair allows.
    local_fault,  // The link could not reach the requester's own memory.
    resend,       // The link could not carry it as it was. This costs no retry.
    busy,         // The responder cannot tell yet. The requester waits a moment, which costs no retry either.

};

struct Verdict {
    Syndrome syndrome = Syndrome::ack;
    union {
        std::uint8_t rnr_timer = 0;  // With an RNR NAK.
        std::uint8_t cause;          // With any other, and only on one host: see cause_code().
    };

    [[nodiscard]] bool is_ack() const noexcept { return syndrome == Syndrome::ack; }
};

}  // namespace anyverbs::nic
