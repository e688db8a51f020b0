#include "nic/objects/registry.hpp"

#include "nic/objects/context.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {

void Registry::set_hooks(ObjectHooks& hooks) noexcept {
    core.set_hooks(hooks);
    for_each_queue_pair([](QueuePair& queue_pair) { queue_pair.choose_paths(); });
}

// The limits on objects keep far below the count of numbers.
std::uint32_t Registry::take_number(Object& object) {
    do {
        last_number_ = (last_number_ + 1) & low_24_bits;
    } while (last_number_ == 0 || !numbered_.try_emplace(last_number_, &object).second);
    return last_number_;
}

Object* Registry::find(std::uint32_t number) const noexcept {
    const auto found = numbered_.find(number);
    return found != numbered_.end() ? found->second : nullptr;
}

void Registry::for_each(ObjectKind kind, const std::function<void(Object&)>& action) const {
    for (Context* context = contexts.first(); context != nullptr; context = contexts.after(*context)) {
        for (Object* object = context->objects.first(); object != nullptr; object = context->objects.after(*object)) {
            if (object->kind() == kind) action(*object);
        }
    }
}

void Registry::for_each_queue_pair(const std::function<void(QueuePair&)>& action) const {
    for_each(ObjectKind::queue_pair, [&](Object& object) { action(static_cast<QueuePair&>(object)); });
}

void Registry::raise_on_contexts(const Device& device, ibv_event_type event) const noexcept {
    for (Context* context = contexts.first(); context != nullptr; context = contexts.after(*context)) {
        if (&context->device() == &device) context->raise({nullptr, event});
    }
}

}  // namespace anyverbs::nic
