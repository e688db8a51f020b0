#include "nic/objects/object.hpp"

#include <algorithm>
#include <string>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/objects/context.hpp"

namespace anyverbs::nic {
namespace {

// After so long, nobody is going to acknowledge an event.
constexpr std::uint64_t event_timeout_ns = 2'000'000'000;

struct KindFacts {
    const char* name;
    const char* users;
    std::uint32_t Caps::*limit;
    std::uint32_t Caps::*needs = nullptr;  // A device for which this is zero has none.
};

constexpr std::array<KindFacts, object_kinds> kind_facts{{
    {"DevX object", "", nullptr},
    {"DevX channel", "", nullptr},
    {"flow", "", nullptr},
    {"queue pair", "multicast attachments and flows", nullptr},  // Its numbers run out instead.
    {"set of flow counters", "flows", nullptr},
    {"indirection table", "queue pairs", &Caps::max_rss_tables},
    {"work queue", "entries of indirection tables", &Caps::max_wq},
    {"completion counter", "queue pairs", &Caps::max_counters, &Caps::max_counters},
    {"memory window", "", &Caps::max_mw, &Caps::max_mw},
    {"indirect key", "", nullptr},
    {"shared receive queue", "queue pairs", &Caps::max_srq, &Caps::max_srq},
    {"address handle", "", &Caps::max_ah},
    {"memory region", "bound memory windows", &Caps::max_mr},
    {"buffer", "", nullptr},
    {"device memory block", "memory regions", nullptr, &Caps::max_device_memory},
    {"completion queue", "the send and receive queues of queue pairs, shared receive queues or work queues",
     &Caps::max_cq},
    {"completion channel", "completion queues", nullptr},
    {"UMEM", "rings, doorbell records and keys", nullptr},
    {"UAR", "queues", nullptr},
    {"XRC domain", "queue pairs and shared receive queues", nullptr, &Caps::max_srq},
    {"parent domain", "queues, regions, windows and address handles", nullptr},
    {"protection domain", "queues, regions, windows, address handles and parent domains", &Caps::max_pd},
    {"thread domain", "parent domains", nullptr},
}};

std::size_t position(ObjectKind kind) noexcept { return static_cast<std::size_t>(kind); }

}  // namespace

Object::Object(Context& context, ObjectKind kind) : context_(context), kind_(kind) {
    const KindFacts& facts = kind_facts[position(kind)];
    device().require(facts.needs == nullptr || device().caps().*facts.needs != 0, facts.name);
}

const Device& Object::device() const noexcept { return context_.device(); }

const char* Object::noun() const noexcept { return kind_facts[position(kind_)].name; }

Registry& Object::registry() const noexcept { return context_.registry(); }

Core& Object::core() const noexcept { return registry().core; }

void check_member(const Context& context, const void* handle) {
    if (ObjectHooks* hooks = context.registry().hooks()) hooks->check_handle(handle, "a member of the attributes");
}

void Object::check_same_context(const Context& other) const {
    if (&context_ == &other) return;
    const std::string cause =
        fmt::format("the {} belongs to another ibv_context. Make all of them from one ibv_open_device", noun());
    if (ObjectHooks* hooks = registry().hooks()) {
        const Guard guard(core().control);
        hooks->on_other_context(*this, cause);
    }
    throw Refusal(kind_ == ObjectKind::completion_channel ? EBADF : EINVAL, cause);
}

void Object::check_undamaged(int error) const {
    if (handle_field_ == nullptr || *handle_field_ == handle_number_) return;
    refuse(error, "the `handle` field of the {} is {:#x}, and was {:#x}. Something has written over its struct", noun(),
           *handle_field_, handle_number_);
}

std::int32_t Object::unacknowledged_events() const noexcept {
    std::int32_t surplus = 0;
    for (const Events& events : events_) {
        const std::int32_t count = events.unacknowledged;
        if (count > events.forgiven && count > 0) return count - events.forgiven;
        surplus = std::min(surplus, count);
    }
    return surplus;
}

void Object::lock_memory(std::uint64_t bytes) {
    registry().locked_memory.change(core().settings.memlock, locked_bytes_, bytes, noun());
    locked_bytes_ = bytes;
}

void Object::enlist(const void* handle) {
    const KindFacts& facts = kind_facts[position(kind_)];
    prepare_to_attach();
    const Guard guard(core().control);
    std::uint32_t& count = registry().count_of(kind_, device());
    if (facts.limit != nullptr && count >= device().caps().*facts.limit) {
        refuse(ENOMEM, "this process has {} {}s on {}, which is its limit. Destroy some first", count, facts.name,
               &device().name[0]);
    }
    lock_memory(bytes_to_lock());
    ObjectHooks* hooks = registry().hooks();
    try {
        if (hooks != nullptr) hooks->on_created(handle, context_, facts.name);
        attach();
    } catch (const std::exception&) {
        lock_memory(0);
        if (hooks != nullptr) hooks->on_not_created(handle);
        throw;
    }
    handle_address_ = handle;
    ++count;
    context_.objects.push_back(*this);
}

void Object::delist() noexcept {
    detach();
    if (ObjectHooks* hooks = registry().hooks()) hooks->on_destroyed(*this);
    registry().locked_memory.release(locked_bytes_);
    context_.withdraw_events(*this);
    --registry().count_of(kind_, device());
    unlink();
}

void Object::check_unused() const {
    if (const std::uint32_t count = users(); count != 0)
        refuse(EBUSY, "the {} still has {} users ({}). Release them first", noun(), count,
               kind_facts[position(kind_)].users);
}

void Object::destroy() {
    check_undamaged(ENOENT);
    check_unused();
    core().hear_doorbells();
    prepare_to_detach();
    {
        const Guard guard(core().control);
        check_unused();
        delist();
    }
    if (unacknowledged_events() != 0) await_acknowledgements();
    end();
}

// Sleeping, and not being woken, lets the acknowledging thread be done with this object in one instruction.
void Object::await_acknowledgements() noexcept {
    const auto wait = [this](std::uint64_t deadline_ns) {
        for (long pause = 50'000; unacknowledged_events() > 0 && now_ns() < deadline_ns;
             pause = std::min(pause * 2, 10'000'000L))
            sleep_ns(pause);
    };
    ObjectHooks* hooks = registry().hooks();
    const bool can_give_up = hooks != nullptr && hooks->keeps_storage();
    wait(now_ns() + (can_give_up ? event_timeout_ns : event_timeout_ns / 2));
    const std::int32_t count = unacknowledged_events();
    if (count == 0) return;
    if (!can_give_up) {
        if (count < 0)
            return explain("a {} has had {} more acknowledgements than events: on hardware, destroying it would hang",
                           noun(), -count);
        explain(
            "destroying a {} waits for {} of its events to be acknowledged, with ibv_ack_cq_events or "
            "ibv_ack_async_event",
            noun(), count);
        return wait(UINT64_MAX);
    }
    // Its storage outlives it, so a late acknowledgement does no harm, and the run can come to its end.
    const Guard guard(core().control);
    hooks->on_unacknowledged(*this, count);
}

void Object::discard() noexcept {
    core().hear_doorbells();
    prepare_to_detach();
    {
        const Guard guard(core().control);
        delist();
    }
    end();
}

void Object::end() noexcept {
    Registry& all = registry();
    ObjectHooks* hooks = all.hooks();
    if (hooks == nullptr || !hooks->keeps_storage()) {
        delete this;
        return;
    }
    const void* handle = handle_address_;
    void* storage = dynamic_cast<void*>(this);
    this->~Object();
    const Guard guard(all.core.control);
    hooks->bury(handle, storage);
}

}  // namespace anyverbs::nic
