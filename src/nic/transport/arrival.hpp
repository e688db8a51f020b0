// What the responder's two ways have in common: telling the program of a message that has arrived.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "nic/engine.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {

// A datagram's receive starts with room for a routing header, whether or not one came.
inline std::uint32_t header_room(const Request& request) noexcept {
    return request.transport == Transport::ud && !request.has(Request::with_grh) ? grh_length : 0;
}

inline bool on_efa(const Request& request) noexcept {
    return request.transport >= Transport::srd && is_efa(port_of(request.destination));
}

inline void describe_arrival(const Request& request, const ResponderRecord& record, ibv_wc& wc,
                             Origin& origin) noexcept {
    if (request.operation != Operation::send) wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
    wc.byte_len = request.total + header_room(request);
    wc.qp_num = qpn_of(request.destination);
    wc.src_qp = qpn_of(request.source);
    wc.wc_flags = request.flags & (Request::with_grh | Request::with_immediate | Request::with_invalidate);
    if (request.has(Request::with_immediate) || request.has(Request::with_invalidate)) wc.imm_data = request.immediate;
    const PortId source = port_of(request.source);
    if (on_efa(request)) {
        origin.address_number = source == wire_port ? request.address_number : position_of(source);
        wc.slid = knows_sender(record, request) ? origin.address_number : efa::unknown_address_number;
    } else {
        wc.slid = lid_of(source);
        wc.sl = request.service_level;
    }
}

// The target's counts join the engine's later.
inline void count_arrival(const QueuePair* target, const Request& request) noexcept {
    ++(target != nullptr ? target->traffic().receives : engine().counters.receives);
    (target != nullptr ? target->traffic().receive_bytes : engine().counters.receive_bytes) += request.total;
}

// Nothing is inspected, and the queue pair has receives of its own and scatters none.
inline bool receives_plainly(const QueuePair& target) noexcept {
    return engine().inspector == nullptr && target.shared_queue() == nullptr && !target.options().scatters_receives;
}

inline bool fits_completion(const Request& request, const QueuePair& target) noexcept {
    return target.options().scatters_receives && request.total - 1 < target.receive_completions().payload_room();
}

}  // namespace anyverbs::nic
