#include "nic/protocol/device.hpp"

#include <endian.h>
#include <netinet/in.h>

#include <algorithm>
#include <bit>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {
namespace {

static_assert(settings::max_nics <= ethernet_port);

constexpr std::uint16_t first_multicast_lid = 0xc000;

ibv_gid gid_from(const settings::IpAddress& address) noexcept { return std::bit_cast<ibv_gid>(address); }

// Connection managers tell hosts apart by it.
__be64 guid_of(HostId host, std::uint8_t position, const settings::Interface* interface) noexcept {
    const std::uint64_t of_interface =
        interface != nullptr ? std::uint64_t{digest_of(gid_from(interface->addresses.back()))} << 8 : 0;
    return htobe64(default_guid(host, position) ^ of_interface);
}

template <std::size_t Size, class... Arguments>
void print(char (&field)[Size], fmt::format_string<Arguments...> text, Arguments... arguments) {
    *fmt::vformat_to_n(&field[0], Size - 1, text, fmt::make_format_args(arguments...)).out = '\0';
}

void add_infiniband_features(const Caps& limits, ibv_device_attr_ex& extended) noexcept {
    ibv_device_attr& basic = extended.orig_attr;
    basic.device_cap_flags = IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN |
                             IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_XRC |
                             IBV_DEVICE_MEM_MGT_EXTENSIONS;
    basic.max_srq_sge = static_cast<int>(limits.max_srq_sge);
    basic.atomic_cap = IBV_ATOMIC_HCA;
    basic.local_ca_ack_delay = 16;

    constexpr std::uint32_t messages = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    constexpr std::uint32_t all = messages | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
    extended.odp_caps = {
        .general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
        .per_transport_caps = {
            .rc_odp_caps = all, .uc_odp_caps = messages | IBV_ODP_SUPPORT_WRITE, .ud_odp_caps = messages}};
    extended.xrc_odp_caps = all;
    extended.completion_timestamp_mask = UINT64_MAX;
    extended.hca_core_clock = 1'000'000;  // In kHz: timestamps are nanoseconds.
    extended.device_cap_flags_ex = basic.device_cap_flags;
    extended.max_dm_size = limits.max_device_memory;
}

void add_ethernet_features(const Caps& limits, ibv_device_attr_ex& extended) noexcept {
    constexpr std::uint32_t raw_packets = 1U << IBV_QPT_RAW_PACKET;
    extended.orig_attr.device_cap_flags |= IBV_DEVICE_RAW_IP_CSUM | IBV_DEVICE_MANAGED_FLOW_STEERING;
    extended.device_cap_flags_ex = extended.orig_attr.device_cap_flags | IBV_DEVICE_RAW_SCATTER_FCS;
    extended.raw_packet_caps =
        IBV_RAW_PACKET_CAP_CVLAN_STRIPPING | IBV_RAW_PACKET_CAP_SCATTER_FCS | IBV_RAW_PACKET_CAP_IP_CSUM;
    extended.tso_caps = {longest_tso, raw_packets};
    extended.rss_caps = {raw_packets, limits.max_rss_tables, largest_rss_table,
                         limits.has_connectx_library ? rss_fields : rss_fields & ~IBV_RX_HASH_INNER,
                         IBV_RX_HASH_FUNC_TOEPLITZ};
    extended.max_wq_type_rq = limits.max_wq;
}

}  // namespace

Device::Device(std::uint8_t position, std::string_view verbs_name, const Caps& caps, const settings::Settings& settings)
    : ibv_device{},
      caps_(&caps),
      interface_(settings.interface_of(position)),
      host_(settings.host),
      guid_(guid_of(host_, position, interface_)),
      is_on_wire_(host_ || interface_ != nullptr),
      port_(position | (caps.has_own_fabric                              ? vendor_port
                        : settings.link == settings::LinkLayer::ethernet ? ethernet_port
                                                                         : 0)) {
    node_type = caps.has_own_fabric ? IBV_NODE_UNSPECIFIED : IBV_NODE_CA;
    transport_type = caps.has_own_fabric ? IBV_TRANSPORT_UNSPECIFIED : IBV_TRANSPORT_IB;
    print(name, "{}", verbs_name);
    print(dev_name, "uverbs{}", position);
    print(dev_path, "/sys/class/infiniband_verbs/uverbs{}", position);
    print(ibdev_path, "/sys/class/infiniband/{}", verbs_name);
}

bool is_software_guid(__be64 guid) noexcept { return be64toh(guid) >> 40 == first_guid >> 40; }

ibv_mtu Device::mtu(std::uint32_t extra_headers) const noexcept {
    constexpr std::uint32_t longest_headers = 96;  // As Linux reckons: IPv6, UDP, the transport's, and the ICRC.
    int code = IBV_MTU_4096;
    while (interface() != nullptr && code > IBV_MTU_256 &&
           bytes_of(code) + longest_headers + extra_headers > interface()->mtu)
        --code;
    return static_cast<ibv_mtu>(code);
}

ibv_device_attr_ex Device::attributes() const noexcept {
    const Caps& limits = *caps_;
    const auto count = [](std::uint32_t value) { return static_cast<int>(value); };
    ibv_device_attr_ex extended{};
    ibv_device_attr& basic = extended.orig_attr;
    print(basic.fw_ver, "{}", ANYVERBS_VERSION);
    basic.node_guid = basic.sys_image_guid = guid();
    basic.max_mr_size = limits.max_region;
    basic.page_size_cap = ~std::uint64_t{0xfff};
    basic.vendor_id = limits.vendor_id;
    basic.vendor_part_id = limits.part_id;
    basic.max_qp = count(limits.max_qp);
    basic.max_qp_wr = count(limits.max_wr);
    basic.max_srq_wr = count(limits.max_srq_wr);
    basic.max_sge = count(limits.max_sge);
    basic.max_sge_rd = count(limits.max_rdma_sge);
    basic.max_cq = count(limits.max_cq);
    basic.max_cqe = count(limits.max_cqe);
    basic.max_mr = count(limits.max_mr);
    basic.max_mw = count(limits.max_mw);
    basic.max_pd = count(limits.max_pd);
    basic.max_ah = count(limits.max_ah);
    basic.max_srq = count(limits.max_srq);
    basic.max_qp_rd_atom = basic.max_qp_init_rd_atom = count(limits.max_rd_atomic);
    basic.max_res_rd_atom = count(limits.max_rd_atomic * limits.max_qp);
    basic.max_mcast_grp = count(limits.max_multicast_groups);
    basic.max_mcast_qp_attach = count(limits.max_group_members);
    basic.max_total_mcast_qp_attach = count(limits.max_multicast_groups * limits.max_group_members);
    basic.max_pkeys = 1;
    extended.phys_port_cnt_ex = basic.phys_port_cnt = 1;
    if (!limits.has_own_fabric) add_infiniband_features(limits, extended);
    if (is_ethernet()) add_ethernet_features(limits, extended);
    limits.amend(extended);
    return extended;
}

ibv_port_attr Device::port_attributes() const noexcept {
    ibv_port_attr port{};
    const bool up = condition() == Condition::active && !has_lost_carrier();
    port.state = up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
    port.phys_state = up ? 5 : 2;  // Link up, or polling.
    port.max_mtu = IBV_MTU_4096;
    port.active_mtu = caps_->has_own_fabric ? IBV_MTU_4096 : mtu();
    port.gid_tbl_len = static_cast<int>(gid_table_length());
    port.pkey_tbl_len = 1;
    port.max_msg_sz = caps_->max_message;
    port.max_vl_num = 1;
    port.active_width = 2;   // 4x...
    port.active_speed = 32;  // ...25 Gb/s.
    if (caps_->has_own_fabric) {
        port.link_layer = IBV_LINK_LAYER_UNSPECIFIED;
        port.max_msg_sz = caps_->max_datagram;
        port.lmc = 1;
    } else if (is_ethernet()) {
        port.link_layer = IBV_LINK_LAYER_ETHERNET;
        port.port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS;
        port.flags = IBV_QPF_GRH_REQUIRED;
    } else {
        port.link_layer = IBV_LINK_LAYER_INFINIBAND;
        port.port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_SYS_IMAGE_GUID_SUP;
        port.lid = lid();
        port.sm_lid = first_lid_of(host_ ? HostId(0) : std::nullopt);
        port.subnet_timeout = 18;
    }
    return port;
}

void Device::check_port(std::uint32_t number, const char* field) const {
    if (number != 1) refuse(EINVAL, "{} has no port {}. Set {} to 1, its only port", &name[0], number, field);
}

std::uint32_t Device::gid_count() const noexcept {
    if (!is_ethernet()) return 1;
    return interface() != nullptr ? static_cast<std::uint32_t>(interface()->addresses.size()) : 4;
}

ibv_gid Device::gid(std::uint32_t index) const noexcept {
    if (index >= gid_count()) return {};
    if (interface() == nullptr) return default_gid(host_, position_of(port_), index);
    // A device with one GID has the first address that is not link-local.
    const auto& addresses = interface()->addresses;
    return gid_from(addresses[caps_->has_own_fabric && addresses.size() > 1 ? 1 : index]);
}

ibv_gid_type Device::gid_type(std::uint32_t index) const noexcept {
    if (!is_ethernet()) return IBV_GID_TYPE_IB;
    return index % 2 == 0 && interface() == nullptr ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
}

std::optional<std::uint8_t> Device::find_gid(const ibv_gid& wanted, ibv_gid_type type) const noexcept {
    for (std::uint32_t index = 0; index < gid_count(); ++index) {
        if (gid_type(index) == type && same_gid(gid(index), wanted)) return static_cast<std::uint8_t>(index);
    }
    return std::nullopt;
}

void Device::require(bool has_it, const char* feature) const {
    if (!has_it) refuse(EOPNOTSUPP, "{} has no {}. Choose another kind of device with --nic", &name[0], feature);
}

void Device::require_raw_packets() const {
    require(!caps_->has_own_fabric, "raw packets");
    if (!is_ethernet())
        refuse(EOPNOTSUPP, "{} is on InfiniBand, and raw packets need Ethernet. Run with --link ethernet", &name[0]);
}

void Device::check_source(const ibv_ah_attr& address) const {
    check_port(address.port_num, "ah_attr.port_num");
    if (lid() == 0 && address.is_global == 0) {
        refuse(EINVAL, "{} {} port needs a global route: set is_global, grh.dgid and grh.sgid_index",
               is_ethernet() ? "a" : "an", is_ethernet() ? "RoCE" : caps_->name);
    }
    if (address.is_global != 0 && !has_gid(address.grh.sgid_index)) {
        const std::uint8_t index = address.grh.sgid_index;
        refuse(index < gid_table_length() ? ENODATA : EINVAL, "sgid_index {} names no GID: {} has {}, from index 0{}",
               index, &name[0], gid_count(), index < gid_count() ? ", but that address has left the interface" : "");
    }
}

bool Device::answers_to(const ibv_gid& address) const noexcept {
    if (host_) return place_of(address) == Place{*host_, position_of(port_)};
    const auto is_wanted = [&](const settings::IpAddress& own) { return same_gid(gid_from(own), address); };
    return interface() != nullptr && std::ranges::any_of(interface()->addresses, is_wanted);
}

// A port reaches only those of its own link layer. One that is on a real network reaches no other device of this host.
PortId Device::port_at(const ibv_ah_attr& address) const noexcept {
    const ibv_gid& wanted = address.grh.dgid;
    if (interface() != nullptr) return answers_to(wanted) ? port_ : is_multicast(wanted) ? no_port : wire_port;
    const PortId layer = layer_of(port_);
    const auto place = layer != 0 ? place_of(wanted) : place_of_lid(address.dlid);
    const HostId host = host_ && place ? place->host : host_;
    for (PortId position = 0; position < settings::max_nics; ++position) {
        const bool gid_matches = same_gid(wanted, default_gid(host, position, layer != 0 ? address.grh.sgid_index : 0));
        const bool lid_matches = address.dlid == lid_of(position, first_lid_of(host));
        if (layer != 0 ? gid_matches : lid_matches && (address.is_global == 0 || gid_matches))
            return host == host_ ? layer | position : wire_port;
    }
    return no_port;
}

Path Device::resolve(const ibv_ah_attr& address) const {
    check_source(address);
    const bool global = address.is_global != 0 && !caps_->has_own_fabric;
    const ibv_global_route& route = address.grh;
    if (caps_->has_own_fabric && interface() == nullptr && port_at(address) == no_port) {
        refuse(EINVAL, "grh.dgid {} is not the GID of an {} port. Use what ibv_query_gid gives the peer",
               text_of(route.dgid).data(), caps_->name);
    }
    if ((is_ethernet() || interface() != nullptr) && route.dgid.global.subnet_prefix == 0 &&
        route.dgid.global.interface_id == 0) {
        refuse(EINVAL, "grh.dgid is all zeros: a RoCE port is addressed by its GID, from ibv_query_gid");
    }
    if ((interface() != nullptr || (is_ethernet() && !is_multicast(route.dgid))) &&
        is_ipv4(route.dgid) != is_ipv4(gid(route.sgid_index))) {
        refuse(EINVAL,
               "of grh.dgid and the GID at sgid_index {}, one is IPv4 and one is not: use the same index on "
               "both sides",
               route.sgid_index);
    }
    if (address.sl > 15) refuse(EINVAL, "service level {} is over the limit of 15", address.sl);
    const PortId destination = port_at(address);
    // The wire knows every port by its GID.
    const auto by_lid = destination == wire_port && lid() != 0 ? place_of_lid(address.dlid) : std::nullopt;
    return {.destination_gid = by_lid ? default_gid(by_lid->host, by_lid->rail, 0) : route.dgid,
            .flow_label = route.flow_label & 0xfffff,
            .destination_lid = address.dlid,
            .destination = destination,
            .multicast = global && is_multicast(route.dgid) && (is_ethernet() || address.dlid >= first_multicast_lid),
            .global = global,
            .source_gid_index = address.is_global != 0 ? route.sgid_index : std::uint8_t{0},
            .hop_limit = route.hop_limit,
            .traffic_class = route.traffic_class,
            .service_level = is_ethernet() ? packet_type(gid_type(route.sgid_index), route.dgid) : address.sl};
}

}  // namespace anyverbs::nic
