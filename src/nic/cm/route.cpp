#include "nic/cm/route.hpp"

#include <endian.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "nic/base/refusal.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic::cm {
namespace {

constexpr std::uint8_t packet_lifetime = 16;  // 4.096 us * 2^16, as Linux assumes on RoCE.
constexpr std::uint8_t ip_hop_limit = 64;
constexpr std::uint8_t selector_exactly = 2;

// The high halves of multicast GIDs: link scope, a signature, the default P_Key (RFC 4391).
constexpr std::uint64_t ipv4_group_prefix = 0xff12'401b'ffff'0000;
constexpr std::uint64_t ipv6_group_prefix = 0xff12'601b'ffff'0000;
constexpr std::uint64_t assigned_group_prefix = 0xff12'a01b'ffff'0000;

// The entry with that very address, or else the first for RoCE v2 of its family, preferring one that is not link-local.
std::uint8_t gid_index(const Device& device, const ibv_gid& address) noexcept {
    if (const auto exact = device.find_gid(address, IBV_GID_TYPE_ROCE_V2)) return *exact;
    for (std::uint32_t index = 1; index < device.gid_count(); ++index) {
        if (device.gid_type(index) == IBV_GID_TYPE_ROCE_V2 && is_ipv4(device.gid(index)) == is_ipv4(address))
            return static_cast<std::uint8_t>(index);
    }
    return 0;
}

// The address, right-aligned in sixteen bytes.
ibv_gid widened(const Address& address) noexcept {
    ibv_gid gid{};
    std::ranges::copy_backward(address.host(), std::end(gid.raw));
    return gid;
}

}  // namespace

ibv_gid gid_for(const Device& device, const Address& address) noexcept {
    return device.gid(gid_index(device, address.as_gid()));
}

ibv_gid group_gid_for(const Device& device, const Address& group, bool udp_port_space) {
    // On InfiniBand the wildcard asks for a new group, which others then join by its GID.
    if (group.is_wildcard() && !device.is_ethernet()) return make_gid(assigned_group_prefix, random_bits());
    if (!group.is_multicast()) {
        refuse(EINVAL, "{} is not a multicast address: use one in 224.0.0.0/4 or ff00::/8", group.text());
    }
    const ibv_gid given = widened(group);
    const std::uint64_t high = be64toh(given.global.subnet_prefix);
    const std::uint64_t low = be64toh(given.global.interface_id);
    if (device.is_ethernet()) return group.is_ipv4() ? make_gid(0, 0xffff'0000'0000 | low) : given;

    const std::uint64_t signature = udp_port_space ? 1 : 0;  // Keeps these groups apart from IPoIB's own.
    if (group.is_ipv4()) return make_gid(ipv4_group_prefix | signature, low & 0x0fff'ffff);
    constexpr std::uint64_t all_but_scope = 0xfff0'ffff'0000'0000;
    if ((high & all_but_scope) == (assigned_group_prefix & all_but_scope)) return given;
    return make_gid(ipv6_group_prefix | (high & 0xff00) | (udp_port_space ? signature : high & 0xff), low);
}

std::uint16_t group_lid_for(const ibv_gid& group) noexcept {
    constexpr std::uint16_t first = 0xc000;
    constexpr std::uint16_t permissive = 0xffff;
    return static_cast<std::uint16_t>(first + digest(group.raw) % (permissive - first));
}

ibv_sa_path_rec make_path(const Device& from, const ibv_gid& source, const ibv_gid& destination,
                          std::uint16_t destination_lid, std::uint8_t type_of_service) noexcept {
    return {.dgid = destination,
            .sgid = source,
            .dlid = htobe16(destination_lid),
            .slid = htobe16(from.lid()),
            .hop_limit = from.is_ethernet() ? ip_hop_limit : std::uint8_t{0},
            .traffic_class = from.is_ethernet() ? type_of_service : std::uint8_t{0},
            .reversible = 1,
            .numb_path = 1,
            .pkey = htobe16(Device::default_pkey),
            .mtu_selector = selector_exactly,
            .mtu = static_cast<std::uint8_t>(from.port_attributes().active_mtu),
            .rate_selector = selector_exactly,
            .rate = IBV_RATE_100_GBPS,
            .packet_life_time_selector = selector_exactly,
            .packet_life_time = packet_lifetime};
}

ibv_sa_path_rec unpack_path(const ibv_path_record& record) noexcept {
    const std::uint32_t flow_and_hops = be32toh(record.flowlabel_hoplimit);
    const auto value = [](std::uint8_t with_selector) { return static_cast<std::uint8_t>(with_selector & 0x3f); };
    return {.dgid = record.dgid,
            .sgid = record.sgid,
            .dlid = record.dlid,
            .slid = record.slid,
            .flow_label = htobe32((flow_and_hops >> 8) & 0xfffff),
            .hop_limit = static_cast<std::uint8_t>(flow_and_hops),
            .traffic_class = record.tclass,
            .reversible = 1,
            .numb_path = 1,
            .pkey = record.pkey,
            .sl = static_cast<std::uint8_t>(be16toh(record.qosclass_sl) & 0xf),
            .mtu_selector = selector_exactly,
            .mtu = value(record.mtu),
            .rate_selector = selector_exactly,
            .rate = value(record.rate),
            .packet_life_time_selector = selector_exactly,
            .packet_life_time = value(record.packetlifetime)};
}

ibv_sa_path_rec reversed(ibv_sa_path_rec path) noexcept {
    std::swap(path.sgid, path.dgid);
    std::swap(path.slid, path.dlid);
    return path;
}

bool ends_at(const ibv_sa_path_rec& path, const Device& device, const Address& address) noexcept {
    return be16toh(path.dlid) == device.lid() && std::ranges::equal(path.dgid.raw, gid_for(device, address).raw);
}

ibv_ah_attr address_vector(const Device& from, const ibv_sa_path_rec& path) noexcept {
    ibv_ah_attr vector{.dlid = be16toh(path.dlid), .sl = path.sl, .static_rate = path.rate, .port_num = 1};
    if (from.is_ethernet() || path.hop_limit > 0 || is_multicast(path.dgid)) {
        vector.is_global = 1;
        vector.grh = {.dgid = path.dgid,
                      .flow_label = be32toh(path.flow_label),
                      .sgid_index = gid_index(from, path.sgid),
                      .hop_limit = path.hop_limit,
                      .traffic_class = path.traffic_class};
    }
    return vector;
}

}  // namespace anyverbs::nic::cm
