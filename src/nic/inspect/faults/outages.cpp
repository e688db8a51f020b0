#include "nic/inspect/faults/outages.hpp"

#include <algorithm>

#include "nic/cm/manager.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {

void Outages::apply(ArmedRule& rule, const Device* cause) noexcept {
    const std::uint64_t now = now_ns();
    SharedTopology& topology = registry_.core.topology;
    for (Device& device : registry_.core.devices) {
        if (!rule.covers(device) || (cause != nullptr && cause != &device)) continue;
        settings::SharedRules& shared = topology.rules();  // First, since it may free what original_of() points to.
        if (const settings::SharedRule* original = rules_.original_of(rule)) {
            shared.set_off(*original, device.host(), position_of(device.port()), now);
            topology.ring();
        } else if (rule.action != FaultAction::port_up) {
            rule.out_until_ns[device.index()] = rule.value != 0 ? now + rule.value : UINT64_MAX;
        }
        for (ArmedRule& other : rules_.all()) {
            if (rule.action == FaultAction::port_up && other.action == FaultAction::port_down)
                other.out_until_ns[device.index()] = 0;
        }
        follow_rules(device, now);
    }
}

std::uint64_t Outages::follow_rules(Device& device, std::uint64_t now_ns) noexcept {
    const settings::SharedRules& shared = registry_.core.topology.rules();
    Condition condition = shared.condition(device.host(), position_of(device.port()), now_ns);
    std::uint64_t change_ns = shared.next_change(device.host(), now_ns);
    for (const ArmedRule& rule : rules_.all()) {
        const std::uint64_t until_ns = rule.out_until_ns[device.index()];
        if (until_ns <= now_ns) continue;
        condition = std::max(condition, rule.action == FaultAction::kill ? Condition::dead : Condition::down);
        change_ns = std::min(change_ns, until_ns);
    }
    device.set_condition(condition);
    return change_ns;
}

std::uint64_t Outages::settle() noexcept {
    const std::uint64_t now = now_ns();
    std::uint64_t next = UINT64_MAX;
    for (Device& device : registry_.core.devices) {
        const auto tell = [&] {
            const Condition before = std::exchange(announced_[device.index()], device.condition());
            if (before != device.condition()) announce(device, before);
        };
        tell();  // Even of an outage that is already over.
        next = std::min(next, follow_rules(device, now));
        tell();
    }
    ArmedRule* first = nullptr;
    const auto time_of = [](const ArmedRule& rule) { return rule.armed_ns + rule.from_ns; };
    for (ArmedRule& rule : rules_.all()) {
        if (rule.is_timed() && !rule.is_shared() && rule.fired == 0 &&
            (first == nullptr || time_of(rule) < time_of(*first)))
            first = &rule;
    }
    if (first == nullptr) return next;
    if (time_of(*first) > now) return std::min(next, time_of(*first));
    rules_.count_fired(*first);
    apply(*first, nullptr);
    return settle();
}

void Outages::announce(const Device& device, Condition before) noexcept {
    const Condition condition = device.condition();
    const ibv_event_type event = condition == Condition::dead   ? IBV_EVENT_DEVICE_FATAL
                                 : condition == Condition::down ? IBV_EVENT_PORT_ERR
                                                                : IBV_EVENT_PORT_ACTIVE;
    if (before != Condition::dead) registry_.raise_on_contexts(device, event);
    // Before the flush, so that a program which sees that can already find its cause.
    if (condition == Condition::dead) cm::Manager::existing().remove_device(device);
    registry_.for_each_queue_pair([&](QpContext& queue_pair) {
        if (&queue_pair.device() == &device) queue_pair.follow_device();
    });
    registry_.for_each(ObjectKind::work_queue, [&](Object& queue) {
        if (condition == Condition::dead && &queue.device() == &device) static_cast<WorkQueue&>(queue).fail(false);
    });
}

}  // namespace anyverbs::nic
