// All that decides whether a queue pair accepts a request. It lives in shared memory, so that a requester that takes a
// shortcut, or a process that serves an XRC target of another, applies the very same rules.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "nic/base/system.hpp"
#include "nic/memory/key_record.hpp"
#include "nic/transport/request.hpp"

namespace anyverbs::nic {

struct alignas(cache_line) ResponderRecord {
    // Its own address while it accepts requests, and otherwise zero. The plain fields change only while it is zero:
    // the release store that opens it pairs with the acquire in vet().
    std::atomic<QueueAddress> gate;
    QueueAddress peer;
    std::uint32_t domain;
    std::uint32_t peer_host;   // For a peer on the wire, the digest of its GID.
    std::uint64_t access_key;  // The qkey, or the DC key.
    std::uint64_t xrc_domain;
    // The sequence number and offset that must come next. A DC initiator has its attempt here, which changes
    // whenever it gives work up.
    std::atomic<std::uint64_t> position;
    std::atomic<std::uint32_t> handles;            // The number is in use while any process has a handle.
    std::atomic<std::uint32_t> last_shared_queue;  // For XRC: where a message that has not ended holds a receive.
    Transport transport;
    PortId port;
    std::uint8_t mtu;
    std::uint8_t access;
    std::uint8_t read_depth;
    std::uint8_t rnr_timer;
    std::atomic<std::uint8_t> state;        // An ibv_qp_state.
    std::atomic<bool> established;          // IBV_EVENT_COMM_EST is no longer owed.
    std::atomic<std::uint8_t> known_ports;  // For EFA: a bit for each port that its domain has an address handle for.
};
static_assert(sizeof(ResponderRecord) == cache_line);

// The same for the shared receive queue that an XRC request names.
struct SharedQueueRecord {
    std::atomic<std::uint32_t> gate;  // Its number.
    std::uint32_t domain;
    std::uint64_t xrc_domain;
};

constexpr std::uint64_t position_at(std::uint32_t psn, std::uint32_t offset) noexcept {
    return std::uint64_t{psn} << 32 | offset;
}
constexpr std::uint32_t psn_at(std::uint64_t position) noexcept { return static_cast<std::uint32_t>(position >> 32); }

enum class Objection : std::uint8_t {
    none,
    // The request is dropped.
    closed,
    other_transport,
    other_peer,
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
};

inline bool knows(const ResponderRecord& record, PortId port) noexcept {
    return (record.known_ports.load(std::memory_order_relaxed) >> position_of(port) & 1) != 0;
}

inline bool knows_sender(const ResponderRecord& record, const Request& request) noexcept {
    const PortId port = port_of(request.source);
    return rarely(port == wire_port) ? request.has(Request::from_known_host) : knows(record, port);
}

inline Objection vet(const ResponderRecord& record, const Request& request) noexcept {
    if (rarely(record.gate.load(std::memory_order_acquire) != request.destination)) return Objection::closed;
    if (rarely(record.transport != request.transport)) return Objection::other_transport;
    if (request.transport == Transport::dc) {
        if (rarely(record.access_key != request.access_key)) return Objection::other_dc_key;
    } else if (is_addressed(request.transport)) {
        if (rarely(record.access_key != request.access_key)) return Objection::other_qkey;
        const bool allowed = request.operation == Operation::send || knows_sender(record, request);
        return allowed ? Objection::none : Objection::unknown_sender;
    } else {
        if (rarely(record.peer != request.source)) return Objection::other_peer;
        // Pairs with the release in advance(), which another process may have made.
        const bool in_sequence =
            record.position.load(std::memory_order_acquire) == position_at(request.psn, request.offset);
        if (rarely(!in_sequence && (is_reliable(request.transport) || request.offset != 0)))
            return Objection::out_of_sequence;
    }
    if (rarely(record.mtu != request.mtu && request.total > 128U << std::min<unsigned>(record.mtu, request.mtu)))
        return Objection::other_mtu;
    if (request.operation == Operation::send) return Objection::none;
    if (rarely((record.access & right_needed(request.operation)) == 0)) return Objection::not_enabled;
    if (rarely(fetches(request.operation) && record.read_depth == 0)) return Objection::no_read_depth;
    const bool word = is_atomic(request.operation) || request.operation == Operation::atomic_write;
    return word && request.remote_address % 8 != 0 ? Objection::misaligned : Objection::none;
}

inline Objection vet(const ResponderRecord& record, const SharedQueueRecord& queue, const Request& request) noexcept {
    // Pairs with the release store that opens the gate.
    const bool open = queue.gate.load(std::memory_order_acquire) == request.srq_number;
    return open && queue.xrc_domain == record.xrc_domain ? Objection::none : Objection::other_xrc_domain;
}

// Every segment is checked against the whole message, so that one that will fail changes nothing.
inline KeyUse remote_use(const Request& request, std::uint32_t domain) noexcept {
    return {request.key,  domain, qpn_of(request.destination), right_needed(request.operation), request.remote_address,
            request.total};
}

inline void advance(ResponderRecord& record, const Request& request) noexcept {
    if (is_addressed(request.transport)) return;
    record.position.store(request.is_last() ? position_at(request.next_psn(), 0)
                                            : position_at(request.psn, request.offset + request.length),
                          std::memory_order_release);
}

}  // namespace anyverbs::nic
