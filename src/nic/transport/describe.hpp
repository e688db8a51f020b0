// What the two kinds of requester have in common: turning work into a request, and into memory.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <cstdint>

#include "nic/engine.hpp"
#include "nic/inspect/diagnosis.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/mlx5/wqe_reader.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/transport/work.hpp"

namespace anyverbs::nic {

// Offers as much of the work from `offset` as a link may be offered.
inline void describe_segment(const Work& work, std::uint32_t offset, Request& request) noexcept {
    request.operation = work.operation;
    request.flags = work.flags;
    request.immediate = work.immediate;
    request.total = work.length;
    request.offset = offset;
    request.length = std::min(work.length - offset, max_segment);
    if (work.operation == Operation::send) return;
    request.remote_address = work.remote_address;
    request.key = work.key;
    if (is_atomic(work.operation)) request.atomic = work.atomic;
}

inline void describe_destination(const Work& work, Request& request) noexcept {
    request.destination = work.destination();
    request.access_key = work.access_key;
    request.service_level = work.path.service_level;
}

// For a send that has left before it was queued.
inline void record_destination(const Destination& destination, const Path& path, Work& work) noexcept {
    work.path = path;
    work.remote_queue = destination.qpn & low_24_bits;
    work.access_key = destination.access_key;
    work.stream = destination.stream;
}

inline bool resolve_work(Work& work, const QueuePair& owner, std::uint32_t offset, std::uint32_t length,
                         Pieces& pieces) noexcept {
    if (rarely(work.is(Work::end_first))) offset += work.front_length;
    if (work.is_inline) {
        pieces.add(work.data() + offset, length);
        return true;
    }
    const std::uint32_t access = fetches(work.operation) ? IBV_ACCESS_LOCAL_WRITE : 0;
    if (rarely(work.is(Work::wqe))) return mlx5::resolve_segments(work, owner, access, offset, length, pieces);
    return engine().keys.resolve(work.entries(), owner.domain(), access, offset, length, pieces, owner.number());
}

inline Carried carry(QueuePair& owner, Work& work, Route& route, Transfer& transfer) noexcept {
    Inspector* inspector = engine().inspector;
    return rarely(inspector != nullptr) ? inspector->carry(owner, work, route, transfer) : route.carry(transfer);
}

inline void count_request(const QueuePair& owner, const Work& work) noexcept {
    ++owner.traffic().requests;
    owner.traffic().request_bytes += work.length;
}

inline void count_error(const QueuePair& owner, const Work& work, ibv_wc_status status) noexcept {
    ++engine().counters.errors;
    owner.note_error(name_of(work.operation), work.wr_id, status);
}

// Copies what a segment has fetched to the work's memory, unless the route has. Explains a failure.
inline bool place_fetched(Work& work, const QueuePair& owner, const Ticket& ticket, const std::byte* bytes) noexcept {
    if (bytes == nullptr) return true;
    Pieces pieces;
    if (!resolve_work(work, owner, ticket.offset, ticket.length, pieces)) return false;
    return pieces.scatter(bytes, ticket.length) || explained(false, memory_gone_cause, owner.number());
}

}  // namespace anyverbs::nic
