// All that decides whether a queue pair accepts a request. It lives in shared memory, so that a requester that takes a
// shortcut, or a process that serves an XRC target of another, applies the very same rules.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>

#include "nic/base/system.hpp"
#include "nic/protocol/key_record.hpp"
#include "nic/protocol/request.hpp"

namespace anyverbs::nic {

// Bits of ResponderRecord::access that no verbs call sets.
inline constexpr std::uint32_t only_plain_atomics = 0x80;
inline constexpr std::uint32_t counts_requests = 0x40;  // Its owner must serve each one, since it has counters.

struct alignas(cache_line) ResponderRecord {
    // Its own address while it accepts requests, and otherwise zero. The plain fields change only while it is zero:
    // the release store that opens it pairs with the acquire in check_request().
    std::atomic<QueueAddress> gate;
    QueueAddress peer;
    std::uint32_t pdn;
    std::uint32_t peer_host;   // For a peer on the wire, the digest of its GID.
    std::uint64_t access_key;  // The qkey, or the DC key.
    std::uint64_t xrc_domain;
    // The sequence number and offset that must come next.
    std::atomic<std::uint64_t> position;
    std::atomic<std::uint32_t> handles;            // The number is in use while any process has a handle.
    std::atomic<std::uint32_t> last_shared_queue;  // For XRC: where a message that has not ended holds a receive.
    TransportType transport;
    PortId port;
    std::uint8_t mtu;
    std::uint8_t access;
    std::uint8_t read_depth;
    std::uint8_t rnr_timer;
    std::atomic<std::uint8_t> state;        // An ibv_qp_state.
    std::atomic<bool> established;          // IBV_EVENT_COMM_EST is no longer owed.
    std::atomic<std::uint8_t> known_ports;  // For EFA: a bit for each port that its domain has an address handle for.
    std::atomic<std::uint8_t> worker;       // Which serves it. For a requester this is a hint, since any worker can.
    bool takes_unsolicited_writes;
    std::uint8_t service_level;             // Of its own path.
    std::atomic<std::uint32_t> dc_attempt;  // Of an initiator. It changes whenever that gives work up.
};
static_assert(sizeof(ResponderRecord) == cache_line);

// The same for the shared receive queue that an XRC request names.
struct SharedQueueRecord {
    std::atomic<std::uint32_t> gate;  // Its number.
    std::uint32_t pdn;
    std::uint64_t xrc_domain;
    std::uint64_t receives;  // Where its ReceiveList is, in its owner.
};

constexpr std::uint64_t position_at(std::uint32_t psn, std::uint32_t offset) noexcept {
    return std::uint64_t{psn} << 32 | offset;
}
constexpr std::uint32_t psn_at(std::uint64_t position) noexcept { return static_cast<std::uint32_t>(position >> 32); }

enum class RequestFault : std::uint8_t {
    none,
    // The request is dropped.
    closed,
    other_transport,
    other_peer,
    other_roce_version,
    other_qkey,
    out_of_sequence,
    // The request is invalid.
    other_dc_key,
    unknown_sender,
    other_mtu,
    not_enabled,
    no_read_depth,
    misaligned,
    other_xrc_domain,
    no_masked_atomics,
};

inline bool knows(const ResponderRecord& record, PortId port) noexcept {
    return (record.known_ports.load(std::memory_order_relaxed) >> position_of(port) & 1) != 0;
}

inline bool knows_sender(const ResponderRecord& record, const Request& request) noexcept {
    const PortId port = port_of(request.source);
    return rarely(port == wire_port) ? request.has(Request::from_known_host) : knows(record, port);
}

// For the word of an atomic, or of an atomic write.
inline bool is_aligned(std::uint64_t address, const Request& request) noexcept {
    return address % (request.total == sizeof(std::uint32_t) ? sizeof(std::uint32_t) : sizeof(std::uint64_t)) == 0;
}

inline RequestFault check_request(const ResponderRecord& record, const Request& request) noexcept {
    if (rarely(record.gate.load(std::memory_order_acquire) != request.destination)) return RequestFault::closed;
    if (rarely(record.transport != request.transport)) return RequestFault::other_transport;
    if (request.transport == TransportType::dc) {
        if (rarely(record.access_key != request.access_key)) return RequestFault::other_dc_key;
    } else if (is_addressed(request.transport)) {
        if (rarely(record.access_key != request.access_key)) return RequestFault::other_qkey;
        const bool allowed = request.operation == Operation::send || knows_sender(record, request);
        return allowed ? RequestFault::none : RequestFault::unknown_sender;
    } else {
        if (rarely(record.peer != request.source)) return RequestFault::other_peer;
        // On Ethernet that is the packet_type(), and the wire has only one RoCE version.
        if (rarely(record.service_level != request.service_level) && (record.port & ethernet_port) != 0 &&
            port_of(request.source) != wire_port)
            return RequestFault::other_roce_version;
        // Pairs with the release in advance(), which another process may have made.
        const bool in_sequence =
            record.position.load(std::memory_order_acquire) == position_at(request.psn, request.offset);
        if (rarely(!in_sequence && (is_reliable(request.transport) || request.offset != 0)))
            return RequestFault::out_of_sequence;
    }
    if (rarely(record.mtu != request.mtu && request.total > 128U << std::min<unsigned>(record.mtu, request.mtu)))
        return RequestFault::other_mtu;
    if (request.operation == Operation::send) return RequestFault::none;
    if (rarely((record.access & right_needed(request.operation)) == 0)) return RequestFault::not_enabled;
    if (rarely(fetches(request.operation) && record.read_depth == 0)) return RequestFault::no_read_depth;
    if (!is_atomic(request.operation) && request.operation != Operation::atomic_write) return RequestFault::none;
    if (request.has(Request::masked) && (record.access & only_plain_atomics) != 0)
        return RequestFault::no_masked_atomics;
    return is_aligned(request.remote_address, request) ? RequestFault::none : RequestFault::misaligned;
}

inline RequestFault check_request(const ResponderRecord& record, const SharedQueueRecord& queue,
                                  const Request& request) noexcept {
    // Pairs with the release store that opens the gate.
    const bool open = queue.gate.load(std::memory_order_acquire) == request.srq_number;
    return open && queue.xrc_domain == record.xrc_domain ? RequestFault::none : RequestFault::other_xrc_domain;
}

// Every segment is checked against the whole message, so that one that will fail changes nothing.
inline KeyUse remote_use(const Request& request, std::uint32_t pdn) noexcept {
    return {request.key,  pdn, qpn_of(request.destination), right_needed(request.operation), request.remote_address,
            request.total};
}

inline std::uint64_t position_after(const Request& request) noexcept {
    return request.is_last() ? position_at(request.next_psn(), 0)
                             : position_at(request.psn, request.offset + request.length);
}

inline void advance(ResponderRecord& record, const Request& request) noexcept {
    // Pairs with the acquire in check_request().
    if (!is_addressed(request.transport)) record.position.store(position_after(request), std::memory_order_release);
}

// What a NAK tells a requester on the same host.
constexpr std::uint8_t cause_code(KeyFault fault) noexcept { return static_cast<std::uint8_t>(fault); }
constexpr std::uint8_t cause_code(RequestFault fault) noexcept { return 0x40 | static_cast<std::uint8_t>(fault); }
inline constexpr std::uint8_t receive_too_short = 0x80;

inline bool is_on_vendor_port(const Request& request) noexcept {
    return is_one_of<TransportType::srd, TransportType::ud>(request.transport) &&
           is_vendor_port(port_of(request.destination));
}

// One sender's mistake must not cut off all the others.
inline bool outlives_errors(const Request& request) noexcept {
    return request.transport == TransportType::dc || is_on_vendor_port(request);
}

// A write with immediate data that takes no receive.
inline bool is_unsolicited(const ResponderRecord& record, const Request& request) noexcept {
    return request.transport == TransportType::srd && request.operation == Operation::write &&
           record.takes_unsolicited_writes;
}

// An unreliable transport has no NAK.
inline Verdict nak(const Request& request, Syndrome syndrome, std::uint8_t cause = 0) noexcept {
    return is_reliable(request.transport) ? Verdict{syndrome, {cause}} : Verdict{Syndrome::dropped};
}

constexpr bool is_fatal(RequestFault fault) noexcept { return fault >= RequestFault::other_mtu; }

inline Verdict verdict_on(const Request& request, RequestFault fault) noexcept {
    if (fault == RequestFault::other_dc_key) return {Syndrome::nak_remote_access, {cause_code(fault)}};
    if (fault == RequestFault::unknown_sender) return {Syndrome::unknown_sender};
    if (is_fatal(fault)) return nak(request, Syndrome::nak_invalid_request, cause_code(fault));
    return {request.transport == TransportType::srd ? Syndrome::no_such_queue : Syndrome::dropped};
}

// A datagram's receive starts with room for a routing header, whether or not one came.
inline std::uint32_t header_room(const Request& request) noexcept {
    return request.transport == TransportType::ud && !request.has(Request::with_grh) ? grh_length : 0;
}

inline std::uint64_t length_of(std::span<const ibv_sge> list) noexcept {
    std::uint64_t sum = 0;
    for (const ibv_sge& sge : list) sum += sge.length;
    return sum;
}

// Whether a send fits the receive that it has taken.
inline bool match_receive(const Request& request, std::span<const ibv_sge> receive) noexcept {
    return std::uint64_t{request.total} + header_room(request) <= length_of(receive);
}
inline constexpr Verdict receive_is_too_short{Syndrome::nak_invalid_request, {receive_too_short}};
inline constexpr Verdict receive_is_unusable{Syndrome::nak_remote_operation};

}  // namespace anyverbs::nic
