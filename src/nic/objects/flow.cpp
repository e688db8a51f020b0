#include "nic/objects/flow.hpp"

#include <algorithm>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {
namespace {

const ibv_flow_attr& checked(const QueuePair& queue_pair, const ibv_flow_attr& wanted) {
    if (queue_pair.transport() != TransportType::raw)
        refuse(queue_pair.transport() == TransportType::ud ? EOPNOTSUPP : EINVAL,
               "only an IBV_QPT_RAW_PACKET queue pair can have flow rules");
    queue_pair.device().check_port(wanted.port, "port");
    return wanted;
}

}  // namespace

FlowCounters::FlowCounters(Context& context, const ibv_counters_init_attr& wanted)
    : Object(context, ObjectKind::flow_counters) {
    device().require_raw_packets();
    if (wanted.comp_mask != 0) refuse(EOPNOTSUPP, "comp_mask is {:#x}, and must be 0", wanted.comp_mask);
    handle.context = context.verbs();
}

void FlowCounters::add_point(const ibv_counter_attach_attr& point) {
    if (point.comp_mask != 0) refuse(EOPNOTSUPP, "comp_mask is {:#x}, and must be 0", point.comp_mask);
    if (point.counter_desc != IBV_COUNTER_PACKETS && point.counter_desc != IBV_COUNTER_BYTES)
        refuse(EOPNOTSUPP, "counter_desc must be IBV_COUNTER_PACKETS or IBV_COUNTER_BYTES");
    const Guard guard(core().control);
    if (users() != 0) refuse(EBUSY, "a flow counts with these counters. Attach all their points before creating it");
    points_.push_back(point);
}

void FlowCounters::read(std::span<std::uint64_t> values) {
    const Guard guard(core().control);
    if (users() == 0) refuse(EINVAL, "counters can be read only while a flow counts with them");
    for (const ibv_counter_attach_attr& point : points_) {
        if (point.index >= values.size())
            refuse(EINVAL, "ncounters is {}, and a point has the index {}. Give room for all", values.size(),
                   point.index);
    }
    core().control.catch_up();
    std::ranges::fill(values, 0);
    for (const ibv_counter_attach_attr& point : points_)
        values[point.index] += point.counter_desc == IBV_COUNTER_PACKETS ? count.frames : count.bytes;
}

Flow::Flow(QueuePair& queue_pair, const ibv_flow_attr& wanted)
    : Object(queue_pair.context(), ObjectKind::flow),
      queue_pair_(&queue_pair),
      rule_(checked(queue_pair, wanted), device().caps()),
      counters_(use_in<FlowCounters>(context(), rule_.counters)) {
    if (rule_.delivers && queue_pair.frame_target() == nullptr)
        refuse(EINVAL, "the queue pair has no receive queue to steer to. Create it with a max_recv_wr of 1 or more");
    handle.context = context().verbs();
}

Steering Flow::steering() const noexcept {
    return {device(), rule_, rule_.delivers ? queue_pair_->frame_target() : nullptr,
            counters_ ? &counters_->count : nullptr};
}

void Flow::attach() {
    queue_pair_->check_not_inherited();
    if (counters_ && !counters_->has_points())
        refuse(EINVAL, "the counters have no point. Call ibv_attach_counters_point_flow first");
    const std::uint32_t number = registry().take_number(*this);
    try {
        core().workers.first().frames->add(steering());
    } catch (const std::exception&) {
        registry().release_number(number);
        throw;
    }
    is_steering_ = true;
    set_handle(handle.handle, number_ = number);
}

void Flow::detach() noexcept {
    if (is_steering_) core().workers.first().frames->remove(steering());
    registry().release_number(number_);
}

}  // namespace anyverbs::nic
