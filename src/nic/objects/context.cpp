#include "nic/objects/context.hpp"

#include <sys/eventfd.h>

#include "nic/base/refusal.hpp"
#include "nic/transport/diagnosis.hpp"

namespace anyverbs::nic {
namespace {

void remark_if_fatal(const Device& device, ibv_event_type event, std::uint32_t number) noexcept {
    switch (event) {
        case IBV_EVENT_CQ_ERR:
            return remark("cq {:#x}: IBV_EVENT_CQ_ERR. It takes no more completions: destroy it, and its queue pairs",
                          number);
        case IBV_EVENT_QP_FATAL:
        case IBV_EVENT_QP_REQ_ERR:
        case IBV_EVENT_QP_ACCESS_ERR:
            return remark(
                "qp {:#x}: {}, because {}. It is now in ERR", number, name_of(event),
                event == IBV_EVENT_QP_FATAL ? "its completion queue has overrun" : "it has refused a request");
        case IBV_EVENT_WQ_FATAL:
            return remark("wq {:#x}: IBV_EVENT_WQ_FATAL, because its completion queue has overrun. It is now in ERR",
                          number);
        case IBV_EVENT_DEVICE_FATAL:
            return remark("{}: IBV_EVENT_DEVICE_FATAL, from a fault rule. Its objects can only be destroyed",
                          &device.name[0]);
        case IBV_EVENT_PORT_ERR:
            return remark("{}: IBV_EVENT_PORT_ERR, {}. Nothing passes until IBV_EVENT_PORT_ACTIVE", &device.name[0],
                          device.has_lost_carrier() ? "because the interface has lost its link" : "from a fault rule");
        default: break;
    }
}

}  // namespace

Context::Context(Registry& registry, const Profile& profile, Device& device)
    : registry_(registry),
      profile_(profile),
      device_(device),
      command_(Descriptor::checked(eventfd(0, EFD_CLOEXEC), "create a command descriptor")) {
    handle.verbs.sz = sizeof handle;
    ibv_context& context = *verbs();
    context.device = &device;
    context.cmd_fd = command_.get();
    context.async_fd = events_.fd();
    context.num_comp_vectors = static_cast<int>(device.caps().completion_vectors);
    context.abi_compat = __VERBS_ABI_IS_EXTENDED;
}

Context& Context::from(const ibv_context* context) noexcept {
    constexpr std::size_t offset = offsetof(ContextHandle, verbs) + offsetof(verbs_context, context);
    return Exposed::from(reinterpret_cast<const ContextHandle*>(reinterpret_cast<const std::byte*>(context) - offset));
}

void Context::raise(const Event& event, std::uint32_t number) noexcept {
    if (event.about != nullptr && !device_.caps().has_queue_events) return;
    remark_if_fatal(device_, event.type, number);
    if (event.about != nullptr && event.about->listener != nullptr) return event.about->listener->on_event(event.type);
    try {
        events_.push(event);
    } catch (const std::bad_alloc&) {
        warn("out of memory: an asynchronous event is lost");
    }
}

void Context::withdraw_events(const Object& about) noexcept {
    events_.withdraw([&](const Event& queued) { return queued.about == &about; });
}

bool Context::wait_for_event(Event& event) {
    return events_.wait([&](const Event& next) {
        event = next;
        if (next.about == nullptr) return;
        next.about->count_delivered_event(EventKind::asynchronous);
        event.handle = next.about->handle_address();
    });
}

std::uint32_t Context::reserve_number() {
    Core& core = registry_.core;
    const Exclusive all(core);
    core.host.start();
    const std::uint32_t number =
        *reserved_numbers_.insert(core.queues.free_qp_number(device_.caps(), core.settings.site())).first;
    core.queues.qp_record(number).xrc_domain = 0;  // So that it cannot be opened.
    core.queues.qp_record(number).handles = 1;
    ++registry_.reserved_numbers;
    return number;
}

void Context::release_number(std::uint32_t number) {
    const Guard guard(registry_.core.control);
    if (reserved_numbers_.erase(number) == 0) refuse(EINVAL, "this context has not reserved the number {:#x}", number);
    registry_.core.queues.qp_record(number).handles = 0;
    --registry_.reserved_numbers;
}

void Context::discard_objects() noexcept {
    while (!reserved_numbers_.empty()) release_number(*reserved_numbers_.begin());
    // Only the program makes and destroys objects, and it is closing this context: the list needs no lock.
    for (std::size_t kind = 0; kind < object_kinds; ++kind) {
        for (Object* object = objects.last(); object != nullptr;) {
            Object* older = objects.before(*object);
            if (object->kind() == static_cast<ObjectKind>(kind)) object->discard();
            object = older;
        }
    }
}

void Context::after_fork_child() noexcept {
    events_.renew_after_fork();
    reserved_numbers_.clear();
    registry_.reserved_numbers = 0;
    for (Object* object = objects.first(); object != nullptr; object = objects.after(*object)) {
        object->forgive_events();
        object->after_fork_child();
    }
}

}  // namespace anyverbs::nic
