// The argument of ibv_create_flow, checked as Linux and ConnectX's driver check it.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "nic/ethernet/headers.hpp"
#include "nic/protocol/caps.hpp"

namespace anyverbs::nic::ethernet {

inline constexpr std::uint32_t priorities = 16;

// A frame passes a port's tables in this order, until one traps it. Each priority has two before these: one for the
// rules that do not trap, and then one for those that do.
enum Stage : std::uint8_t { multicast_stage = 2 * priorities, default_stage, sniffer_stage };

constexpr bool traps(std::uint8_t stage) noexcept {
    return stage < multicast_stage ? stage % 2 != 0 : stage != sniffer_stage;
}

struct Match {
    MatchKey mask;
    MatchKey value;
    std::uint8_t stage;
    bool is_egress;  // It is for the frames that the port sends.
};

struct FlowRule {
    // The specifications follow the attributes in memory.
    FlowRule(const ibv_flow_attr& wanted, const Caps& caps);

    std::vector<Match> matches;
    bool drops = false;
    bool delivers = true;  // To its queue pair.
    std::optional<std::uint32_t> tag;
    ibv_counters* counters = nullptr;
};

}  // namespace anyverbs::nic::ethernet
