#include "nic/objects/context.hpp"

#include <sys/eventfd.h>

#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"

namespace anyverbs::nic {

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

void Context::raise(Object& about, const ibv_async_event& event) noexcept {
    try {
        events_.push({&about, event});
    } catch (const std::bad_alloc&) {
        warn("out of memory: an asynchronous event is lost");
    }
}

void Context::withdraw_events(const Object& about) noexcept {
    events_.withdraw([&](const Event& queued) { return queued.about == &about; });
}

bool Context::wait_for_event(ibv_async_event& event) {
    return events_.wait(engine().lock, [&](const Event& next) {
        next.about->count_delivered_event();
        event = next.event;
    });
}

void Context::discard_objects() noexcept {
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
    for (Object* object = objects.first(); object != nullptr; object = objects.after(*object)) object->leave_parent();
}

}  // namespace anyverbs::nic
