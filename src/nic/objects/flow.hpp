// Flow rules as the program has them, and the counters that they add to.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <span>
#include <vector>

#include "nic/objects/queue_pair.hpp"
#include "nic/transport/frame_switch.hpp"

namespace anyverbs::nic {

class FlowCounters final : public Exposed<ibv_counters, FlowCounters>, public Object {
public:
    FlowCounters(Context& context, const ibv_counters_init_attr& wanted);

    // These two take the locks that they need.
    void add_point(const ibv_counter_attach_attr& point);
    void read(std::span<std::uint64_t> values);

    // Under the control lock.
    [[nodiscard]] bool has_points() const noexcept { return !points_.empty(); }
    FrameCount count;

private:
    std::vector<ibv_counter_attach_attr> points_;
};

class Flow final : public Exposed<ibv_flow, Flow>, public Object {
public:
    Flow(QueuePair& queue_pair, const ibv_flow_attr& wanted);

    void after_fork_child() noexcept override { is_steering_ = false; }

private:
    void attach() override;
    void detach() noexcept override;
    [[nodiscard]] Steering steering() const noexcept;

    Use<QueuePair> queue_pair_;
    ethernet::FlowRule rule_;
    Use<FlowCounters> counters_;
    std::uint32_t number_ = 0;
    bool is_steering_ = false;
};

}  // namespace anyverbs::nic
