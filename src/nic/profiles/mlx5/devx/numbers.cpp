#include "nic/profiles/mlx5/devx/numbers.hpp"

#include "nic/memory/address_space.hpp"

namespace anyverbs::nic::mlx5::devx {
namespace {

template <class T>
Use<T> named(Context& context, Input input, const Field& field, const char* noun, const char* source) {
    const auto number = input.as<std::uint32_t>(field);
    Registry& registry = context.registry();
    const Guard guard(registry.core.control);
    T* object = nullptr;
    if constexpr (std::is_same_v<T, SharedReceiveQueue>) {
        object = static_cast<T*>(registry.core.queues.find_srq(number));
    } else {
        object = dynamic_cast<T*>(registry.find(number));
    }
    if (object == nullptr)
        reject(Status::bad_resource, "{} is {:#x}, and no {} has that number. Take it from {}", field.name, number,
               noun, source);
    if (&object->context() != &context) {
        reject(Status::bad_resource, "{} is {:#x}, a {} of another ibv_context. Make all of them from one", field.name,
               number, noun);
    }
    return Use(object);
}

}  // namespace

Use<ProtectionDomain> domain_in(Context& context, Input input, const Field& field) {
    return named<ProtectionDomain>(context, input, field, "protection domain", "mlx5dv_init_obj");
}

Use<CompletionQueue> completion_queue_in(Context& context, Input input, const Field& field) {
    return named<CompletionQueue>(context, input, field, "completion queue", "CREATE_CQ or mlx5dv_init_obj");
}

Use<SharedReceiveQueue> shared_queue_in(Context& context, Input input, const Field& field) {
    auto queue =
        named<SharedReceiveQueue>(context, input, field, "shared receive queue", "CREATE_RMP or mlx5dv_init_obj");
    if (queue->completions() != nullptr)
        reject(Status::bad_resource, "{} is {:#x}, which is an XRC queue. Give a basic one", field.name,
               queue->number());
    return queue;
}

Use<Uar> uar_in(Context& context, Input input, const Field& field) {
    auto uar = named<Uar>(context, input, field, "UAR", "the page_id of mlx5dv_devx_alloc_uar");
    if (uar->is_freed)
        reject(Status::bad_resource, "{} is {:#x}, a UAR that has been freed", field.name, input.get(field));
    return uar;
}

UmemPlace place_in(Context& context, Input input, const Field& umem, const Field& offset, const UmemUse& use) {
    UmemPlace place{named<Umem>(context, input, umem, "UMEM", "mlx5dv_devx_umem_reg"), input.get(offset)};
    const PinnedMemory& memory = place.umem->memory();
    if (place.offset > memory.length() || use.length > memory.length() - place.offset) {
        reject(Status::bad_parameter, "{} needs {} bytes from {} {}, and the UMEM in {} has {}", use.what, use.length,
               offset.name, place.offset, umem.name, memory.length());
    }
    const std::uint64_t address = memory.address() + place.offset;
    if (address % use.alignment != 0) {
        reject(Status::bad_parameter, "{} puts {} at {:#x}, which must be a multiple of {}", offset.name, use.what,
               address, use.alignment);
    }
    if (!use.is_for_key) memory.require_mapping(use.what);
    if (use.is_written && !place.umem->is_writable()) {
        reject(Status::bad_parameter, "the device writes to {}, so register the UMEM in {} with IBV_ACCESS_LOCAL_WRITE",
               use.what, umem.name);
    }
    return place;
}

UmemPlace record_in(Context& context, Input input, const Field& umem, const Field& offset) {
    constexpr UmemUse use{"the doorbell record", 8, 4, false};
    UmemPlace place = place_in(context, input, umem, offset, use);
    // We store to it, though a card does not.
    if (!place.umem->memory().foreign() && !fault_in(place.umem->memory().address() + place.offset, use.length, true))
        reject(Status::bad_parameter, "{} puts the doorbell record where the program cannot write it", offset.name);
    return place;
}

}  // namespace anyverbs::nic::mlx5::devx
