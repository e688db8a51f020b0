// Raw Ethernet frames: the rules that steer them, and the queues that share them out. A QueuePair with
// Transport::raw_packet sends and receives them. On a card all of this needs CAP_NET_RAW.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "anyverbs/vendors/mlx5.hpp"
#include "anyverbs/verbs/queue_pair.hpp"

namespace anyverbs {
namespace ethernet {

using Mac = std::array<std::uint8_t, 6>;

// The port's own address.
Mac mac(const Device& device, int port = 1);

// A field matches if the bits of `mask` are those of `value`. Numbers are in host order.
template <class T>
struct Masked {
    T value;
    std::optional<T> mask{};  // By default all of it.

    Masked(T wanted) : value(wanted) {}
    Masked(T wanted, T bits) : value(wanted), mask(bits) {}
};

// The values are those of IP's header.
enum class Protocol : std::uint8_t { tcp = 6, udp = 17, gre = 47 };

// What one stack of headers must have. A field that is left out matches anything.
struct Match {
    std::optional<Masked<Mac>> destination_mac{};
    std::optional<Masked<Mac>> source_mac{};
    std::optional<Masked<std::uint16_t>> ether_type{};
    std::optional<Masked<std::uint16_t>> vlan{};  // The whole tag. Its low 12 bits are the VLAN's number.
    // Each is an address or a network, such as "10.1.2.3", "10.0.0.0/8" or "::/0".
    std::string source_ip{};
    std::string destination_ip{};
    std::optional<Masked<std::uint8_t>> traffic_class{};  // Of IPv4, unless another field is of IPv6.
    std::optional<Masked<std::uint32_t>> flow_label{};    // Only IPv6 has it.
    std::optional<Protocol> protocol{};                   // Any number will do. The named ones match in both versions.
    // These two need tcp or udp.
    std::optional<Masked<std::uint16_t>> source_port{};
    std::optional<Masked<std::uint16_t>> destination_port{};
};

// Counts the frames that match any Flow which names it.
class FlowCounter : public Owner<ibv_counters> {
public:
    struct Counts {
        std::uint64_t frames;
        std::uint64_t bytes;  // With the four of each FCS.
    };

    FlowCounter() = default;
    explicit FlowCounter(const Device& device);

    // A card can be asked only while such a Flow is open.
    [[nodiscard]] Counts read() const;
};

// The values are those of ibv_flow_attr_type.
enum class FlowKind {
    normal = IBV_FLOW_ATTR_NORMAL,
    // These three have no match and no action.
    all_default = IBV_FLOW_ATTR_ALL_DEFAULT,       // All that no other rule traps.
    multicast_default = IBV_FLOW_ATTR_MC_DEFAULT,  // The same, of multicast.
    sniffer = IBV_FLOW_ATTR_SNIFFER,               // A copy of all that the port sends and receives.
};

struct FlowOptions {
    FlowKind kind = FlowKind::normal;
    Match match{};
    // For tunnels.
    std::optional<Masked<std::uint32_t>> vxlan_id{};
    std::optional<Masked<std::uint32_t>> gre_key{};
    std::optional<Masked<std::uint16_t>> gre_protocol{};
    Match inner{};

    std::uint16_t priority = 0;  // From 0, which is tried first, to 15.
    bool traps = true;           // Otherwise a frame that matches goes on to later rules too.
    bool egress = false;         // It is for frames that the port sends, and can only drop and count them.

    std::optional<std::uint32_t> tag{};  // 24 bits, for Completion::tag().
    bool drops = false;
    const FlowCounter* counter = nullptr;
};

// A rule of the port that gives frames to a QueuePair or an RssQueuePair. Closing that ends the rule too.
class Flow : public Owner<ibv_flow> {
public:
    Flow() = default;
    Flow(const Owner<ibv_qp>& queue_pair, const FlowOptions& options);
};

struct WorkQueueOptions {
    std::uint32_t depth = 256;
    std::uint32_t pieces = 1;
    bool strips_vlan = false;
    bool scatters_fcs = false;
    // Both make an mlx5 multi-packet queue, where each receive is one piece of `strides` times `stride_size` bytes and
    // takes many frames. Its completion queue must have `frames` and serve nothing else, and grows to fit.
    std::uint32_t stride_size = 0;
    std::uint32_t strides = 0;
};

// A receive queue for an RssQueuePair. It starts ready. Once close() returns, the device has finished with its memory.
class WorkQueue : public Owner<ibv_wq> {
public:
    WorkQueue() = default;
    WorkQueue(const ProtectionDomain& domain, const CompletionQueue& completions, const WorkQueueOptions& options = {});

    Posted post(Receive receive) noexcept { return post(std::span(&receive, 1)); }
    Posted post(std::span<Receive> batch) noexcept;

    // With the depth and pieces that the device granted.
    [[nodiscard]] const WorkQueueOptions& options() const;
    // Forgets its receives and its completions, and makes it ready again after an error.
    void reset();
};

// The values are those of ibv_rx_hash_fields. One queue pair has one IP version, and either TCP or UDP.
enum class HashFields : std::uint32_t {
    none = 0,
    source_ipv4 = IBV_RX_HASH_SRC_IPV4,
    destination_ipv4 = IBV_RX_HASH_DST_IPV4,
    source_ipv6 = IBV_RX_HASH_SRC_IPV6,
    destination_ipv6 = IBV_RX_HASH_DST_IPV6,
    source_tcp_port = IBV_RX_HASH_SRC_PORT_TCP,
    destination_tcp_port = IBV_RX_HASH_DST_PORT_TCP,
    source_udp_port = IBV_RX_HASH_SRC_PORT_UDP,
    destination_udp_port = IBV_RX_HASH_DST_PORT_UDP,
    inner = 1U << 31,  // Of a tunnel. It needs mlx5::CreateFlags::tunnel_offloads.
};

using anyverbs::operator|;
using anyverbs::operator&;

}  // namespace ethernet

template <>
inline constexpr bool detail::is_flags<ethernet::HashFields> = true;

namespace ethernet {

struct RssOptions {
    HashFields fields = HashFields::source_ipv4 | HashFields::destination_ipv4 | HashFields::source_udp_port |
                        HashFields::destination_udp_port;
    // Of the Toeplitz hash. The default is the one in Microsoft's specification of RSS, which most drivers have used.
    std::optional<std::array<std::uint8_t, 40>> key{};
    mlx5::CreateFlags mlx5_flags = mlx5::CreateFlags::none;
    std::uint8_t port = 1;
};

// Spreads the frames of its flows over work queues, by a hash of their headers. It does not send.
class RssQueuePair : public Owner<ibv_qp> {
public:
    RssQueuePair() = default;
    // The low bits of the hash choose among `queues`, which are repeated unless their number is a power of two.
    RssQueuePair(const ProtectionDomain& domain, std::span<const WorkQueue* const> queues,
                 const RssOptions& options = {});
};

}  // namespace ethernet
}  // namespace anyverbs
