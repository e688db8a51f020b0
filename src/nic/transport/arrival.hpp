// What the responder's two paths have in common: telling the program of a message that has arrived.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "nic/protocol/request.hpp"
#include "nic/protocol/responder_record.hpp"
#include "nic/queues/completion.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/host_numbers.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {

inline void describe_arrival(const Request& request, const ResponderRecord& record, std::uint16_t first_lid, ibv_wc& wc,
                             Origin& origin) noexcept {
    if (request.operation != Operation::send) wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
    wc.byte_len = request.total + header_room(request);
    wc.qp_num = qpn_of(request.destination);
    wc.src_qp = qpn_of(request.source);
    wc.wc_flags = request.flags & (Request::with_grh | Request::with_immediate | Request::with_invalidate);
    if (request.has(Request::with_immediate) || request.has(Request::with_invalidate)) wc.imm_data = request.immediate;
    const PortId source = port_of(request.source);
    if (is_on_vendor_port(request)) {
        origin.address_number = source == wire_port ? request.address_number : position_of(source);
        wc.slid = knows_sender(record, request) ? origin.address_number : unknown_address_number;
    } else {
        wc.slid = rarely(source == wire_port) ? request.source_lid() : lid_of(source, first_lid);
        wc.sl = request.service_level;
    }
}

inline void count_arrival(const QpContext& target, const Request& request) noexcept {
    ++target.traffic().receives;
    target.traffic().receive_bytes += request.total;
    target.port_counts().received.add(request.total, request.mtu);
    // Only EFA has counters, so the fast path of RC need not look.
    if (is_addressed(request.transport))
        target.count(request.operation == Operation::send ? Counted::receive : Counted::remote_write, true);
}

inline void count_served(const QpContext& target, const Request& request) noexcept {
    ++target.traffic().served;
    target.traffic().served_bytes += request.total;
    count_served(target.port_counts().served, request);
    target.count(request.operation == Operation::read ? Counted::remote_read : Counted::remote_write, true);
}

inline bool fits_completion(const Request& request, const QpContext& target) noexcept {
    return request.total - 1 < target.options().receive_scatter;
}

}  // namespace anyverbs::nic
