#include "nic/objects/completion_queue.hpp"

#include <algorithm>
#include <bit>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/objects/context.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint64_t timestamp_fields =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

std::uint32_t checked_capacity(const Context& context, std::uint32_t entries) {
    const std::uint32_t limit = context.device().profile().max_cqe;
    if (entries < 1 || entries > limit) {
        refuse(EINVAL, "a completion queue has 1 to {} entries, not {}", limit, static_cast<int>(entries));
    }
    return entries;
}

ibv_pd* parent_in(const ibv_cq_init_attr_ex& attributes) {
    if ((attributes.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD) == 0) return nullptr;
    ibv_pd* parent = attributes.parent_domain;
    if (parent == nullptr || ProtectionDomain::from(parent).kind() != ObjectKind::parent_domain) {
        refuse(EINVAL, "parent_domain must come from ibv_alloc_parent_domain");
    }
    return parent;
}

}  // namespace

CompletionChannel::CompletionChannel(Context& context) : Object(context, ObjectKind::completion_channel) {
    handle.context = context.verbs();
    handle.fd = events.fd();
}

CompletionQueue* CompletionChannel::wait() {
    CompletionQueue* result = nullptr;
    events.wait(engine().lock, [&](CompletionQueue* queue) {
        queue->count_delivered_event();
        result = queue;
    });
    return result;
}

CompletionQueue::CompletionQueue(Context& context, const ibv_cq_init_attr_ex& attributes)
    : Object(context, ObjectKind::completion_queue),
      capacity_(checked_capacity(context, attributes.cqe)),
      mask_(std::bit_ceil(capacity_) - 1),
      timestamps_((attributes.wc_flags & timestamp_fields) != 0),
      channel_(use_in<CompletionChannel>(context, attributes.channel)),
      parent_(use_in<ProtectionDomain>(context, parent_in(attributes))),
      memory_(parent_.get(), QueueMemory::Purpose::completion_queue, (mask_ + 1) * sizeof(Completion)) {
    constexpr std::uint32_t known_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD;
    constexpr std::uint32_t known_flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
    const std::uint32_t flags = (attributes.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ? attributes.flags : 0;
    const std::uint32_t vectors = device().profile().completion_vectors;
    if (attributes.comp_vector >= vectors) {
        refuse(EINVAL, "comp_vector is {}, and must be 0 to {}", static_cast<int>(attributes.comp_vector), vectors - 1);
    }
    if ((attributes.comp_mask & ~known_mask) != 0)
        refuse(EINVAL, "comp_mask has unknown bits {:#x}", attributes.comp_mask & ~known_mask);
    if ((flags & ~known_flags) != 0) refuse(EOPNOTSUPP, "flags {:#x} are not supported", flags & ~known_flags);
    if (const auto unknown = attributes.wc_flags & ~(IBV_WC_STANDARD_FLAGS | timestamp_fields); unknown != 0) {
        refuse(EOPNOTSUPP, "wc_flags {:#x} are not supported: only the standard fields and timestamps are", unknown);
    }
    ignore_overrun_ = (flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN) != 0;
    handle.context = context.verbs();
    handle.channel = attributes.channel;
    handle.cq_context = attributes.cq_context;
    handle.cqe = static_cast<int>(capacity_);
}

void CompletionQueue::attach() {
    handle.handle = engine().next_serial();
    if (channel_) ++channel_->handle.refcnt;
}

void CompletionQueue::detach() noexcept {
    disarm();
    if (!channel_) return;
    channel_->events.withdraw([this](const CompletionQueue* queue) { return queue == this; });
    --channel_->handle.refcnt;
}

template <class Take>
[[gnu::always_inline]] inline std::uint32_t CompletionQueue::poll_with(std::uint32_t wanted, Take take) noexcept {
    Engine& nic = engine();
    nic.thread.rest_if_idle();
    if (rarely(!nic.lock.try_lock())) {
        // Whoever holds the lock is making the progress that we would.
        if (size() == 0) {
            nic.thread.note_poll();
            nic.thread.count_poll(false);
            return 0;
        }
        nic.lock.lock();
    }
    // Taking in no more than is asked for keeps a fast sender from using up receives that are about to be replaced.
    bool busy = false;
    if (size() < wanted) {
        nic.thread.note_poll();
        busy = nic.progress(Look::quick);
    }
    const std::uint32_t head = head_.load(std::memory_order_relaxed);
    const std::uint32_t count = std::min(size(), wanted);
    for (std::uint32_t i = 0; i < count; ++i) {
        const Completion& entry = at(head + i);
        take(i, entry);
        *entry.slots.released += entry.slots.count;
    }
    head_.store(head + count, std::memory_order_relaxed);
    nic.lock.unlock();
    nic.thread.count_poll(busy || count != 0);
    return count;
}

[[gnu::flatten]] int CompletionQueue::poll(int wanted, ibv_wc* results) noexcept {
    return static_cast<int>(poll_with(static_cast<std::uint32_t>(std::max(wanted, 0)),
                                      [results](std::uint32_t i, const Completion& entry) { results[i] = entry.wc; }));
}

[[gnu::flatten]] bool CompletionQueue::poll_into_current() noexcept {
    return poll_with(1, [this](std::uint32_t, const Completion& entry) { current = entry; }) != 0;
}

bool CompletionQueue::make_room() noexcept {
    if (ignore_overrun_) {
        const Completion& oldest = at(head_++);
        *oldest.slots.released += oldest.slots.count;
        return true;
    }
    if (capacity_ != 0) {
        explain("cq {} has overrun: all its {} entries wait to be polled. Make it as large as the queues that use it",
                handle.handle, capacity_);
        capacity_ = 0;
        context().raise(*this, {.element = {.cq = verbs()}, .event_type = IBV_EVENT_CQ_ERR});
    }
    return false;
}

void CompletionQueue::arm(bool solicited_only) noexcept {
    if (!channel_) return;
    const Guard guard(engine().lock);
    const bool was_armed = armed_ != Armed::no;
    armed_ = solicited_only && armed_ != Armed::any ? Armed::solicited : Armed::any;
    if (!was_armed) engine().thread.add_sleeper();

    // ConnectX also announces what came since the last event and has not been polled. The specification does not ask
    // for that, but UCX arms and sleeps without polling again.
    const std::uint32_t first_unheard = announced_end_ - head_ <= size() ? announced_end_ : head_.load();
    if (armed_ != Armed::no && first_unheard != tail_) notify(urgent_end_ - first_unheard - 1 < tail_ - first_unheard);
}

void CompletionQueue::disarm() noexcept {
    if (std::exchange(armed_, Armed::no) != Armed::no) engine().thread.remove_sleeper();
}

void CompletionQueue::notify(bool urgent) noexcept {
    if (armed_ == Armed::solicited && !urgent) return;
    try {
        channel_->events.push(this);
        announced_end_ = tail_;
        disarm();
    } catch (const std::bad_alloc&) {
        warn("out of memory: a completion event is put off until the next completion");
    }
}

void CompletionQueue::resize(int entries) {
    const std::uint32_t capacity = checked_capacity(context(), static_cast<std::uint32_t>(entries));
    const std::uint32_t mask = std::bit_ceil(capacity) - 1;
    QueueMemory memory(parent_.get(), QueueMemory::Purpose::completion_queue, (mask + 1) * sizeof(Completion));

    const Guard guard(engine().lock);
    engine().catch_up();
    if (capacity_ == 0) refuse(EINVAL, "cq {} has overrun, and can only be destroyed", handle.handle);
    if (size() > capacity) refuse(EINVAL, "{} completions do not fit in {} entries. Poll them first", size(), capacity);
    for (std::uint32_t index = head_; index != tail_; ++index) {
        reinterpret_cast<Completion*>(memory.data())[index & mask] = at(index);
    }
    memory_.swap(memory);
    capacity_ = capacity;
    mask_ = mask;
    handle.cqe = entries;
}

}  // namespace anyverbs::nic
