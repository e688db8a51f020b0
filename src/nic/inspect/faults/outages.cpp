#include "nic/inspect/faults/outages.hpp"

#include <algorithm>

#include "nic/engine.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {

void Outages::apply(const ArmedRule& rule, const Device* cause) noexcept {
    for (Device& device : engine().devices) {
        if (device.condition() == Condition::dead || !rule.covers(device) || (cause != nullptr && cause != &device))
            continue;
        Port& port = ports_[device.index()];
        device.set_condition(rule.action == FaultAction::kill        ? Condition::dead
                             : rule.action == FaultAction::port_down ? Condition::down
                                                                     : Condition::active);
        port.rule = rule.id;
        port.up_at_ns = rule.value != 0 ? now_ns() + rule.value : UINT64_MAX;
    }
}

void Outages::undo(const ArmedRule& rule) noexcept {
    for (Device& device : engine().devices) {
        if (ports_[device.index()].rule == rule.id) device.set_condition(Condition::active);
    }
}

std::uint64_t Outages::settle(FaultRules& rules) noexcept {
    const std::uint64_t now = now_ns();
    std::uint64_t next = UINT64_MAX;
    ArmedRule* due = nullptr;
    for (ArmedRule& rule : rules.all()) {
        if (!rule.is_timed() || rule.fired != 0) continue;
        const std::uint64_t time = rule.armed_ns + rule.from_ns;
        next = std::min(next, time);
        if (time <= now && (due == nullptr || time < due->armed_ns + due->from_ns)) due = &rule;
    }
    for (Device& device : engine().devices) {
        Port& port = ports_[device.index()];
        if (device.condition() != port.announced) announce(device, std::exchange(port.announced, device.condition()));
        if (device.condition() != Condition::down) continue;
        next = std::min(next, port.up_at_ns);
        if (port.up_at_ns > now) continue;
        device.set_condition(Condition::active);
        return settle(rules);
    }
    if (due == nullptr) return next;
    rules.count_fired(*due);
    apply(*due, nullptr);
    return settle(rules);
}

void Outages::announce(const Device& device, Condition before) noexcept {
    const Condition condition = device.condition();
    const ibv_event_type event = condition == Condition::dead   ? IBV_EVENT_DEVICE_FATAL
                                 : condition == Condition::down ? IBV_EVENT_PORT_ERR
                                                                : IBV_EVENT_PORT_ACTIVE;
    const auto& contexts = engine().contexts();
    for (Context* context = contexts.first(); context != nullptr; context = contexts.after(*context)) {
        if (&context->device() == &device && before != Condition::dead)
            context->raise(nullptr, {.element = {.port_num = 1}, .event_type = event});
    }
    engine().for_each_queue_pair([&](QueuePair& queue_pair) {
        if (&queue_pair.device() == &device) queue_pair.follow_device();
    });
}

}  // namespace anyverbs::nic
