// The Ethernet switch of a fabric, with the flow tables of its ports. It is the route of every raw packet queue pair.
// All of it needs the first worker's lock, which is also the control lock once there is a switch.
#pragma once

#include <cstdint>

#include "nic/ethernet/flow_rule.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic {

class FrameTarget;

struct FrameCount {
    std::uint64_t frames = 0;
    std::uint64_t bytes = 0;
};

// A rule of one port, and what its frames go to. Either of those may be null.
struct Steering {
    const Device& device;
    const ethernet::FlowRule& rule;
    FrameTarget* target;
    FrameCount* count;
};

class FrameSwitch : public Route {
public:
    virtual ~FrameSwitch() = default;

    // From its return on, every process steers by the rule. Refuses one that conflicts with another.
    virtual void add(const Steering& steering) = 0;
    virtual void remove(const Steering& steering) noexcept = 0;

    // A thorough look delivers all that has arrived. False if nothing had.
    virtual bool progress(PollMode mode) noexcept = 0;
    // Before a receive is posted to a queue that has so many: a frame that has already found none must not get it.
    virtual void judge_arrivals(std::uint32_t receives) noexcept = 0;
    // As WorkerRecord::poll_state. The caller's fence follows.
    virtual void show_poll_state(std::uint32_t word) noexcept = 0;
};

}  // namespace anyverbs::nic
