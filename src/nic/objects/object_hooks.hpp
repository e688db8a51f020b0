// The part of Hooks that is about the life of objects. It needs the control lock, except where it says otherwise.
#pragma once

#include <cstdint>
#include <string_view>

#include "nic/transport/hooks.hpp"

namespace anyverbs::nic {

class Context;
class Object;

class ObjectHooks : public Hooks {
public:
    // Without the lock. Refuses a handle that is destroyed, or was never ours.
    virtual void check_handle(const void* handle, const char* name) = 0;
    virtual void on_other_context(const Object& object, std::string_view cause) noexcept = 0;

    // `handle` is what the program will be given. The second is for when it could not be made after all.
    virtual void on_created(const void* handle, const Context& context, const char* noun) = 0;
    virtual void on_not_created(const void* handle) noexcept = 0;
    virtual void on_destroyed(Object& object) noexcept = 0;
    // Without the lock: whether the next two do anything. If so, destroying an object does not wait for ever.
    [[nodiscard]] virtual bool keeps_storage() const noexcept = 0;
    virtual void on_unacknowledged(const Object& object, std::int32_t count) noexcept = 0;
    // Takes the storage, whose destructor has run.
    virtual void bury(const void* handle, void* storage) noexcept = 0;

    virtual void on_registered(const KeyRecord& record, bool is_dma_buf) noexcept = 0;
    // A file has been taken for a dma-buf.
    virtual void on_imitation() noexcept = 0;
    // While the key still works.
    virtual void on_deregistering(const KeyRecord& record) noexcept = 0;
    virtual void on_overrun(std::uint32_t cqn, std::string_view cause) noexcept = 0;

protected:
    ~ObjectHooks() = default;
};

}  // namespace anyverbs::nic
