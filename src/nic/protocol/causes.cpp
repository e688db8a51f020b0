#include "nic/protocol/causes.hpp"

#include <algorithm>
#include <array>

namespace anyverbs::nic {

namespace {

const char* name_of_right(std::uint32_t access) noexcept {
    switch (access) {
        case IBV_ACCESS_REMOTE_WRITE: return "IBV_ACCESS_REMOTE_WRITE";
        case IBV_ACCESS_REMOTE_READ: return "IBV_ACCESS_REMOTE_READ";
        case IBV_ACCESS_REMOTE_ATOMIC: return "IBV_ACCESS_REMOTE_ATOMIC";
        case IBV_ACCESS_LOCAL_WRITE: return "IBV_ACCESS_LOCAL_WRITE";
        default: return "IBV_ACCESS_MW_BIND or IBV_ACCESS_LOCAL_WRITE";
    }
}

const char* name_of_packet_type(std::uint8_t type) noexcept {
    if (type == packet_type(IBV_GID_TYPE_ROCE_V1, {})) return "RoCE v1";
    return type == packet_type(IBV_GID_TYPE_ROCE_V2, {}) ? "RoCE v2 over IPv6" : "RoCE v2 over IPv4";
}

void add_overrun(Line& line, const KeyUse& use, const KeyRecord& record) noexcept {
    const std::uint64_t offset = use.iova - record.iova;
    if (use.iova < record.iova) {
        line.add("start {} bytes before it", record.iova - use.iova);
    } else if (offset > record.length) {
        line.add("start {} bytes after its end", offset - record.length);
    } else {
        line.add("overrun it by {} bytes", use.length - (record.length - offset));
    }
}

}  // namespace

const char* name_of(Operation operation) noexcept {
    constexpr std::array names{"send",          "RDMA write",  "atomic write", "RDMA read",         "compare and swap",
                               "fetch and add", "window bind", "invalidation", "key configuration", "copy",
                               "wait",          "no-op"};
    static_assert(names.size() == static_cast<std::size_t>(Operation::nop) + 1);
    return names[static_cast<std::size_t>(operation)];
}

const char* name_of(ibv_event_type event) noexcept {
    switch (event) {
        case IBV_EVENT_CQ_ERR: return "IBV_EVENT_CQ_ERR";
        case IBV_EVENT_QP_REQ_ERR: return "IBV_EVENT_QP_REQ_ERR";
        case IBV_EVENT_QP_ACCESS_ERR: return "IBV_EVENT_QP_ACCESS_ERR";
        case IBV_EVENT_WQ_FATAL: return "IBV_EVENT_WQ_FATAL";
        case IBV_EVENT_DEVICE_FATAL: return "IBV_EVENT_DEVICE_FATAL";
        default: return "IBV_EVENT_QP_FATAL";
    }
}

const char* name_of(ibv_qp_state state) noexcept {
    constexpr std::array names{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
    return static_cast<std::size_t>(state) < names.size() ? names[state] : "an unknown state";
}

Line describe_key_fault(KeyFault fault, const KeyUse& use, const KeyRecord* record) noexcept {
    Line line;
    const char* role = use.qpn != 0 ? "rkey" : "lkey";
    line.add("{} {:#x} ", role, use.key);
    switch (fault) {
        case KeyFault::none:
        case KeyFault::unknown: return line.add("is unknown. Use the {} of the ibv_mr that holds the address", role);
        case KeyFault::byte_swapped:
            return line.add("is unknown, but {:#x} is known. Convert its byte order on both sides or on neither",
                            __builtin_bswap32(use.key));
        case KeyFault::deregistered:
            return line.add("has been deregistered. Keep a region until all work that uses it has completed");
        case KeyFault::invalidated:
            return line.add("is of a window or an indirect key that is not bound, or is bound with another tag");
        case KeyFault::other_domain:
            return line.add("belongs to another protection domain. Register the memory in the queue pair's");
        case KeyFault::other_queue_pair: return line.add("is a window that is bound to another queue pair");
        case KeyFault::no_right: return line.add("lacks {}. Add that to its access flags", name_of_right(use.access));
        case KeyFault::absent:
            return line.add("is on demand, and its {} bytes at {:#x} are unmapped or protected", use.length, use.iova);
        case KeyFault::gone:
            return line.add(
                "is good, but the memory of its {} bytes at {:#x} has gone, as when its file is truncated. Deregister "
                "memory before taking it away",
                use.length, use.iova);
        case KeyFault::out_of_bounds: break;
    }
    if (record == nullptr) return line.add("does not cover all the {} bytes at {:#x}", use.length, use.iova);
    line.add("covers {} bytes at {:#x}, and the {} bytes at {:#x} ", record->length, record->iova, use.length,
             use.iova);
    if (use.iova < std::min(record->length, record->iova / 2))
        return line.add("are far before it. Give the address itself, and not an offset into the region");
    add_overrun(line, use, *record);
    return line.add(". Correct the address or the length, or register more");
}

Line describe_other_mtu(std::uint32_t own_bytes, std::uint32_t sender_bytes, bool at_least) noexcept {
    return Line().add("its path_mtu is {} bytes, and the sender's is {}{}. Give both the smaller", own_bytes,
                      at_least ? "at least " : "", sender_bytes);
}

// A record that is another process's may be changing, which can only spoil the words.
Line describe_fault(RequestFault fault, const ResponderRecord* record, const Request& request,
                    Setup of_responder) noexcept {
    // The connection manager gives the rights to reads and atomics with a depth for them.
    if (fault == RequestFault::not_enabled && of_responder != Setup::by_hand && fetches(request.operation))
        fault = RequestFault::no_read_depth;
    Line line;
    const ResponderRecord unseen{};
    const ResponderRecord& known = record != nullptr ? *record : unseen;
    switch (fault) {
        case RequestFault::none:
            return line.add("it was not ready in time or is stopped, or a fault rule has dropped the packets");
        case RequestFault::closed: return line.add("it takes no requests");
        case RequestFault::other_transport: return line.add("the two are different types of queue pair");
        case RequestFault::other_peer:
            return line.add("its dest_qp_num and ah_attr name qp {:#x}{}. Exchange the numbers and addresses again",
                            qpn_of(known.peer), qpn_of(known.peer) == qpn_of(request.source) ? " on another port" : "");
        case RequestFault::other_roce_version:
            return line.add(
                "its GID is of {}, and the sender's of {}. Choose sgid_index of one type and family on both sides",
                name_of_packet_type(known.service_level), name_of_packet_type(request.service_level));
        case RequestFault::out_of_sequence:
            return line.add(
                "it expects sequence number {:#x}, and is sent {:#x}. Its rq_psn must be the sender's sq_psn",
                psn_at(known.position), request.psn);
        case RequestFault::other_qkey:
            return line.add("its qkey is {:#x}, and the request has {:#x}", known.access_key, request.access_key);
        case RequestFault::other_dc_key:
            return line.add("its dct_access_key is {:#x}, and the request has {:#x}", known.access_key,
                            request.access_key);
        case RequestFault::unknown_sender:
            return line.add("a read or a write needs its protection domain to have an address handle for the sender");
        case RequestFault::other_mtu: return describe_other_mtu(bytes_of(known.mtu & 7), bytes_of(request.mtu));
        case RequestFault::not_enabled:
            return line.add("its qp_access_flags lack {}. Add that on the way to INIT",
                            name_of_right(right_needed(request.operation)));
        case RequestFault::no_read_depth:
            return line.add("reads and atomics need {} to be 1 or more", responder_depth_knob.in(of_responder));
        case RequestFault::misaligned:
            return line.add("the address of an atomic must be a multiple of {}, and is {:#x}", request.total,
                            request.remote_address);
        case RequestFault::no_masked_atomics:
            return line.add("the responder's atomic_mode allows no masked atomics. Set it to 3");
        case RequestFault::other_xrc_domain:
            return line.add("remote_srqn {:#x} names no shared receive queue of its XRC domain", request.srq_number);
    }
    return line;
}

}  // namespace anyverbs::nic
