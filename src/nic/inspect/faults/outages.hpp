// Ports that fault rules take down, and devices that they kill. Needs the control lock.
#pragma once

#include <array>
#include <cstdint>

#include "nic/inspect/faults/rules.hpp"
#include "nic/objects/registry.hpp"
#include "nic/protocol/device.hpp"

namespace anyverbs::nic {

class Outages {
public:
    Outages(Registry& registry, FaultRules& rules) noexcept : registry_(registry), rules_(rules) {}

    // For the device that it names, or else the one that set it off, or else all. The device stops at once; its queue
    // pairs and contexts learn of it in settle().
    void apply(ArmedRule& rule, const Device* cause) noexcept;
    // Not from inside a requester or a responder. Fires the rules that wait only for a time. Gives the time at which it
    // must be called again.
    std::uint64_t settle() noexcept;

private:
    // Gives the time at which that will change by itself.
    std::uint64_t follow_rules(Device& device, std::uint64_t now_ns) noexcept;
    void announce(const Device& device, Condition before) noexcept;

    Registry& registry_;
    FaultRules& rules_;
    std::array<Condition, settings::max_nics> announced_{};
};

}  // namespace anyverbs::nic
