// Ports that fault rules take down, and devices that they kill. Needs the engine's lock.
#pragma once

#include <array>
#include <cstdint>

#include "nic/inspect/faults/rules.hpp"

namespace anyverbs::nic {

class Outages {
public:
    // For the device that it names, or else the one that set it off, or else all. The device stops at once; its queue
    // pairs and contexts learn of it in settle().
    void apply(const ArmedRule& rule, const Device* cause) noexcept;
    // Ends what the rule has done.
    void undo(const ArmedRule& rule) noexcept;
    // Not from inside a requester or a responder. Fires the rules that wait only for a time. Gives the time at which it
    // must be called again.
    std::uint64_t settle(FaultRules& rules) noexcept;

private:
    struct Port {
        Condition announced = Condition::active;
        std::uint32_t rule = 0;  // That has taken it out.
        std::uint64_t up_at_ns = UINT64_MAX;
    };

    static void announce(const Device& device, Condition before) noexcept;

    std::array<Port, settings::max_nics> ports_;
};

}  // namespace anyverbs::nic
