// Flow rules and their counters.
#include <arpa/inet.h>
#include <linux/if_ether.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <vector>

#include "anyverbs/ethernet.hpp"
#include "api/node.hpp"

namespace anyverbs {

using namespace detail;

namespace ethernet {
namespace {

constexpr const char* creating = "ibv_create_flow";

struct CounterNode : Child<ibv_counters> {
    static constexpr const char* name = "FlowCounter";
    using Child::Child;
};

struct RuleNode : Child<ibv_flow> {
    using Child::Child;
};

// The queue pair has the rule, so that closing either ends it.
struct FlowNode : Node {
    ~FlowNode() override {
        const auto pair = owner.lock();
        if (!pair || pair->mutex.is_torn()) return;
        std::unique_lock guard(pair->mutex);
        const auto rule = pair->flows.extract(raw);
        guard.unlock();
    }

    std::weak_ptr<QueuePairNode> owner;
    ibv_flow* raw = nullptr;
};

struct Network {
    int version = 0;
    std::array<std::uint8_t, 16> value{};
    std::array<std::uint8_t, 16> mask{};
};

Network parse_network(const char* name, const std::string& text) {
    Network network;
    if (text.empty()) return network;
    const std::size_t slash = std::min(text.find('/'), text.size());
    network.version = text.find(':') != std::string::npos ? 6 : 4;
    const unsigned width = network.version == 6 ? 128 : 32;
    unsigned prefix = width;
    const char* end = text.data() + text.size();
    const bool has_good_prefix =
        slash == text.size() || (slash + 1 != text.size() && std::from_chars(&text[slash + 1], end, prefix) ==
                                                                 std::from_chars_result{end, std::errc{}});
    if (!has_good_prefix || prefix > width ||
        inet_pton(network.version == 6 ? AF_INET6 : AF_INET, text.substr(0, slash).c_str(), network.value.data()) != 1)
        fail(creating, EINVAL, "{} is '{}', but must be an address or a network, such as 10.1.2.3 or 10.0.0.0/8", name,
             text);
    for (unsigned bit = 0; bit != prefix; ++bit) network.mask[bit / 8] |= 0x80U >> bit % 8;
    for (std::size_t i = 0; i != network.value.size(); ++i) network.value[i] &= network.mask[i];
    return network;
}

template <class Number>
Number to_network(Number value) {
    if constexpr (sizeof value == 4) return htonl(value);
    if constexpr (sizeof value == 2) return htons(value);
    return value;
}

template <class Number>
void set(const char* name, const std::optional<Masked<Number>>& given, Number& value, Number& mask,
         std::uint32_t most = std::numeric_limits<Number>::max()) {
    if (!given) return;
    check_limit(creating, name, given->value, most, "its field");
    const auto bits = static_cast<Number>(given->mask.value_or(most) & most);
    mask = to_network(bits);
    value = to_network<Number>(given->value & bits);
}

void set(const std::optional<Masked<Mac>>& given, std::span<std::uint8_t, 6> value, std::span<std::uint8_t, 6> mask) {
    for (std::size_t i = 0; given && i != value.size(); ++i) {
        mask[i] = given->mask ? (*given->mask)[i] : UINT8_MAX;
        value[i] = given->value[i] & mask[i];
    }
}

// An ibv_flow_attr, and the specifications behind it.
class RuleBytes {
public:
    RuleBytes(const FlowOptions& options, std::uint8_t port, ibv_counters* counters) {
        if (options.vxlan_id && options.match.protocol.value_or(Protocol::udp) != Protocol::udp)
            fail(creating, EINVAL, "vxlan_id is for UDP, and the match has another protocol");
        add_match(options.match, 0);
        add_tunnel(options);
        add_match(options.inner, IBV_FLOW_SPEC_INNER);
        if (options.tag) add(IBV_FLOW_SPEC_ACTION_TAG, ibv_flow_spec_action_tag{.tag_id = *options.tag});
        if (options.drops) add(IBV_FLOW_SPEC_ACTION_DROP, ibv_flow_spec_action_drop{});
        if (counters != nullptr) add(IBV_FLOW_SPEC_ACTION_COUNT, ibv_flow_spec_counter_action{.counters = counters});
        if (options.kind != FlowKind::normal && count_ != 0)
            fail(creating, EINVAL, "a default or sniffer flow can have no match, tag, drop or counter");
        const ibv_flow_attr attributes{.type = static_cast<ibv_flow_attr_type>(options.kind),
                                       .size = static_cast<std::uint16_t>(bytes_.size()),
                                       .priority = options.priority,
                                       .num_of_specs = count_,
                                       .port = port,
                                       .flags = (options.traps ? 0U : unsigned{IBV_FLOW_ATTR_FLAGS_DONT_TRAP}) |
                                                (options.egress ? unsigned{IBV_FLOW_ATTR_FLAGS_EGRESS} : 0U)};
        std::memcpy(bytes_.data(), &attributes, sizeof attributes);
    }

    ibv_flow_attr* get() noexcept { return reinterpret_cast<ibv_flow_attr*>(bytes_.data()); }

private:
    template <class Spec>
    void add(std::uint32_t type, Spec spec) {
        spec.size = sizeof spec;
        std::memcpy(&spec.type, &type, sizeof type);
        const auto added = std::as_bytes(std::span(&spec, 1));
        bytes_.insert(bytes_.end(), added.begin(), added.end());
        ++count_;
    }

    void add_match(const Match& match, std::uint32_t level) {
        if (match.destination_mac || match.source_mac || match.ether_type || match.vlan) {
            ibv_flow_spec_eth spec{};
            set(match.destination_mac, spec.val.dst_mac, spec.mask.dst_mac);
            set(match.source_mac, spec.val.src_mac, spec.mask.src_mac);
            set("ether_type", match.ether_type, spec.val.ether_type, spec.mask.ether_type);
            set("vlan", match.vlan, spec.val.vlan_tag, spec.mask.vlan_tag);
            add(IBV_FLOW_SPEC_ETH | level, spec);
        }
        const bool has_ports = match.protocol == Protocol::tcp || match.protocol == Protocol::udp;
        if (!has_ports && (match.source_port || match.destination_port))
            fail(creating, EINVAL, "a port needs the protocol tcp or udp");
        const bool has_own_spec = has_ports || (match.protocol == Protocol::gre && level == 0);
        add_network(match, has_own_spec ? std::nullopt : match.protocol, level);
        if (!has_ports) return;
        ibv_flow_spec_tcp_udp spec{};
        set("source_port", match.source_port, spec.val.src_port, spec.mask.src_port);
        set("destination_port", match.destination_port, spec.val.dst_port, spec.mask.dst_port);
        add((match.protocol == Protocol::tcp ? IBV_FLOW_SPEC_TCP : IBV_FLOW_SPEC_UDP) | level, spec);
    }

    void add_network(const Match& match, std::optional<Protocol> protocol, std::uint32_t level) {
        const Network source = parse_network("source_ip", match.source_ip);
        const Network destination = parse_network("destination_ip", match.destination_ip);
        const bool is_ipv6 = source.version == 6 || destination.version == 6 || match.flow_label ||
                             (match.ether_type && match.ether_type->value == ETH_P_IPV6);
        if (is_ipv6 && (source.version == 4 || destination.version == 4))
            fail(creating, EINVAL,
                 "one match has an IPv4 address, and an address, flow_label or ether_type of IPv6. Make two flows");
        const auto fill = [&](auto& spec, auto& value_protocol, auto& mask_protocol) {
            std::memcpy(&spec.val.src_ip, source.value.data(), sizeof spec.val.src_ip);
            std::memcpy(&spec.mask.src_ip, source.mask.data(), sizeof spec.mask.src_ip);
            std::memcpy(&spec.val.dst_ip, destination.value.data(), sizeof spec.val.dst_ip);
            std::memcpy(&spec.mask.dst_ip, destination.mask.data(), sizeof spec.mask.dst_ip);
            value_protocol = static_cast<std::uint8_t>(protocol.value_or(Protocol{}));
            mask_protocol = protocol ? UINT8_MAX : 0;
        };
        if (is_ipv6) {
            ibv_flow_spec_ipv6 spec{};
            fill(spec, spec.val.next_hdr, spec.mask.next_hdr);
            set("traffic_class", match.traffic_class, spec.val.traffic_class, spec.mask.traffic_class);
            set("flow_label", match.flow_label, spec.val.flow_label, spec.mask.flow_label, 0xfffff);
            add(IBV_FLOW_SPEC_IPV6 | level, spec);
        } else if (source.version != 0 || destination.version != 0 || match.traffic_class || protocol) {
            ibv_flow_spec_ipv4_ext spec{};
            fill(spec, spec.val.proto, spec.mask.proto);
            set("traffic_class", match.traffic_class, spec.val.tos, spec.mask.tos);
            add(IBV_FLOW_SPEC_IPV4_EXT | level, spec);
        }
    }

    void add_tunnel(const FlowOptions& options) {
        if (options.vxlan_id) {
            ibv_flow_spec_tunnel spec{};
            set("vxlan_id", options.vxlan_id, spec.val.tunnel_id, spec.mask.tunnel_id, 0xffffff);
            add(IBV_FLOW_SPEC_VXLAN_TUNNEL, spec);
        }
        if (options.gre_key || options.gre_protocol || options.match.protocol == Protocol::gre) {
            ibv_flow_spec_gre spec{};
            set("gre_key", options.gre_key, spec.val.key, spec.mask.key);
            set("gre_protocol", options.gre_protocol, spec.val.protocol, spec.mask.protocol);
            add(IBV_FLOW_SPEC_GRE, spec);
        }
    }

    std::vector<std::byte> bytes_ = std::vector<std::byte>(sizeof(ibv_flow_attr));
    std::uint8_t count_ = 0;
};

}  // namespace

FlowCounter::FlowCounter(const Device& device) {
    auto node = std::make_shared<CounterNode>(share<DeviceNode>(device));
    ibv_counters_init_attr attributes{};
    node->own("ibv_create_counters", ibv_create_counters(device.raw(), &attributes), ibv_destroy_counters);
    for (const ibv_counter_description counted : {IBV_COUNTER_PACKETS, IBV_COUNTER_BYTES}) {
        ibv_counter_attach_attr point{counted, counted, 0};
        check("ibv_attach_counters_point_flow", ibv_attach_counters_point_flow(node->raw, &point, nullptr));
    }
    give(*this, node);
}

FlowCounter::Counts FlowCounter::read() const {
    std::array<std::uint64_t, 2> values{};
    if (const int error = ibv_read_counters(node_of<CounterNode>(*this).raw, values.data(), values.size(), 0))
        refused("ibv_read_counters", error, "a counter can be read only while a flow counts with it");
    return {values[IBV_COUNTER_PACKETS], values[IBV_COUNTER_BYTES]};
}

Flow::Flow(const Owner<ibv_qp>& queue_pair, const FlowOptions& options) {
    const auto pair = share<QueuePairNode>(queue_pair);
    auto rule = std::make_shared<RuleNode>(pair->device);
    RuleBytes bytes(options, pair->options.path.port,
                    options.counter != nullptr ? depend<CounterNode>(*rule, *options.counter) : nullptr);
    rule->own(creating, ibv_create_flow(pair->raw, bytes.get()), ibv_destroy_flow);
    auto node = std::make_shared<FlowNode>();
    node->raw = rule->raw;
    const std::lock_guard guard(pair->mutex);
    pair->flows.emplace(rule->raw, rule);
    node->owner = pair;
    give(*this, node);
}

}  // namespace ethernet
}  // namespace anyverbs
