#include "nic/objects/address_handle.hpp"

#include <arpa/inet.h>
#include <netinet/ip.h>

#include <array>
#include <cstring>

#include "nic/base/refusal.hpp"
#include "nic/objects/context.hpp"

namespace anyverbs::nic {

namespace {

Path path_to(const Context& context, ibv_ah_attr address) {
    context.profile().adapt_address(context.device(), address);
    return context.device().resolve(address);
}

// A first word that looks like IPv6's may be left over, since an IPv4 header fills only the last 20 bytes.
bool holds_ipv4(const ibv_grh& header, const iphdr& ip) noexcept {
    if (ntohl(header.version_tclass_flow) >> 28 != 6) return ip.version == 4;
    return ip.ihl == sizeof ip / 4 && ipv4_checksum(ip) == 0;
}

}  // namespace

AddressHandle::AddressHandle(ProtectionDomain& domain, const ibv_ah_attr& address)
    : Object(domain.context(), ObjectKind::address_handle),
      AddressVector(domain.number(), path_to(context(), address)),
      owner_(&domain) {
    handle.context = context().verbs();
    handle.pd = &domain.handle;
}

void AddressHandle::prepare_to_attach() {
    reach(core(), device(), path());
    if (path().multicast) core().meet_multicast_peers();
}

void AddressHandle::attach() {
    set_handle(handle.handle, core().next_serial());
    count_in_domain(1);
}

void AddressHandle::detach() noexcept { count_in_domain(-1); }

void AddressHandle::count_in_domain(int change) {
    if (device().caps().has_own_fabric && path().destination != no_port) owner_->count_address(path(), change);
}

std::uint8_t reach(Core& core, const Device& device, const Path& path) {
    constexpr std::uint8_t usual_hop_limit = 64;
    const ibv_gid& gid = path.destination_gid;
    // RoCE v1 finds a link-local address in the GID itself.
    if (!device.is_ethernet() || is_multicast(gid) ||
        (is_link_local(gid) && device.gid_type(path.source_gid_index) == IBV_GID_TYPE_ROCE_V1))
        return path.hop_limit;
    if (path.destination < wire_port || (device.host() && path.destination == wire_port)) return usual_hop_limit;
    for (const Device& other : core.devices) {
        if (other.is_ethernet() && (other.interface() != nullptr || device.interface() != nullptr) &&
            other.find_gid(gid, IBV_GID_TYPE_ROCE_V2))
            refuse(ENETUNREACH, "grh.dgid {} is {}'s. With --net, {} and {} of one host cannot reach each other",
                   text_of(gid).data(), &other.name[0], &device.name[0], &other.name[0]);
    }
    if (device.interface() != nullptr) return core.host.reach(*device.interface(), gid);
    if (is_link_local(gid) || (is_ipv4(gid) && gid.raw[12] == IN_LOOPBACKNET))
        refuse(ETIMEDOUT, "no port answers for grh.dgid {}. Use what ibv_query_gid gives the peer",
               text_of(gid).data());
    refuse(ENETUNREACH, "{} has no route to grh.dgid {}. {}", &device.name[0], text_of(gid).data(),
           !core.settings.net.empty() ? "Give --net once for each device"
           : device.host()            ? "A simulated host reaches no real one"
                                      : "Other hosts need --net");
}

ibv_ah_attr reply_address(const Device& device, std::uint8_t port, const ibv_wc& completion, const ibv_grh& header) {
    ibv_ah_attr address{.dlid = completion.slid, .sl = completion.sl, .src_path_bits = completion.dlid_path_bits};
    address.port_num = port;
    if ((completion.wc_flags & IBV_WC_GRH) == 0) return address;
    device.check_port(port);

    ibv_grh grh{};
    iphdr ip{};
    std::memcpy(&grh, &header, sizeof grh);
    std::memcpy(&ip, reinterpret_cast<const std::byte*>(&header) + grh_ipv4_offset, sizeof ip);
    const std::uint32_t first_word = ntohl(grh.version_tclass_flow);
    ibv_gid ours = grh.dgid;
    ibv_gid_type type = IBV_GID_TYPE_IB;
    if (device.is_ethernet() && holds_ipv4(grh, ip)) {
        ours = mapped_gid(ip.daddr);
        type = IBV_GID_TYPE_ROCE_V2;
        address.grh = {.dgid = mapped_gid(ip.saddr), .hop_limit = ip.ttl, .traffic_class = ip.tos};
    } else if (first_word >> 28 == 6 && (grh.next_hdr == IPPROTO_UDP || grh.next_hdr == next_header_bth)) {
        if (device.is_ethernet()) type = grh.next_hdr == IPPROTO_UDP ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
        address.grh = {.dgid = grh.sgid,
                       .flow_label = first_word & 0xfffff,
                       .hop_limit = grh.hop_limit,
                       .traffic_class = static_cast<std::uint8_t>(first_word >> 20)};
    } else {
        refuse(EPROTONOSUPPORT, "grh holds no routing header. It must point at the first 40 bytes of the receive");
    }
    const auto index = device.find_gid(ours, type);
    if (!index) refuse(EINVAL, "the datagram was not sent to a GID of this port. A multicast cannot be answered so");
    address.grh.sgid_index = *index;
    address.is_global = 1;
    return address;
}

}  // namespace anyverbs::nic
