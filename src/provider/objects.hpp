// The provider's objects. Each begins with the struct that libfabric's callers hold.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/providers/fi_log.h>

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "anyverbs/endpoint.hpp"
#include "api/efa_direct.hpp"
#include "api/forks.hpp"
#include "api/waiting.hpp"
#include "locks/biased_lock.hpp"

namespace anyverbs::provider {

inline constexpr const char* fabric_name = "anyverbs";
inline constexpr std::size_t prefix_size = 40;  // FI_MSG_PREFIX, of the datagram type.
inline constexpr std::size_t max_error_text = 512;

// Fills any slot of a table of operations.
inline constexpr struct Unsupported {
    template <class Result, class... Arguments>
    using Slot = Result (*)(Arguments...);

    template <class Result, class... Arguments>
    constexpr operator Slot<Result, Arguments...>() const {
        return [](Arguments...) -> Result { return -FI_ENOSYS; };
    }
} unsupported;

// What we call of the libfabric that loaded us. The provider does not link to it, and so needs only the C library.
struct Core {
    decltype(&fi_dupinfo) duplicate_info = nullptr;
    decltype(&fi_freeinfo) free_info = nullptr;
    decltype(&fi_strerror) describe_error = nullptr;
    decltype(&fi_version) version = nullptr;
    decltype(&fi_log_enabled) logs = nullptr;
    decltype(&fi_log) log = nullptr;
};
extern Core core;

// Logs the cause as a warning, and returns the negative code.
[[gnu::cold]] int refuse(int code, const char* cause) noexcept;
// The same, of the exception that is being handled.
[[gnu::cold]] int refuse_exception() noexcept;

// For a call that a forked child makes on what it has inherited.
[[gnu::cold]] int refuse_inherited() noexcept;

template <class Action>
[[gnu::always_inline]] inline auto guarded(const Action& action) noexcept -> decltype(action()) {
    try {
        return action();
    } catch (...) {
        return refuse_exception();
    }
}

// Copies as much of a text as fits, with a terminator, and returns the buffer.
const char* copy_text(std::string_view text, char* buffer, std::size_t size) noexcept;

template <class Handle>
struct Object : Handle {
    Object(std::size_t kind, fi_ops& operations, void* context) : Handle{} { this->fid = {kind, context, &operations}; }
    Object(const Object&) = delete;
    Object& operator=(const Object&) = delete;

    using Base = Handle;
    std::atomic<std::size_t> users{0};
    detail::Origin origin;
};

template <class Ours>
Ours& from(fid* handle) noexcept {
    return static_cast<Ours&>(*reinterpret_cast<typename Ours::Base*>(handle));
}

// Keeps an object from being closed.
template <class Ours>
class Use {
public:
    Use() = default;
    explicit Use(Ours& object) noexcept : object_(&object) { ++object.users; }
    Use(Use&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
    Use& operator=(Use&& other) noexcept {
        std::swap(object_, other.object_);
        return *this;
    }
    ~Use() {
        if (object_ != nullptr) --object_->users;
    }

    [[nodiscard]] Ours* get() const noexcept { return object_; }
    Ours* operator->() const noexcept { return object_; }
    Ours& operator*() const noexcept { return *object_; }
    explicit operator bool() const noexcept { return object_ != nullptr; }

private:
    Ours* object_ = nullptr;
};

template <class Ours>
int close_unless_used(fid* handle) noexcept {
    Ours& object = from<Ours>(handle);
    // The parent's threads may have been changing it, and to take it apart would change the parent's wait objects.
    if (object.origin.is_inherited()) return 0;
    if (object.users != 0) return refuse(FI_EBUSY, "close first the objects that were opened on this, or bound to it");
    delete &object;
    return 0;
}

template <class Ours>
constexpr fi_ops basic_operations(decltype(fi_ops::bind) bind = unsupported,
                                  decltype(fi_ops::control) control = unsupported,
                                  decltype(fi_ops::ops_open) open_table = unsupported) {
    return {sizeof(fi_ops), close_unless_used<Ours>, bind, control, open_table, unsupported, unsupported};
}

// Null unless it is that kind of object, and of this provider.
template <class Ours>
Ours* as_ours(fid* handle, std::size_t kind) noexcept {
    return handle != nullptr && handle->fclass == kind && handle->ops->close == close_unless_used<Ours>
               ? &from<Ours>(handle)
               : nullptr;
}

struct Fabric : Object<fid_fabric> {
    using Object::Object;
};

// One lock for a domain and all that is in it. FI_THREAD_DOMAIN goes without. A forked child may find it taken for
// good, so every call refuses an inherited object first.
class DomainLock {
public:
    void lock() {
        if (needed) mutex_.lock();
    }
    void unlock() {
        if (needed) mutex_.unlock();
    }

    bool needed = true;

private:
    locks::BiasedLock mutex_;
};

struct Region;

struct Domain : Object<fid_domain> {
    using Object::Object;

    Use<Fabric> fabric;
    EndpointType type{};
    EndpointLimits limits;
    ProtectionDomain protection;
    DomainLock lock;
    // The low half of a descriptor is a place here, so that a stale or foreign one can be refused.
    std::vector<Region*> regions;
    std::vector<std::uint32_t> free_places;
    std::unordered_set<const void*> handles;  // Of the regions. efa-direct takes them as descriptors too.
    std::size_t regions_beyond_cpu = 0;
    bool can_count = false;  // Whether the device has counters.

    [[nodiscard]] const Region* find_region(const void* descriptor) const noexcept;
};

struct Region : Object<fid_mr> {
    using Object::Object;
    ~Region();

    Use<Domain> domain;
    MemoryRegion memory;
};

inline const Region* Domain::find_region(const void* descriptor) const noexcept {
    const auto place = static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(descriptor));
    const Region* region = place < regions.size() ? regions[place] : nullptr;
    if (region != nullptr && region->mem_desc == descriptor) [[likely]]
        return region;
    return handles.contains(descriptor) ? static_cast<const Region*>(static_cast<const fid_mr*>(descriptor)) : nullptr;
}

struct Vector : Object<fid_av> {
    using Object::Object;

    Use<Domain> domain;
    AddressTable table;
};

// An endpoint.
struct Port;

// What a completion queue and a counter share: endpoints to drive, and a way to sleep until they have news.
class Watcher {
public:
    // Without `can_wait` there are no descriptors, and no sleeping.
    Watcher(Domain& parent, bool can_wait);

    // All of these need the domain's lock.
    void watch(Port& port);
    void forget(Port& port) noexcept;
    void drive();
    void arm();
    void wake() noexcept {
        if (std::exchange(armed_, false)) ring();
    }
    // Drives until `done` says so, and lets go of the lock meanwhile. False if the milliseconds ran out.
    template <class Done>
    bool wait(std::unique_lock<DomainLock>& lock, int timeout, const Done& done);

    // Any thread may call these.
    void ring() const noexcept;
    [[nodiscard]] int descriptor() const noexcept { return poller_.get(); }

    [[nodiscard]] const std::vector<Port*>& ports() const noexcept { return ports_; }

    const Use<Domain> domain;
    bool must_poll = false;  // Nothing announces what the device counts.

private:
    std::vector<Port*> ports_;
    detail::Descriptor poller_;  // An epoll of the bell and of each endpoint's descriptor.
    detail::Descriptor bell_;
    bool armed_ = false;
    bool has_sleeper_ = false;
};

struct Queue : Object<fid_cq> {
    Queue(Domain& domain, const fi_cq_attr& attributes, void* context);

    void push(const EndpointEvent& event) {
        if (tail - head == events.size()) [[unlikely]]
            grow();
        events[tail++ & (events.size() - 1)] = event;
        watcher.wake();
    }
    [[gnu::noinline]] void grow();
    [[nodiscard]] bool empty() const noexcept { return head == tail; }
    [[nodiscard]] const EndpointEvent& front() const noexcept { return events[head & (events.size() - 1)]; }

    Watcher watcher;
    std::size_t entry_size;
    std::vector<EndpointEvent> events;  // A ring of 2^n. It grows, so that nothing is lost while it is not read.
    std::size_t head = 0;
    std::size_t tail = 0;
    std::deque<std::string> texts;  // One for each failure in the ring.
    std::string last_text;
    std::atomic<bool> signalled{false};
    CompletionQueue direct;  // Of a queue from cq_open_ext, which the program reads through its ring.
};

struct Counter : Object<fid_cntr> {
    Counter(Domain& domain, const fi_cntr_attr& attributes, void* context);

    [[nodiscard]] OperationCount value() const;

    Watcher watcher;
    std::vector<std::pair<const Endpoint*, OperationKind>> sources;
    OperationCount offset;   // To add to theirs.
    std::uint64_t seen = 0;  // At the last fi_trywait.
    // From cntr_open_ext it counts all. Otherwise it is made for FI_RMA_EVENT, and counts only what peers do.
    std::optional<detail::EfaCounter> on_device;
    bool is_all_on_device = false;
};

struct Port : Object<fid_ep> {
    // One way of transfer: transmit or receive.
    struct Side {
        Use<Queue> queue;
        bool selective = false;
        std::uint64_t flags = 0;  // Of the calls that take none.
    };
    struct Tally {
        Use<Counter> counter;
        OperationKind kind;
        std::uint64_t ended = 0;
    };
    struct DeviceTally {
        Use<Counter> counter;
        std::uint32_t work;  // As EfaCounter has it.
    };

    using Object::Object;
    ~Port();

    // Hands one batch of events to the queues. True if there may be more.
    bool drive();
    // Other endpoints may share its queues, so a failure of the device is an entry there, and not an exception.
    template <class Action>
    void attempt(const Action& action) {
        try {
            action();
        } catch (const Error& error) {
            report_failure(error);
        }
    }
    [[gnu::cold, gnu::noinline]] void report_failure(const Error& error);
    void detach() noexcept;
    // The program drives the rings from now on.
    void leave_to_program() noexcept {
        is_direct = true;
        caps = 0;
    }

    Use<Domain> domain;
    Use<Vector> peers;
    Side transmit;
    Side receive;
    std::vector<Tally> tallies;
    std::vector<DeviceTally> device_tallies;
    std::uint64_t counted = 0;  // The flags that counters have been bound with.
    std::uint64_t caps = 0;
    std::size_t prefix = 0;
    // The device's, or lower if options say so.
    std::size_t max_message = 0;
    std::size_t max_transfer = 0;
    std::size_t max_inject = 0;
    std::size_t max_inject_write = 0;
    EndpointOptions options;
    Endpoint endpoint;  // Empty until it is enabled.
    bool has_failed = false;
    bool is_direct = false;
    std::array<EndpointEvent, 16> batch;
};

// info.cpp
int get_info(std::uint32_t version, const char* node, const char* service, std::uint64_t flags, const fi_info* hints,
             fi_info** result) noexcept;
// The device and type behind a domain's name.
std::pair<std::string, EndpointType> parse_domain_name(const char* name);
std::uint64_t capabilities_of(const EndpointLimits& limits, bool can_count) noexcept;
// With the modifiers that its primary capabilities imply.
std::uint64_t with_implied(std::uint64_t caps) noexcept;
// What op_flags may hold. A datagram's arrival is never known.
constexpr std::uint64_t default_transmit_flags(bool reliable) noexcept {
    return FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE |
           (reliable ? FI_DELIVERY_COMPLETE : 0);
}

// domain.cpp
int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** result, void* context) noexcept;

// completions.cpp
int open_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** result, void* context) noexcept;
int open_counter(fid_domain* domain, fi_cntr_attr* attributes, fid_cntr** result, void* context) noexcept;
// fi_trywait, of one queue or counter.
int try_wait(fid* object);

// endpoint.cpp
int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** result, void* context) noexcept;

// efa_tables.cpp
int open_efa_table(fid* domain, const char* name, std::uint64_t flags, void** table, void* context) noexcept;

// transfers.cpp
extern fi_ops_msg message_operations;
extern fi_ops_rma memory_operations;

}  // namespace anyverbs::provider
