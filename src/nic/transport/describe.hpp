// What the two kinds of requester have in common: turning work into a request, and into memory.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <cstdint>

#include "nic/protocol/work.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/diagnosis.hpp"
#include "nic/transport/qp_context.hpp"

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
    if (!is_atomic(work.operation)) return;
    request.atomic = work.atomic;
    if (request.has(Request::masked)) request.masks = work.masks();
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

inline bool resolve_work(Work& work, const QpContext& owner, std::uint32_t offset, std::uint32_t length,
                         IoVector& iov) noexcept {
    if (rarely(work.is(Work::partial) || work.is(Work::doomed) || work.is(Work::headed))) {
        if (work.is(Work::doomed)) return iov.add(nullptr, length), true;
        if (work.is(Work::partial)) offset += work.front_length;
        if (work.is(Work::headed)) iov.add(work.data() + work.header_place, Offloads::in(work.immediate).header_length);
    }
    if (work.is_inline) {
        iov.add(work.data() + offset, length);
        return true;
    }
    const std::uint32_t access = fetches(work.operation) ? IBV_ACCESS_LOCAL_WRITE : 0;
    if (rarely(work.is(Work::wqe))) return owner.wqe_format().resolve(work, owner, access, offset, length, iov);
    return owner.core().keys.resolve(work.sges(), owner.pdn(), access, offset, length, iov, owner.number());
}

// See Transfer::has_company.
inline bool has_company(const QpContext& owner) noexcept {
    constexpr std::uint32_t several = 4;
    return owner.send_queue().held() >= several || owner.send_completions().unpolled() >= several;
}

inline SendStatus transmit(QpContext& owner, Work& work, std::uint32_t position, Route& route,
                           Transfer& transfer) noexcept {
    transfer.has_company = has_company(owner);
    Worker& worker = owner.worker();
    const SendStatus status = rarely(worker.hooks != nullptr)
                                  ? worker.hooks->transmit(owner, work, position, route, transfer)
                                  : route.transmit(transfer);
    if (status <= SendStatus::in_flight) worker.bytes_copied += transfer.request.length;
    return status;
}

inline bool is_plain_send(const ibv_send_wr& wr) noexcept {
    return wr.opcode == IBV_WR_SEND || wr.opcode == IBV_WR_SEND_WITH_IMM;
}

// For the fast path of an addressed send: fills in its destination, and gives its path and route. Either may be null.
inline std::pair<const Path*, LocalRoute*> aim_short_send(const QpContext& owner, const Destination& destination,
                                                          Request& request) noexcept {
    const Path* path = owner.send_queue().plain_path(destination);
    if (rarely(path == nullptr || destination.qpn > owner.device().caps().qpn_mask)) return {};
    request.destination = queue_address(path->destination, destination.qpn);
    request.access_key = destination.access_key;
    request.service_level = path->service_level;
    return {path, owner.worker().local->known_route_to(destination.qpn)};
}

// Gives the flow that the work belongs to.
inline settings::Flow& count_bytes(const QpContext& owner, const Work& work) noexcept {
    settings::Flow& flow = work.operation < Operation::read ? owner.port_counts().pushed
                           : fetches(work.operation)        ? owner.port_counts().fetched
                                                            : owner.worker().counters.local;
    owner.traffic().request_bytes += work.length;
    flow.bytes += work.length;
    flow.add_packets(work.length, owner.attributes().path_mtu);
    return flow;
}

inline void count_request(const QpContext& owner, const Work& work) noexcept {
    ++owner.traffic().requests;
    ++count_bytes(owner, work).messages;
}

inline void count_error(const QpContext& owner, const Work& work, ibv_wc_status status) noexcept {
    ++owner.worker().counters.errors;
    owner.note_error(name_of(work.operation), work.wr_id, status);
}

// For a fetch, once the GpuCopier has been awaited. Explains a failure.
inline bool has_landed(Work& work, const QpContext& owner) noexcept {
    IoVector iov;
    return resolve_work(work, owner, 0, work.length, iov) &&
           (!iov.any_lost() || explained(false, memory_gone_cause, owner.number()));
}

// Copies what a segment has fetched to the work's memory, unless the route has. Explains a failure.
inline bool place_fetched(Work& work, const QpContext& owner, const Cookie& cookie, const std::byte* bytes) noexcept {
    if (bytes == nullptr) return true;
    IoVector iov;
    if (!resolve_work(work, owner, cookie.offset, cookie.length, iov)) return false;
    return iov.scatter(bytes, cookie.length) || explained(false, memory_gone_cause, owner.number());
}

}  // namespace anyverbs::nic
