#include "nic/objects/address_handle.hpp"

#include <arpa/inet.h>
#include <netinet/ip.h>

#include <array>
#include <cstring>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/objects/context.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint8_t next_header_bth = 0x1b;
constexpr std::size_t ipv4_offset = sizeof(ibv_grh) - sizeof(iphdr);

// Zero for a header whose checksum field is right.
std::uint16_t checksum(const iphdr& header) noexcept {
    std::array<std::uint16_t, sizeof header / 2> words{};
    std::memcpy(words.data(), &header, sizeof header);
    std::uint32_t sum = 0;
    for (const std::uint16_t word : words) sum += word;
    while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
    return static_cast<std::uint16_t>(~sum);
}

}  // namespace

AddressHandle::AddressHandle(ProtectionDomain& domain, const ibv_ah_attr& address)
    : Object(domain.context(), ObjectKind::address_handle), domain_(&domain), path_(device().resolve(address)) {
    handle.context = context().verbs();
    handle.pd = &domain.handle;
}

void AddressHandle::attach() {
    handle.handle = engine().next_serial();
    count_in_domain(1);
    if (!path_.multicast) return;
    engine().start();
    engine().link->meet_multicast_peers();
}

void AddressHandle::detach() noexcept { count_in_domain(-1); }

void AddressHandle::count_in_domain(int change) {
    if (!device().profile().is_efa() || path_.destination == no_port) return;
    engine().catch_up();
    if (path_.destination == wire_port) {
        domain_->count_host(path_.destination_gid, change);
    } else {
        domain_->count_address(path_.destination, change);
    }
}

ibv_grh make_grh(const ibv_gid& source, bool over_udp, const Path& path, std::uint32_t payload_length,
                 bool with_immediate) noexcept {
    // UDP, the base and datagram transport headers, the immediate, the padded payload and the CRC.
    const auto length = static_cast<std::uint16_t>((over_udp ? 8 : 0) + 12 + 8 + (with_immediate ? 4 : 0) +
                                                   round_up(payload_length, 4U) + 4);
    ibv_grh grh{};
    if (over_udp && is_ipv4(source) && is_ipv4(path.destination_gid)) {
        iphdr ip{};
        ip.version = 4;
        ip.ihl = sizeof ip / 4;
        ip.tos = path.traffic_class;
        ip.tot_len = htons(length + sizeof ip);
        ip.frag_off = htons(IP_DF);
        ip.ttl = path.hop_limit;
        ip.protocol = IPPROTO_UDP;
        std::memcpy(&ip.saddr, &source.raw[12], sizeof ip.saddr);
        std::memcpy(&ip.daddr, &path.destination_gid.raw[12], sizeof ip.daddr);
        ip.check = checksum(ip);
        std::memcpy(reinterpret_cast<std::byte*>(&grh) + ipv4_offset, &ip, sizeof ip);
        return grh;
    }
    grh.version_tclass_flow = htonl(6U << 28 | std::uint32_t{path.traffic_class} << 20 | path.flow_label);
    grh.paylen = htons(length);
    grh.next_hdr = over_udp ? std::uint8_t{IPPROTO_UDP} : next_header_bth;
    grh.hop_limit = path.hop_limit;
    grh.sgid = source;
    grh.dgid = path.destination_gid;
    return grh;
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
    std::memcpy(&ip, reinterpret_cast<const std::byte*>(header) + ipv4_offset, sizeof ip);
    const std::uint32_t first_word = ntohl(grh.version_tclass_flow);
    ibv_gid ours = grh.dgid;
    ibv_gid_type type = IBV_GID_TYPE_IB;
    if (device.is_ethernet() && ip.version == 4 && ip.ihl == sizeof ip / 4 && checksum(ip) == 0) {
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
