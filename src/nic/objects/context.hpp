// An open device: the objects made from it, and its asynchronous events.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <set>

#include "nic/base/event_queue.hpp"
#include "nic/base/intrusive_list.hpp"
#include "nic/device.hpp"
#include "nic/objects/object.hpp"

namespace anyverbs::nic {

// verbs_context grows at the front. Programs built with newer headers look there, and a null slot means "unsupported".
struct ContextHandle {
    std::array<void*, 16> newer_slots;
    verbs_context verbs;
};

class Context : public Exposed<ContextHandle, Context>, public ListLink<Context> {
public:
    explicit Context(Device& device);
    static Context& from(const ibv_context* context) noexcept;

    [[nodiscard]] ibv_context* verbs() noexcept { return &handle.verbs.context; }
    [[nodiscard]] const Device& device() const noexcept { return device_; }

    // An event of the port or the device is about no object.
    void raise(Object* about, const ibv_async_event& event) noexcept;
    void withdraw_events(const Object& about) noexcept;
    // Without the engine's lock. False leaves the reason in errno.
    bool wait_for_event(ibv_async_event& event);

    // Without the engine's lock.
    void discard_objects() noexcept;
    void leave_parent() noexcept;

    // A queue pair number that no queue pair will have, until it is released or the context is closed.
    std::uint32_t reserve_number();
    void release_number(std::uint32_t number);

    IntrusiveList<Object> objects;

private:
    struct Event {
        Object* about;
        ibv_async_event event;
    };

    const Device& device_;
    Descriptor command_;  // There are no commands, but programs expect a descriptor that they can duplicate.
    EventQueue<Event> events_;
    std::set<std::uint32_t> reserved_numbers_;
};

}  // namespace anyverbs::nic
