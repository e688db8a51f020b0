#include "nic/objects/object.hpp"

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/inspect/probes.hpp"
#include "nic/objects/context.hpp"

namespace anyverbs::nic {
namespace {

struct KindFacts {
    const char* name;
    const char* users;
    std::uint32_t Profile::*limit;
    std::uint32_t Profile::*needs = nullptr;  // A device for which this is zero has none.
};

constexpr std::array<KindFacts, object_kinds> kind_facts{{
    {"queue pair", "multicast attachments", nullptr},  // Its numbers run out instead.
    {"memory window", "", &Profile::max_mw, &Profile::max_mw},
    {"indirect key", "", nullptr},
    {"shared receive queue", "queue pairs", &Profile::max_srq, &Profile::max_srq},
    {"address handle", "", &Profile::max_ah},
    {"memory region", "bound memory windows", &Profile::max_mr},
    {"buffer", "", nullptr},
    {"device memory block", "memory regions", nullptr, &Profile::max_device_memory},
    {"completion queue", "the send and receive queues of queue pairs, or shared receive queues", &Profile::max_cq},
    {"completion channel", "completion queues", nullptr},
    {"XRC domain", "queue pairs and shared receive queues", nullptr, &Profile::max_srq},
    {"parent domain", "queues, regions, windows and address handles", &Profile::max_pd},
    {"protection domain", "queues, regions, windows, address handles and parent domains", &Profile::max_pd},
    {"thread domain", "parent domains", nullptr},
}};

std::size_t position(ObjectKind kind) noexcept { return static_cast<std::size_t>(kind); }

}  // namespace

Object::Object(Context& context, ObjectKind kind) : context_(context), kind_(kind) {
    const KindFacts& facts = kind_facts[position(kind)];
    device().require(facts.needs == nullptr || device().profile().*facts.needs != 0, facts.name);
}

const Device& Object::device() const noexcept { return context_.device(); }

const char* Object::noun() const noexcept { return kind_facts[position(kind_)].name; }

void Object::check_same_context(const Context& other) const {
    if (&context_ == &other) return;
    constexpr const char* cause = "the {} belongs to another ibv_context. Make all of them from one ibv_open_device";
    if (check::Checker* checker = check::Checker::if_any()) {
        const Guard guard(engine().lock);
        checker->blame(check::Severity::error, check::FindingKind::bad_handle, handle_address_, cause, noun());
    }
    refuse(EINVAL, cause, noun());
}

void Object::lock_memory(std::uint64_t bytes) {
    engine().locked_memory.change(engine().settings.memlock, locked_bytes_, bytes, noun());
    locked_bytes_ = bytes;
}

void Object::enlist(const void* handle) {
    const KindFacts& facts = kind_facts[position(kind_)];
    {
        const Guard guard(engine().lock);
        std::uint32_t& count = engine().object_counts[position(kind_)];
        if (facts.limit != nullptr && count >= device().profile().*facts.limit) {
            refuse(ENOMEM, "this process has {} {}s, which is the device's limit. Destroy some first", count,
                   facts.name);
        }
        lock_memory(bytes_to_lock());
        check::Checker* checker = check::Checker::if_any();
        try {
            if (checker != nullptr) checker->handles.on_created(handle, context_, facts.name);
            attach();
        } catch (const std::exception&) {
            lock_memory(0);
            if (checker != nullptr) checker->handles.forget(handle);
            throw;
        }
        handle_address_ = handle;
        ++count;
        context_.objects.push_back(*this);
    }
    excuse_probes();
}

void Object::delist() noexcept {
    detach();
    if (engine().inspector != nullptr) engine().inspector->on_destroyed(*this);
    engine().locked_memory.release(locked_bytes_);
    context_.withdraw_events(*this);
    --engine().object_counts[position(kind_)];
    unlink();
}

void Object::destroy() {
    {
        const Guard guard(engine().lock);
        if (users() != 0) {
            refuse(EBUSY, "the {} still has {} users ({}). Release them first", noun(), users(),
                   kind_facts[position(kind_)].users);
        }
        delist();
    }
    if (unacknowledged_events() != 0) await_acknowledgements();
    if (kind_ == ObjectKind::protection_domain) end_surveys();
    end();
}

// Sleeping, and not being woken, lets the acknowledging thread be done with this object in one instruction.
void Object::await_acknowledgements() noexcept {
    const auto wait = [this](std::uint64_t deadline_ns) {
        for (long pause = 50'000; unacknowledged_events() > 0 && now_ns() < deadline_ns;
             pause = std::min(pause * 2, 10'000'000L))
            sleep_ns(pause);
    };
    check::Checker* checker = check::Checker::if_any();
    wait(now_ns() + (checker != nullptr ? check::patience_for_events_ns : check::patience_for_events_ns / 2));
    const std::int32_t count = unacknowledged_events();
    if (count == 0) return;
    if (checker == nullptr) {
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
    const Guard guard(engine().lock);
    checker->blame(
        check::Severity::error, check::FindingKind::unacknowledged_events, handle_address_,
        "a {} is destroyed with {} {}, and on hardware the call would never return. Acknowledge each event once, with "
        "ibv_ack_cq_events or ibv_ack_async_event",
        noun(), std::abs(count), count < 0 ? "more acknowledgements than events" : "of its events not acknowledged");
}

void Object::discard() noexcept {
    {
        const Guard guard(engine().lock);
        delist();
    }
    end();
}

void Object::end() noexcept {
    check::Checker* checker = check::Checker::if_any();
    if (checker == nullptr) {
        delete this;
        return;
    }
    const void* handle = handle_address_;
    void* storage = dynamic_cast<void*>(this);
    this->~Object();
    const Guard guard(engine().lock);
    checker->handles.bury(handle, storage);
}

}  // namespace anyverbs::nic
