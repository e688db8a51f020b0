#include "nic/ethernet/flow_rule.hpp"

#include <linux/if_ether.h>
#include <netinet/in.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "nic/base/misuse.hpp"
#include "nic/base/refusal.hpp"

namespace anyverbs::nic::ethernet {
namespace {

constexpr std::uint32_t most_specifications = 10;

struct SpecHead {
    std::uint32_t type;
    std::uint16_t size;
};

// Programs pack their specifications, so none need be aligned.
template <class T>
T load(const std::byte* place) noexcept {
    T value{};
    std::memcpy(&value, place, sizeof value);
    return value;
}

class SpecReader {
public:
    explicit SpecReader(FlowRule& rule) noexcept : rule_(rule) {}

    void read_all(const std::byte* first, std::uint32_t count) {
        place_ = first;
        for (count_ = count; index_ != count_; ++index_, place_ += head_.size) {
            head_ = {load<std::uint32_t>(place_), load<std::uint16_t>(place_ + offsetof(SpecHead, size))};
            read();
        }
        check_ether_type(match.mask.outer, match.value.outer);
        check_ether_type(match.mask.inner, match.value.inner);
    }

    Match match{};
    bool is_for_multicast = false;  // As ConnectX's driver judges it: by the first specification alone.

private:
    // The library takes the size of the oldest kinds only for the way to the next.
    template <class Spec>
    Spec take(bool needs_size = false) const {
        if (head_.size < sizeof(Spec) && (needs_size || index_ + 1 != count_))
            refuse(EINVAL, "specification {} has the size {}. Set it to that of its struct, which is {}", index_,
                   head_.size, sizeof(Spec));
        return load<Spec>(place_);
    }
    [[nodiscard]] bool is_inner() const noexcept { return (head_.type & IBV_FLOW_SPEC_INNER) != 0; }
    Fields& masks() noexcept { return is_inner() ? match.mask.inner : match.mask.outer; }
    Fields& values() noexcept { return is_inner() ? match.value.inner : match.value.outer; }

    template <class Field, class Given>
    void set(const char* name, Field& mask, Field& value, const Given& given_mask, const Given& given_value) const {
        static_assert(sizeof given_mask <= sizeof mask);
        const auto* masked = reinterpret_cast<const std::uint8_t*>(&given_mask);
        const auto* wanted = reinterpret_cast<const std::uint8_t*>(&given_value);
        for (std::size_t i = 0; i != sizeof given_mask; ++i) {
            if ((wanted[i] & ~masked[i]) != 0)
                refuse(EINVAL, "in specification {}, val.{} has bits that mask.{} lacks. Set the mask, or clear them",
                       index_, name, name);
        }
        std::memcpy(&mask, &given_mask, sizeof given_mask);
        std::memcpy(&value, &given_value, sizeof given_value);
    }
    template <class Field, class Given>
    void set(const char* name, Field Fields::*field, const Given& mask, const Given& value) {
        set(name, masks().*field, values().*field, mask, value);
    }
    void set_protocol(std::uint8_t mask, std::uint8_t value) {
        if (mask == 0) return;
        if (masks().protocol != 0 && (masks().protocol != mask || values().protocol != value))
            refuse(EINVAL, "specification {} is for IP protocol {}, and an earlier one for {}", index_, value,
                   values().protocol);
        set("proto", &Fields::protocol, mask, value);
    }
    void refuse_mask(bool is_set, const char* name) const {
        if (is_set) refuse(EOPNOTSUPP, "a card cannot match {}. Clear its mask in specification {}", name, index_);
    }
    void check_width(const char* name, __be32 mask, __be32 value, unsigned bits) const {
        if (ntohl(mask | value) >> bits != 0)
            refuse(EINVAL, "in specification {}, {} has more than {} bits. Give its mask and value in network order",
                   index_, name, bits);
    }

    void read() {
        switch (head_.type & ~std::uint32_t{IBV_FLOW_SPEC_INNER}) {
            case IBV_FLOW_SPEC_ETH: return read(take<ibv_flow_spec_eth>());
            case IBV_FLOW_SPEC_IPV4: {
                const auto spec = take<ibv_flow_spec_ipv4>();
                return read(ibv_flow_spec_ipv4_ext{.val = {spec.val.src_ip, spec.val.dst_ip},
                                                   .mask = {spec.mask.src_ip, spec.mask.dst_ip}});
            }
            case IBV_FLOW_SPEC_IPV4_EXT: return read(take<ibv_flow_spec_ipv4_ext>(true));
            case IBV_FLOW_SPEC_IPV6: return read(take<ibv_flow_spec_ipv6>(true));
            case IBV_FLOW_SPEC_TCP: return read(take<ibv_flow_spec_tcp_udp>(), IPPROTO_TCP);
            case IBV_FLOW_SPEC_UDP: return read(take<ibv_flow_spec_tcp_udp>(), IPPROTO_UDP);
            case IBV_FLOW_SPEC_ESP:
            case IBV_FLOW_SPEC_MPLS:
            case IBV_FLOW_SPEC_ACTION_HANDLE:
                refuse(EOPNOTSUPP, "specification {} is for ESP, MPLS or an action handle, which are not supported",
                       index_);
            default: return read_tunnel_or_action();
        }
    }

    void read_tunnel_or_action() {
        switch (head_.type) {
            case IBV_FLOW_SPEC_VXLAN_TUNNEL: return read(take<ibv_flow_spec_tunnel>(true));
            case IBV_FLOW_SPEC_GRE: return read(take<ibv_flow_spec_gre>());
            case IBV_FLOW_SPEC_ACTION_TAG:
                rule_.tag = take<ibv_flow_spec_action_tag>().tag_id;
                if (*rule_.tag > low_24_bits)
                    refuse(EINVAL, "tag_id is {:#x}, over the limit of {:#x}", *rule_.tag, low_24_bits);
                return;
            case IBV_FLOW_SPEC_ACTION_DROP:
                take<ibv_flow_spec_action_drop>();
                rule_.drops = true;
                return;
            case IBV_FLOW_SPEC_ACTION_COUNT:
                if (std::exchange(rule_.counters, take<ibv_flow_spec_counter_action>().counters) != nullptr)
                    refuse(EINVAL, "specification {} is a second count action, and a rule can have one", index_);
                if (rule_.counters == nullptr) refuse_null("the `counters` of the count action");
                return;
            default:
                refuse(EINVAL,
                       "specification {} has the unknown type {:#x}. Check num_of_specs, and that each `size` leads to "
                       "the next",
                       index_, head_.type);
        }
    }

    void read(const ibv_flow_spec_eth& spec) {
        set("dst_mac", &Fields::destination_mac, spec.mask.dst_mac, spec.val.dst_mac);
        set("src_mac", &Fields::source_mac, spec.mask.src_mac, spec.val.src_mac);
        set("ether_type", &Fields::ether_type, spec.mask.ether_type, spec.val.ether_type);
        if (spec.mask.vlan_tag != 0) {
            set("vlan_tag", &Fields::vlan, spec.mask.vlan_tag, spec.val.vlan_tag);
            masks().has_vlan = values().has_vlan = 1;
        }
        is_for_multicast |= index_ == 0 && !is_inner() && is_multicast(values().destination_mac);
    }

    void read(const ibv_flow_spec_ipv4_ext& spec) {
        refuse_mask(spec.mask.ttl != 0 || spec.mask.flags != 0, "ttl or flags");
        masks().ip_version = 15;
        values().ip_version = 4;
        set("src_ip", &Fields::source_ip, spec.mask.src_ip, spec.val.src_ip);
        set("dst_ip", &Fields::destination_ip, spec.mask.dst_ip, spec.val.dst_ip);
        set("tos", &Fields::traffic_class, spec.mask.tos, spec.val.tos);
        set_protocol(spec.mask.proto, spec.val.proto);
        is_for_multicast |= index_ == 0 && !is_inner() && IN_MULTICAST(ntohl(spec.val.dst_ip));
    }

    void read(const ibv_flow_spec_ipv6& spec) {
        check_width("flow_label", spec.mask.flow_label, spec.val.flow_label, 20);
        refuse_mask(spec.mask.hop_limit != 0, "hop_limit");
        masks().ip_version = 15;
        values().ip_version = 6;
        set("src_ip", &Fields::source_ip, spec.mask.src_ip, spec.val.src_ip);
        set("dst_ip", &Fields::destination_ip, spec.mask.dst_ip, spec.val.dst_ip);
        set("flow_label", &Fields::flow_label, spec.mask.flow_label, spec.val.flow_label);
        set("traffic_class", &Fields::traffic_class, spec.mask.traffic_class, spec.val.traffic_class);
        set_protocol(spec.mask.next_hdr, spec.val.next_hdr);
    }

    void read(const ibv_flow_spec_tcp_udp& spec, std::uint8_t protocol) {
        set_protocol(UINT8_MAX, protocol);
        set("src_port", &Fields::source_port, spec.mask.src_port, spec.val.src_port);
        set("dst_port", &Fields::destination_port, spec.mask.dst_port, spec.val.dst_port);
    }

    void read(const ibv_flow_spec_tunnel& spec) {
        check_width("tunnel_id", spec.mask.tunnel_id, spec.val.tunnel_id, 24);
        set("tunnel_id", match.mask.vxlan_id, match.value.vxlan_id, spec.mask.tunnel_id, spec.val.tunnel_id);
    }

    void read(const ibv_flow_spec_gre& spec) {
        refuse_mask(spec.mask.c_ks_res0_ver != 0, "c_ks_res0_ver");
        set_protocol(UINT8_MAX, IPPROTO_GRE);
        set("protocol", match.mask.gre_protocol, match.value.gre_protocol, spec.mask.protocol, spec.val.protocol);
        set("key", match.mask.gre_key, match.value.gre_key, spec.mask.key, spec.val.key);
    }

    static void check_ether_type(const Fields& mask, const Fields& value) {
        const std::uint16_t needed = value.ip_version == 4 ? ETH_P_IP : ETH_P_IPV6;
        if (mask.ether_type == 0 || mask.ip_version == 0 ||
            (mask.ether_type == UINT16_MAX && ntohs(value.ether_type) == needed))
            return;
        refuse(EINVAL,
               "the rule has an IPv{} specification, and ether_type {:#06x} with the mask {:#06x}. Give htons({:#06x}) "
               "with a full mask, or no mask",
               value.ip_version, ntohs(value.ether_type), ntohs(mask.ether_type), needed);
    }

    FlowRule& rule_;
    const std::byte* place_ = nullptr;
    SpecHead head_{};
    std::uint32_t index_ = 0;
    std::uint32_t count_ = 0;
};

Match default_match(bool of_multicast) noexcept {
    Match match{.stage = default_stage};
    match.mask.outer.destination_mac[0] = 1;
    match.value.outer.destination_mac[0] = of_multicast ? 1 : 0;
    return match;
}

void check_attributes(const ibv_flow_attr& wanted, std::uint32_t type) {
    constexpr std::uint32_t known_flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP | IBV_FLOW_ATTR_FLAGS_EGRESS;
    if (type > IBV_FLOW_ATTR_SNIFFER) refuse(EOPNOTSUPP, "there is no type {} of flow. Use an IBV_FLOW_ATTR_*", type);
    if ((wanted.flags & ~known_flags) != 0) refuse(EINVAL, "flags {:#x} have unknown bits", wanted.flags);
    if (wanted.flags != 0 && (type == IBV_FLOW_ATTR_ALL_DEFAULT || type == IBV_FLOW_ATTR_MC_DEFAULT))
        refuse(EINVAL, "a default rule can be neither don't-trap nor egress. Set flags to 0");
    if (wanted.num_of_specs > most_specifications)
        refuse(EINVAL, "num_of_specs is {}, over the limit of {}", wanted.num_of_specs, most_specifications);
    if (wanted.priority >= priorities)
        refuse(ENOMEM, "priority is {}, and must be 0, which is the highest, to {}", wanted.priority, priorities - 1);
}

}  // namespace

FlowRule::FlowRule(const ibv_flow_attr& wanted, const Caps& caps) {
    const auto type = load<std::uint32_t>(reinterpret_cast<const std::byte*>(&wanted.type));
    check_attributes(wanted, type);
    SpecReader reader(*this);
    reader.read_all(reinterpret_cast<const std::byte*>(&wanted + 1), wanted.num_of_specs);
    if (type == IBV_FLOW_ATTR_NORMAL) {
        Match& match = matches.emplace_back(reader.match);
        const bool is_trap = (wanted.flags & IBV_FLOW_ATTR_FLAGS_DONT_TRAP) == 0;
        match.stage = is_trap && reader.is_for_multicast && caps.steers_multicast_last
                          ? std::uint8_t{multicast_stage}
                          : static_cast<std::uint8_t>(2 * wanted.priority + (is_trap ? 1 : 0));
        match.is_egress = (wanted.flags & IBV_FLOW_ATTR_FLAGS_EGRESS) != 0;
        delivers = !drops && !match.is_egress;
        return;
    }
    if (wanted.num_of_specs != 0)
        remark("a card ignores the specifications and actions of a default or sniffer rule, and so does this one");
    drops = false;
    tag.reset();
    counters = nullptr;
    if (type == IBV_FLOW_ATTR_SNIFFER) {
        matches = {{.stage = sniffer_stage}, {.stage = sniffer_stage, .is_egress = true}};
        return;
    }
    matches.push_back(default_match(true));
    if (type == IBV_FLOW_ATTR_ALL_DEFAULT) matches.push_back(default_match(false));
}

}  // namespace anyverbs::nic::ethernet
