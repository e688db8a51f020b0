// Ethernet frames and flow rules. Any bytes are a frame. As a rule, they are refused or match only within their masks.
#include <algorithm>
#include <cstring>

#include "ethernet/frames.hpp"
#include "fuzz/target.hpp"
#include "nic/base/refusal.hpp"
#include "nic/ethernet/flow_rule.hpp"
#include "nic/ethernet/offloads.hpp"

namespace anyverbs::fuzz {
namespace {

using namespace nic::ethernet;

void check_frame(std::vector<std::byte> frame) {
    const Headers headers(frame);
    for (const Offsets& at : {headers.outer, headers.inner}) {
        insist(std::max({at.network, at.transport, at.payload, at.end}) <= frame.size(), "headers lie in the frame");
        insist(at.transport == 0 || (at.network < at.transport && at.transport < at.payload), "headers are in order");
    }
    check_checksums(frame, headers.key.inner, headers.inner);
    if (frame.size() < header_length) return;  // No send gets further.

    std::vector<std::byte> reshaped(frame.size() + fcs_length);
    const bool has_vlan = headers.key.outer.has_vlan != 0;
    insist(reshape(frame, has_vlan, true, reshaped.data()) == reshaped.size() - (has_vlan ? vlan_length : 0),
           "a tag goes, and the FCS comes");

    fill_checksums(frame, headers, {.network_checksum = true, .transport_checksum = true});
    const auto [network, transport] = check_checksums(frame, headers.key.outer, headers.outer);
    if (headers.outer.transport != 0 && headers.outer.end != 0)
        insist(network && transport, "checksums that were filled in are right");

    if (!can_head_segments(std::span(frame).first(headers.outer.payload))) return;
    make_segment(frame, 1460, 1460, false);
    insist(Headers(frame).outer.end == frame.size(), "a segment's header has its length");
}

// A program's rule must lie in its memory, so there is room for the longest.
void check_rule(std::span<const std::uint8_t> input) {
    static std::vector<std::uint64_t> room(11 * (UINT16_MAX + 1) / 8);
    std::memcpy(room.data(), input.data(), input.size());
    try {
        for (const Match& match : FlowRule(*reinterpret_cast<ibv_flow_attr*>(room.data()), nic::Caps{}).matches) {
            for (std::size_t i = 0; i != MatchKey::word_count; ++i)
                insist((match.value.word(i) & ~match.mask.word(i)) == 0, "a value lies within its mask");
        }
    } catch (const nic::Refusal& refusal) {
        insist(*refusal.what() != '\0', "a refusal has a message");
    }
    std::memset(room.data(), 0, input.size());
}

template <class Spec>
Input rule_with(ibv_flow_spec_type type) {
    const struct {
        ibv_flow_attr head{.num_of_specs = 1};
        Spec spec{};
    } rule{.spec = {.type = type, .size = sizeof(Spec)}};
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(&rule);
    return {bytes, bytes + sizeof rule};
}

}  // namespace

void run(std::span<const std::uint8_t> input) {
    if (input.empty() || input.size() > longest_frame) return;
    const auto bytes = std::as_bytes(input);
    check_frame({bytes.begin(), bytes.end()});
    check_rule(input);
}

std::vector<Input> seeds() {
    const test::Packet six{.vlan = 1, .source = "fd00::1", .destination = "fd00::2", .protocol = test::tcp};
    return {test::Packet{}.frame(),
            test::Packet{.protocol = test::tcp}.frame(),
            six.frame(),
            in_vxlan({}, 1, six).frame(),
            in_gre(six, 1, {}).frame(),
            rule_with<ibv_flow_spec_eth>(IBV_FLOW_SPEC_ETH),
            rule_with<ibv_flow_spec_ipv4_ext>(IBV_FLOW_SPEC_IPV4_EXT),
            rule_with<ibv_flow_spec_ipv6>(IBV_FLOW_SPEC_IPV6),
            rule_with<ibv_flow_spec_gre>(IBV_FLOW_SPEC_GRE)};
}

}  // namespace anyverbs::fuzz
