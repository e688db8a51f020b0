// What a card's parser makes of an Ethernet frame. Any bytes will do: a header that is cut short or malformed is
// absent.
#pragma once

#include <linux/types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "nic/protocol/address.hpp"

namespace anyverbs::nic::ethernet {

inline constexpr std::uint32_t header_length = 14;
inline constexpr std::uint32_t vlan_length = 4;
inline constexpr std::uint32_t fcs_length = 4;
inline constexpr std::uint32_t shortest_frame = 60;  // A shorter one is padded.

constexpr std::uint32_t longest_frame_for(std::uint32_t mtu) noexcept { return mtu + header_length + vlan_length; }
inline constexpr std::uint32_t longest_frame = longest_frame_for(largest_ethernet_mtu);

constexpr bool is_multicast(const Mac& address) noexcept { return (address[0] & 1) != 0; }

// The fields of one stack of headers, in network order. Those of an absent header are zero.
struct Fields {
    Mac destination_mac;
    Mac source_mac;
    __be16 ether_type;                       // After the last VLAN tag.
    __be16 vlan;                             // The first tag.
    std::array<std::uint8_t, 16> source_ip;  // An IPv4 address is in the first four bytes.
    std::array<std::uint8_t, 16> destination_ip;
    __be16 source_port;
    __be16 destination_port;
    std::uint8_t protocol;
    std::uint8_t traffic_class;
    std::uint8_t ip_version;
    std::uint8_t has_vlan;
    __be32 flow_label;
    __be32 unused;
};

// All that a flow rule can match.
struct MatchKey {
    Fields outer;
    Fields inner;
    __be32 vxlan_id;
    __be32 gre_key;
    __be16 gre_protocol;
    std::array<std::uint16_t, 3> unused;

    static constexpr std::size_t word_count = 18;
    [[nodiscard]] std::uint64_t word(std::size_t index) const noexcept {
        std::uint64_t value = 0;
        __builtin_memcpy(&value, reinterpret_cast<const std::byte*>(this) + index * sizeof value, sizeof value);
        return value;
    }
};
static_assert(sizeof(MatchKey) == 8 * MatchKey::word_count && std::has_unique_object_representations_v<MatchKey>);

// Where the headers of one stack lie in the frame. Zero is none.
struct Offsets {
    std::uint32_t network;
    std::uint32_t transport;  // Only of TCP and UDP, and not in a fragment.
    std::uint32_t payload;    // After that header.
    std::uint32_t end;        // Of the IP packet, if the frame has all that its header announces.
};

struct Headers {
    explicit Headers(std::span<const std::byte> frame) noexcept;

    MatchKey key{};
    Offsets outer{};
    Offsets inner{};
    bool is_tunnelled = false;
};

}  // namespace anyverbs::nic::ethernet
