#include "nic/objects/context.hpp"

#include <sys/eventfd.h>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/diagnosis.hpp"

namespace anyverbs::nic {
namespace {

void remark_if_fatal(const Device& device, const ibv_async_event& event) noexcept {
    switch (event.event_type) {
        case IBV_EVENT_CQ_ERR:
            return remark("cq {:#x}: IBV_EVENT_CQ_ERR. It takes no more completions: destroy it, and its queue pairs",
                          event.element.cq->handle);
        case IBV_EVENT_QP_FATAL:
        case IBV_EVENT_QP_REQ_ERR:
        case IBV_EVENT_QP_ACCESS_ERR:
            return remark("qp {:#x}: {}, because {}. It is now in ERR", event.element.qp->handle,
                          name_of(event.event_type),
                          event.event_type == IBV_EVENT_QP_FATAL ? "its completion queue has overrun"
                                                                 : "it has refused a request");
        case IBV_EVENT_DEVICE_FATAL:
            return remark("{}: IBV_EVENT_DEVICE_FATAL, from a fault rule. Its objects can only be destroyed",
                          &device.name[0]);
        case IBV_EVENT_PORT_ERR:
            return remark("{}: IBV_EVENT_PORT_ERR, from a fault rule. Nothing passes until IBV_EVENT_PORT_ACTIVE",
                          &device.name[0]);
        default: break;
    }
}

}  // namespace

Context::Context(Device& device)
    : device_(device), command_(Descriptor::checked(eventfd(0, EFD_CLOEXEC), "create a command descriptor")) {
    handle.verbs.sz = sizeof handle;
    ibv_context& context = *verbs();
    context.device = &device;
    context.cmd_fd = command_.get();
    context.async_fd = events_.fd();
    context.num_comp_vectors = static_cast<int>(device.profile().completion_vectors);
    context.abi_compat = __VERBS_ABI_IS_EXTENDED;
}

Context& Context::from(const ibv_context* context) noexcept {
    constexpr std::size_t offset = offsetof(ContextHandle, verbs) + offsetof(verbs_context, context);
    return Exposed::from(reinterpret_cast<const ContextHandle*>(reinterpret_cast<const std::byte*>(context) - offset));
}

void Context::raise(Object* about, const ibv_async_event& event) noexcept {
    remark_if_fatal(device_, event);
    try {
        events_.push({about, event});
    } catch (const std::bad_alloc&) {
        warn("out of memory: an asynchronous event is lost");
    }
}

void Context::withdraw_events(const Object& about) noexcept {
    events_.withdraw([&](const Event& queued) { return queued.about == &about; });
}

bool Context::wait_for_event(ibv_async_event& event) {
    return events_.wait(engine().lock, [&](const Event& next) {
        if (next.about != nullptr) next.about->count_delivered_event();
        event = next.event;
    });
}

std::uint32_t Context::reserve_number() {
    Engine& nic = engine();
    const Guard guard(nic.lock);
    const std::uint32_t index = nic.free_queue_pair_index(device_);
    const std::uint32_t number = *reserved_numbers_.insert(number_at(nic.node, index)).first;
    nic.link->queue_pair_record(index).xrc_domain = 0;  // So that it cannot be opened.
    nic.link->queue_pair_record(index).handles = 1;
    ++nic.reserved_numbers;
    return number;
}

void Context::release_number(std::uint32_t number) {
    const Guard guard(engine().lock);
    if (reserved_numbers_.erase(number) == 0) refuse(EINVAL, "this context has not reserved the number {:#x}", number);
    engine().link->queue_pair_record(index_of(number)).handles = 0;
    --engine().reserved_numbers;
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

void Context::leave_parent() noexcept {
    events_.renew_after_fork();
    reserved_numbers_.clear();
    engine().reserved_numbers = 0;
    for (Object* object = objects.first(); object != nullptr; object = objects.after(*object)) {
        object->forgive_events();
        object->leave_parent();
    }
}

}  // namespace anyverbs::nic
