// An open device: the objects made from it, and its asynchronous events.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <set>

#include "nic/base/event_queue.hpp"
#include "nic/base/intrusive_list.hpp"
#include "nic/objects/object.hpp"
#include "nic/objects/profile.hpp"
#include "nic/objects/registry.hpp"
#include "nic/protocol/device.hpp"

namespace anyverbs::nic {

// verbs_context grows at the front. Programs built with newer headers look there, and a null slot means "unsupported".
struct ContextHandle {
    std::array<void*, 16> newer_slots;
    verbs_context verbs;
};

class Context : public Exposed<ContextHandle, Context>, public ListLink<Context> {
public:
    // An event of the port or the device is about no object.
    struct Event {
        Object* about;
        ibv_event_type type;
        const void* handle = nullptr;  // Of the object. Only wait_for_event() gives it.
    };

    Context(Registry& registry, const Profile& profile, Device& device);

    static void* operator new(std::size_t size) { return allocate_apart(size); }
    static void operator delete(void* storage) noexcept { std::free(storage); }
    static Context& from(const ibv_context* context) noexcept;

    [[nodiscard]] ibv_context* verbs() noexcept { return &handle.verbs.context; }
    [[nodiscard]] const Device& device() const noexcept { return device_; }
    [[nodiscard]] const Profile& profile() const noexcept { return profile_; }
    [[nodiscard]] Registry& registry() const noexcept { return registry_; }

    // From any worker. `number` names the object in an explanation.
    void raise(const Event& event, std::uint32_t number = 0) noexcept;
    void withdraw_events(const Object& about) noexcept;
    // Without any lock. False leaves the reason in errno.
    bool wait_for_event(Event& event);

    // Without any lock.
    void discard_objects() noexcept;
    void after_fork_child() noexcept;

    // A queue pair number that no queue pair will have, until it is released or the context is closed.
    std::uint32_t reserve_number();
    void release_number(std::uint32_t number);

    IntrusiveList<Object> objects;

private:
    Registry& registry_;
    const Profile& profile_;
    const Device& device_;
    Descriptor command_;  // There are no commands, but programs expect a descriptor that they can duplicate.
    EventQueue<Event> events_;
    std::set<std::uint32_t> reserved_numbers_;
};

}  // namespace anyverbs::nic
