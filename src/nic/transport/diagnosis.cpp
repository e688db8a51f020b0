#include "nic/transport/diagnosis.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <memory>

#include "nic/transport/core.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {
namespace {

const Path& path_of(const QpContext& owner, const Work& work) noexcept {
    return is_addressed(owner.transport()) ? work.path : owner.path();
}

Line describe_unknown_address(const Device& device, const Path& path) noexcept {
    Line line;
    line.add("no port has the address in ah_attr:");
    if (device.lid() != 0) line.add(" dlid {}", path.destination_lid);
    if (path.global) line.add(" dgid {}", text_of(path.destination_gid).data());
    if (device.host())
        return line.add(
            ". Use what ibv_query_port and ibv_query_gid give the peer, which must be on a simulated host too");
    if (device.is_on_wire()) return line.add(". A multicast address needs IBV_QPT_UD, and the remote_qpn 0xffffff");
    return line.add(". Use what ibv_query_port and ibv_query_gid give the peer, and the same --link on both sides");
}

Line why_simulated_host_is_silent(const QpContext& owner, Place far) noexcept {
    const Device& device = owner.device();
    SharedTopology& topology = owner.core().topology;
    Line line;
    if (const auto* rule = topology.cross({*device.host(), position_of(device.port())}, far).stopped_by)
        return line.add("the fault rule '{}' keeps our packets from it", rule->text.c_str());
    if (topology.get() != nullptr) {
        const settings::Topology::Equipment equipment = topology.get()->equipment[far.host];
        if (equipment.count == 0)
            return line.add("that host is not on fabric {}. Give both sides the same --fabric",
                            owner.core().settings.fabric.c_str());
        if (far.rail >= equipment.count || equipment.link != owner.core().settings.link ||
            (equipment.kind_at(far.rail) == settings::NicKind::efa) != device.caps().has_own_fabric)
            return line.add("that host has no such port. Give both sides the same --nic and --link");
    }
    return line.add("it is gone or not in RTR, or expects another port, peer, RoCE version or sequence number");
}

Line why_host_is_silent(const QpContext& owner, const Path& path) noexcept {
    const Device& device = owner.device();
    if (const auto far = device.host() ? place_of(path.destination_gid) : std::nullopt)
        return why_simulated_host_is_silent(owner, *far);
    const char* interface = device.interface()->name.c_str();
    Line line;
    if (device.has_lost_carrier()) return line.add("the link of {} is down", interface);
    if (!device.has_gid(path.source_gid_index))
        return line.add("our address at sgid_index {} has been taken off {}", path.source_gid_index, interface);
    if (!settings::admits(owner.core().settings.allowed, std::bit_cast<settings::IpAddress>(path.destination_gid)))
        return line.add("our own --allow drops its answers. Add {} to it", text_of(path.destination_gid).data());
    if (const int error = owner.worker().wire->last_send_error(); error == EMSGSIZE) {
        return line.add("a link on the way is too narrow for its packets. Lower path_mtu, or raise that link's MTU");
    } else if (error != 0) {
        return line.add("this host has refused to send on {}: {}", interface, std::strerror(error));
    }
    return line.add(
        "it is gone, not in RTR, or expects another peer or sequence number; or its --allow, a firewall or a smaller "
        "MTU keeps our packets from its UDP port 4791");
}

std::shared_ptr<ResponderRecord> record_of_peer(const QpContext& owner, const Request& request) noexcept {
    if (port_of(request.destination) >= wire_port) return nullptr;
    return owner.core().fabric->foreign_record(qpn_of(request.destination)).record;
}

}  // namespace

Line describe_peer(const QpContext& owner, const Work& work) noexcept {
    const Path& path = path_of(owner, work);
    Line line;
    line.add("qp {:#x}", is_addressed(owner.transport()) ? work.remote_queue : owner.attributes().dest_qp_num);
    if (path.destination != wire_port) return line;
    const auto far = owner.device().host() ? place_of(path.destination_gid) : std::nullopt;
    return far ? line.add(" on {}{}", settings::host_prefix, far->host)
               : line.add(" on {}", text_of(path.destination_gid).data());
}

Line why_refused(const QpContext& owner, const Request& request, Verdict verdict) noexcept {
    const std::uint8_t detail = verdict.cause;
    if (detail == receive_too_short)
        return Line().add("its receive is shorter than the {} bytes sent. Post longer receives", request.total);
    if (detail > cause_code(RequestFault::none))
        return describe_fault(static_cast<RequestFault>(detail & 0x3f), record_of_peer(owner, request).get(), request,
                              of_peer(owner.setup));
    if (detail != 0) {
        const auto key = owner.core().fabric->foreign_key(qpn_of(request.destination), request.key);
        return describe_key_fault(static_cast<KeyFault>(detail), remote_use(request, 0), key ? &*key : nullptr);
    }
    Line line;
    if (verdict.syndrome == Syndrome::nak_remote_access) {
        line.add("rkey {:#x} does not allow {} bytes at {:#x}, or that memory has gone{}", request.key, request.total,
                 request.remote_address, request.transport == TransportType::dc ? ", or the DC key is wrong" : "");
    } else if (verdict.syndrome == Syndrome::nak_invalid_request) {
        if (fetches(request.operation) && owner.setup != Setup::by_hand)
            return describe_fault(RequestFault::no_read_depth, nullptr, request, of_peer(owner.setup))
                .add(", and an atomic must be aligned");
        line.add(
            "its receive is too short, its qp_access_flags or path_mtu do not allow this, or the request is malformed");
    } else {
        line.add("its receive, or its completion queue, is at fault");
    }
    return line.add(". Its process can tell more");
}

Line why_silent(const QpContext& owner, const Work& work, const Request& request) noexcept {
    Line line;
    if (owner.device().condition() != Condition::active) return line.add("our port is down");
    if (port_of(request.destination) == no_port) return describe_unknown_address(owner.device(), path_of(owner, work));
    if (qpn_of(request.destination) == multicast_qpn)
        return line.add("ah_attr names no multicast group, or a fault rule has dropped it");
    if (port_of(request.destination) == wire_port) return why_host_is_silent(owner, path_of(owner, work));
    const auto record = record_of_peer(owner, request);
    if (!record) return line.add("its process is gone or on another fabric, or the number is wrong");
    if (record->handles == 0)
        return line.add("its process has no such queue pair: it is destroyed, or the number is wrong");
    const auto state = static_cast<ibv_qp_state>(record->state.load());
    if (state < IBV_QPS_RTR) return line.add("it is in {}. Wait until it is in RTR before sending", name_of(state));
    if (state == IBV_QPS_ERR) return line.add("it is in ERR. Its process can tell why");
    if (record->port != port_of(request.destination)) return line.add("it is on another port than ah_attr names");
    if (record->gate == 0)
        return is_point_to_point(request.transport) ? line.add("its port is down")
                                                    : line.add("its port is down, or it is of a type that only sends");
    return describe_fault(check_request(*record, request), record.get(), request, of_peer(owner.setup));
}

}  // namespace anyverbs::nic
