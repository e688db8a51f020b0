#include "nic/objects/object.hpp"

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"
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
    {"completion queue", "work queues", &Profile::max_cq},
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

void Object::check_same_context(const Context& other) const {
    if (&context_ != &other) {
        refuse(EINVAL, "the {} belongs to another ibv_context. Make all of them from one ibv_open_device",
               kind_facts[position(kind_)].name);
    }
}

void Object::enlist() {
    const KindFacts& facts = kind_facts[position(kind_)];
    const Guard guard(engine().lock);
    std::uint32_t& count = engine().object_counts[position(kind_)];
    if (facts.limit != nullptr && count >= device().profile().*facts.limit) {
        refuse(ENOMEM, "this process has {} {}s, which is the device's limit. Destroy some first", count, facts.name);
    }
    attach();
    ++count;
    context_.objects.push_back(*this);
}

void Object::delist() noexcept {
    detach();
    context_.withdraw_events(*this);
    --engine().object_counts[position(kind_)];
    unlink();
}

void Object::destroy() {
    const KindFacts& facts = kind_facts[position(kind_)];
    {
        const Guard guard(engine().lock);
        if (users() != 0) {
            refuse(EBUSY, "the {} still has {} users ({}). Release them first", facts.name, users(), facts.users);
        }
        delist();
    }
    if (unacknowledged_ > 0) {
        explain(
            "destroying a {} waits for {} of its events to be acknowledged, with ibv_ack_cq_events or "
            "ibv_ack_async_event",
            facts.name, unacknowledged_.load());
    }
    // Sleeping, and not being woken, lets the acknowledging thread be done with this object in one instruction.
    for (long pause = 50'000; unacknowledged_ > 0; pause = std::min(pause * 2, 10'000'000L)) sleep_ns(pause);
    delete this;
}

void Object::discard() noexcept {
    {
        const Guard guard(engine().lock);
        delist();
    }
    delete this;
}

}  // namespace anyverbs::nic
