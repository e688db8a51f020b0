#include "nic/objects/address_handle.hpp"

#include <arpa/inet.h>
#include <netinet/ip.h>

#include <array>
#include <cstring>

#include "nic/base/refusal.hpp"
#include "nic/objects/context.hpp"

namespace anyverbs::nic {

AddressHandle::AddressHandle(ProtectionDomain& domain, const ibv_ah_attr& address)
    : Object(domain.context(), ObjectKind::address_handle),
      AddressVector(domain.number(), device().resolve(address)),
      owner_(&domain) {
    handle.context = context().verbs();
    handle.pd = &domain.handle;
}

void AddressHandle::prepare_to_attach() {
    if (path().multicast) core().meet_multicast_peers();
}

void AddressHandle::attach() {
    handle.handle = core().next_serial();
    count_in_domain(1);
}

void AddressHandle::detach() noexcept { count_in_domain(-1); }

void AddressHandle::count_in_domain(int change) {
    if (device().caps().has_own_fabric && path().destination != no_port) owner_->count_address(path(), change);
}

ibv_ah_attr reply_address(const Device& device, std::uint8_t port, const ibv_wc& completion, const ibv_grh* header) {
    device.check_port(port);
    ibv_ah_attr address{.dlid = completion.slid, .sl = completion.sl, .src_path_bits = completion.dlid_path_bits};
    address.port_num = port;
    if ((completion.wc_flags & IBV_WC_GRH) == 0) return address;
    if (header == nullptr) refuse(EINVAL, "the completion has IBV_WC_GRH, and grh is null");

    ibv_grh grh{};
    iphdr ip{};
    std::memcpy(&grh, header, sizeof grh);
    std::memcpy(&ip, reinterpret_cast<const std::byte*>(header) + grh_ipv4_offset, sizeof ip);
    const std::uint32_t first_word = ntohl(grh.version_tclass_flow);
    ibv_gid ours = grh.dgid;
    ibv_gid_type type = IBV_GID_TYPE_IB;
    if (device.is_ethernet() && ip.version == 4 && ip.ihl == sizeof ip / 4 && ipv4_checksum(ip) == 0) {
        ours = mapped_gid(ip.daddr);
        type = IBV_GID_TYPE_ROCE_V2;
        address.grh = {.dgid = mapped_gid(ip.saddr), .hop_limit = ip.ttl, .traffic_class = ip.tos};
    } else if (first_word >> 28 == 6) {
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
