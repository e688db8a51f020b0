#include "nic/inspect/diagnosis.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <array>

#include "nic/engine.hpp"
#include "nic/objects/qp_rules.hpp"
#include "nic/objects/queue_pair.hpp"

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

const Path& path_of(const QueuePair& owner, const Work& work) noexcept {
    return is_addressed(owner.transport()) ? work.path : owner.path();
}

std::array<char, INET6_ADDRSTRLEN> text_of(const ibv_gid& gid) noexcept {
    const bool short_form = is_ipv4(gid);
    std::array<char, INET6_ADDRSTRLEN> text{};
    inet_ntop(short_form ? AF_INET : AF_INET6, &gid.raw[short_form ? 12 : 0], text.data(), text.size());
    return text;
}

Line describe_unknown_address(const Device& device, const Path& path) noexcept {
    Line line;
    line.add("no port has the address in ah_attr:");
    if (device.lid() != 0) line.add(" dlid {}", path.destination_lid);
    if (path.global) line.add(" dgid {}", text_of(path.destination_gid).data());
    return line.add(". Use what ibv_query_port and ibv_query_gid give the peer, and the same --link on both sides");
}

std::shared_ptr<ResponderRecord> record_of_peer(const Request& request) noexcept {
    if (port_of(request.destination) >= wire_port) return nullptr;
    return engine().link->foreign_record(qpn_of(request.destination)).record;
}

}  // namespace

const char* name_of(Operation operation) noexcept {
    constexpr std::array names{"send",          "RDMA write",  "atomic write", "RDMA read",         "compare and swap",
                               "fetch and add", "window bind", "invalidation", "key configuration", "copy",
                               "no-op"};
    static_assert(names.size() == static_cast<std::size_t>(Operation::nop) + 1);
    return names[static_cast<std::size_t>(operation)];
}

const char* name_of(ibv_event_type event) noexcept {
    switch (event) {
        case IBV_EVENT_CQ_ERR: return "IBV_EVENT_CQ_ERR";
        case IBV_EVENT_QP_REQ_ERR: return "IBV_EVENT_QP_REQ_ERR";
        case IBV_EVENT_QP_ACCESS_ERR: return "IBV_EVENT_QP_ACCESS_ERR";
        case IBV_EVENT_DEVICE_FATAL: return "IBV_EVENT_DEVICE_FATAL";
        default: return "IBV_EVENT_QP_FATAL";
    }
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
Line describe_objection(Objection objection, const ResponderRecord* record, const Request& request) noexcept {
    Line line;
    const ResponderRecord unseen{};
    const ResponderRecord& known = record != nullptr ? *record : unseen;
    switch (objection) {
        case Objection::none:
            return line.add("it was not ready in time or is stopped, or a fault rule has dropped the packets");
        case Objection::closed: return line.add("it takes no requests");
        case Objection::other_transport: return line.add("the two are different types of queue pair");
        case Objection::other_peer:
            return line.add("its dest_qp_num and ah_attr name qp {:#x}{}. Exchange the numbers and addresses again",
                            qpn_of(known.peer), qpn_of(known.peer) == qpn_of(request.source) ? " on another port" : "");
        case Objection::out_of_sequence:
            return line.add(
                "it expects sequence number {:#x}, and is sent {:#x}. Its rq_psn must be the sender's sq_psn",
                psn_at(known.position), request.psn);
        case Objection::other_qkey:
            return line.add("its qkey is {:#x}, and the request has {:#x}", known.access_key, request.access_key);
        case Objection::other_dc_key:
            return line.add("its dct_access_key is {:#x}, and the request has {:#x}", known.access_key,
                            request.access_key);
        case Objection::unknown_sender:
            return line.add("a read or a write needs its protection domain to have an address handle for the sender");
        case Objection::other_mtu: return describe_other_mtu(bytes_of(known.mtu & 7), bytes_of(request.mtu));
        case Objection::not_enabled:
            return line.add("its qp_access_flags lack {}. Add that on the way to INIT",
                            name_of_right(right_needed(request.operation)));
        case Objection::no_read_depth: return line.add("reads and atomics need its max_dest_rd_atomic to be 1 or more");
        case Objection::misaligned:
            return line.add("the address of an atomic must be a multiple of 8, and is {:#x}", request.remote_address);
        case Objection::other_xrc_domain:
            return line.add("remote_srqn {:#x} names no shared receive queue of its XRC domain", request.srq_number);
    }
    return line;
}

Line describe_peer(const QueuePair& owner, const Work& work) noexcept {
    const Path& path = path_of(owner, work);
    Line line;
    line.add("qp {:#x}", is_addressed(owner.transport()) ? work.remote_queue : owner.attributes().dest_qp_num);
    return path.destination != wire_port ? line : line.add(" on {}", text_of(path.destination_gid).data());
}

Line why_refused(const Request& request, Verdict verdict) noexcept {
    const std::uint8_t detail = verdict.rnr_timer;
    if (detail == receive_too_short)
        return Line().add("its receive is shorter than the {} bytes sent. Post longer receives", request.total);
    if (detail > detail_of(Objection::none))
        return describe_objection(static_cast<Objection>(detail & 0x3f), record_of_peer(request).get(), request);
    if (detail != 0) {
        const auto key = engine().link->foreign_key(qpn_of(request.destination), request.key);
        return describe_key_fault(static_cast<KeyFault>(detail), remote_use(request, 0), key ? &*key : nullptr);
    }
    Line line;
    if (verdict.outcome == Outcome::access_error) {
        line.add("rkey {:#x} does not allow {} bytes at {:#x}, or that memory has gone{}", request.key, request.total,
                 request.remote_address, request.transport == Transport::dc ? ", or the DC key is wrong" : "");
    } else if (verdict.outcome == Outcome::invalid_request) {
        line.add(
            "its receive is too short, its qp_access_flags or path_mtu do not allow this, or the request is malformed");
    } else {
        line.add("its receive, or its completion queue, is at fault");
    }
    return line.add(". Its process can tell more");
}

Line why_silent(const QueuePair& owner, const Work& work, const Request& request) noexcept {
    Line line;
    if (owner.device().condition() != Condition::active) return line.add("our port is down");
    if (port_of(request.destination) == no_port) return describe_unknown_address(owner.device(), path_of(owner, work));
    if (qpn_of(request.destination) == multicast_qpn)
        return line.add("ah_attr names no multicast group, or a fault rule has dropped it");
    if (port_of(request.destination) == wire_port) {
        return line.add(
            "it is gone, not in RTR, or expects another peer or sequence number, or UDP port 4791 does not reach it");
    }
    const auto record = record_of_peer(request);
    if (!record) return line.add("its process is gone or on another fabric, or the number is wrong");
    if (record->handles == 0)
        return line.add("its process has no such queue pair: it is destroyed, or the number is wrong");
    const auto state = static_cast<ibv_qp_state>(record->state.load());
    if (state < IBV_QPS_RTR) return line.add("it is in {}. Wait until it is in RTR before sending", name_of(state));
    if (state == IBV_QPS_ERR) return line.add("it is in ERR. Its process can tell why");
    if (record->port != port_of(request.destination)) return line.add("it is on another port than ah_attr names");
    if (record->gate == 0) return line.add("its port is down, or it is of a type that only sends");
    return describe_objection(vet(*record, request), record.get(), request);
}

}  // namespace anyverbs::nic
