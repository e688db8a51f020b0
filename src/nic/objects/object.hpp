// What all verbs objects share: an owning context, a limit on their number, users that keep them, and events.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "nic/base/exposed.hpp"
#include "nic/base/intrusive_list.hpp"
#include "nic/base/zeroed_array.hpp"

namespace anyverbs::nic {

class Context;
class Core;
class Device;
class Registry;

// In an order in which they can be destroyed: each uses only later kinds.
enum class ObjectKind : std::uint8_t {
    vendor_object,
    vendor_channel,
    flow,
    queue_pair,
    flow_counters,
    indirection_table,
    work_queue,
    completion_counter,
    window,
    indirect_key,
    shared_receive_queue,
    address_handle,
    region,
    buffer,
    device_memory,
    completion_queue,
    completion_channel,
    user_memory,
    access_region,
    xrc_domain,
    parent_domain,
    protection_domain,
    thread_domain,
};
inline constexpr std::size_t object_kinds = static_cast<std::size_t>(ObjectKind::thread_domain) + 1;

enum class EventKind : std::uint8_t { asynchronous, completion };

// Takes the events of an object in place of its context and its channel. It is called with the object's worker.
class EventListener {
public:
    virtual void on_event(ibv_event_type event) noexcept = 0;
    // False if there is no memory for it.
    virtual bool on_completion() noexcept = 0;

protected:
    ~EventListener() = default;
};

// Constructors and destructors run without any lock, since they may call the program's allocators.
class Object : public ListLink<Object> {
public:
    // Refuses a kind that the device lacks.
    Object(Context& context, ObjectKind kind);
    virtual ~Object() = default;

    // Objects of different threads share no cache line.
    static void* operator new(std::size_t size) { return allocate_apart(size); }
    static void operator delete(void* storage) noexcept { std::free(storage); }

    // The program owns the result until it calls destroy(), or closes the context.
    template <class T, class... Arguments>
    static T& create(Arguments&&... arguments) {
        auto object = std::make_unique<T>(std::forward<Arguments>(arguments)...);
        const void* handle = object.get();
        if constexpr (requires { object->handle; }) handle = &object->handle;
        static_cast<Object&>(*object).enlist(handle);
        return *object.release();
    }
    // Refuses while other objects use this one. Waits until the program has acknowledged its events.
    void destroy();
    // For a context that is closing: neither refuses nor waits.
    void discard() noexcept;

    [[nodiscard]] Context& context() const noexcept { return context_; }
    [[nodiscard]] const Device& device() const noexcept;
    [[nodiscard]] Registry& registry() const noexcept;
    [[nodiscard]] Core& core() const noexcept;
    [[nodiscard]] ObjectKind kind() const noexcept { return kind_; }
    [[nodiscard]] const char* noun() const noexcept;
    // What the program holds.
    [[nodiscard]] const void* handle_address() const noexcept { return handle_address_; }
    void check_same_context(const Context& other) const;
    // The kernel finds an object by the `handle` field alone.
    void check_undamaged(int error) const;

    void add_user() noexcept { ++users_; }
    void remove_user() noexcept { --users_; }
    [[nodiscard]] virtual std::uint32_t users() const noexcept { return users_; }

    void count_delivered_event(EventKind kind) noexcept { ++events_of(kind).unacknowledged; }
    void acknowledge_events(EventKind kind, std::uint32_t count) noexcept {
        events_of(kind).unacknowledged -= static_cast<std::int32_t>(count);
    }
    // Negative if there have been too many acknowledgements. Those of one kind do not make up for the other.
    [[nodiscard]] std::int32_t unacknowledged_events() const noexcept;
    // In the child of a fork, where the threads that would have acknowledged them may not exist.
    void forgive_events() noexcept {
        for (Events& events : events_) events.forgiven = events.unacknowledged;
    }

    // In the child of a fork: lets go of what is shared with the parent, without touching it.
    virtual void after_fork_child() noexcept {}

    EventListener* listener = nullptr;  // Changed with all workers.

protected:
    // These two come before the next two, without any lock. They wait for peers, so that those need not.
    virtual void prepare_to_attach() {}
    virtual void prepare_to_detach() noexcept {}
    // These two join and leave the core, under the control lock.
    virtual void attach() {}
    virtual void detach() noexcept {}
    // What a driver would pin for it.
    [[nodiscard]] virtual std::uint64_t bytes_to_lock() const noexcept { return 0; }
    // Gives the `handle` field of its struct the number by which the kernel would know it.
    void set_handle(std::uint32_t& field, std::uint32_t number) noexcept {
        handle_field_ = &field;
        field = handle_number_ = number;
    }
    // Under the control lock. Refuses what --memlock does not allow.
    void lock_memory(std::uint64_t bytes);

private:
    struct Events {
        std::atomic<std::int32_t> unacknowledged{0};
        std::int32_t forgiven = 0;
    };

    Events& events_of(EventKind kind) noexcept { return events_[static_cast<std::size_t>(kind)]; }
    void enlist(const void* handle);
    void check_unused() const;
    void delist() noexcept;
    void await_acknowledgements() noexcept;
    void end() noexcept;

    Context& context_;
    const void* handle_address_ = nullptr;
    std::uint64_t locked_bytes_ = 0;
    ObjectKind kind_;
    std::atomic<std::uint32_t> users_{0};
    std::array<Events, 2> events_{};
    const std::uint32_t* handle_field_ = nullptr;
    std::uint32_t handle_number_ = 0;
};

// Keeps another object from being destroyed. May be null.
template <class T>
class Use {
public:
    Use() = default;
    explicit Use(T* object) noexcept : object_(object) {
        if (object_ != nullptr) object_->add_user();
    }
    Use(Use&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
    Use& operator=(Use other) noexcept {
        std::swap(object_, other.object_);
        return *this;
    }
    ~Use() {
        if (object_ != nullptr) object_->remove_user();
    }

    [[nodiscard]] T* get() const noexcept { return object_; }
    T* operator->() const noexcept { return object_; }
    T& operator*() const noexcept { return *object_; }
    explicit operator bool() const noexcept { return object_ != nullptr; }

private:
    T* object_ = nullptr;
};

// Under --check, refuses a handle that is destroyed, or was never ours.
void check_member(const Context& context, const void* handle);

// Takes an optional argument of a creation call, which must belong to the same context.
template <class T, class Handle>
Use<T> use_in(const Context& context, Handle* handle) {
    if (handle == nullptr) return {};
    check_member(context, handle);
    T& object = T::from(handle);
    object.check_same_context(context);
    object.check_undamaged(ENOENT);
    return Use<T>(&object);
}

}  // namespace anyverbs::nic
