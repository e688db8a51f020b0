// What an Inspector keeps for fault rules.
#pragma once

#include <cstdint>
#include <vector>

#include "nic/inspect/faults/late_datagram.hpp"
#include "nic/inspect/faults/outages.hpp"
#include "nic/inspect/inspector.hpp"

namespace anyverbs::nic {

struct Inspector::Faults {
    Faults(Inspector& inspector, Registry& registry)
        : rules(registry.core.settings, registry.core.topology), outages(registry, rules), late_datagram(inspector) {}

    FaultRules rules;
    Outages outages;
    std::uint64_t settle_at_ns = 0;
    LateDatagram late_datagram;
    std::uint64_t late_until_ns = 0;
    std::vector<std::uint32_t> given;  // The ids of the fabric's rules that this process has set.
};

}  // namespace anyverbs::nic
