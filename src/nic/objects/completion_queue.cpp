#include "nic/objects/completion_queue.hpp"

#include <algorithm>
#include <cstdlib>

#include "nic/base/refusal.hpp"
#include "nic/objects/context.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint64_t timestamp_fields =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

constexpr std::uint64_t all_fields = 2 * IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK - 1;

std::uint32_t checked_capacity(const Context& context, std::uint32_t entries) {
    const std::uint32_t limit = context.device().caps().max_cqe;
    if (entries < 1 || entries > limit) {
        refuse(EINVAL, "a completion queue has 1 to {} entries, not {}", limit, static_cast<int>(entries));
    }
    return context.profile().completion_queue_size(entries);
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

CompletionQueueParts::CompletionQueueParts(Context& context, const ibv_cq_init_attr_ex& attributes, EntryFormat wanted)
    : first_capacity(checked_capacity(context, attributes.cqe)),
      format(context.profile().plan_entries(wanted)),
      channel(use_in<CompletionChannel>(context, attributes.channel)),
      parent(use_in<ProtectionDomain>(context, parent_in(attributes))) {}

CompletionQueue::CompletionQueue(Context& context, const ibv_cq_init_attr_ex& attributes, EntryFormat wanted)
    : Object(context, ObjectKind::completion_queue),
      CompletionQueueParts(context, attributes, wanted),
      CqContext(context.registry().core, context.device().caps(), parent ? parent->queue_allocator() : nullptr,
                first_capacity, format.payload_room, static_cast<bool>(channel)) {
    constexpr std::uint32_t known_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD;
    constexpr std::uint32_t known_flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
    const std::uint32_t flags = (attributes.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ? attributes.flags : 0;
    const std::uint32_t vectors = device().caps().completion_vectors;
    if (attributes.comp_vector >= vectors) {
        refuse(EINVAL, "comp_vector is {}, and must be 0 to {}", static_cast<int>(attributes.comp_vector), vectors - 1);
    }
    if ((attributes.comp_mask & ~known_mask) != 0)
        refuse(device().caps().errno_for_unknown_mask, "comp_mask has unknown bits {:#x}",
               attributes.comp_mask & ~known_mask);
    if ((flags & ~known_flags) != 0)
        refuse(device().caps().errno_for_unknown_mask, "flags have unknown bits {:#x}", flags & ~known_flags);
    const std::uint64_t fields = device().caps().has_own_fabric ? IBV_WC_STANDARD_FLAGS | timestamp_fields : all_fields;
    if (const std::uint64_t lacked = attributes.wc_flags & ~fields; lacked != 0)
        refuse(EOPNOTSUPP, "{} does not have the wc_flags {:#x}", device().caps().name, lacked);
    is_single_threaded = (flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED) != 0 || (parent && parent->has_thread_domain());
    ignore_overrun_ = (flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN) != 0;
    timestamps_ = (attributes.wc_flags & timestamp_fields) != 0;
    device().require(device().caps().has_clock || !timestamps_, "completion timestamps");
    device().require(device().caps().can_ignore_overrun || !ignore_overrun_, "IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN");
    ring = place_ring(capacity_);
    handle.context = context.verbs();
    handle.channel = attributes.channel;
    handle.cq_context = attributes.cq_context;
    handle.cqe = static_cast<int>(capacity_);
}

std::unique_ptr<CompletionSink> CompletionQueue::place_ring(std::uint32_t capacity) const {
    return context().profile().place_completion_ring(places_for(capacity), format.size,
                                                     parent ? parent->allocator() : nullptr);
}

void CompletionQueue::attach() {
    set_handle(handle.handle, number_ = registry().take_number(*this));
    if (payload_room() != 0) registry().payload_holders.push_back(holding_payloads_);
    if (channel) ++channel->handle.refcnt;
}

void CompletionQueue::after_fork_child() noexcept {
    reading.forget_other_threads();
    inherited_end_ = tail_;
    unread_events_ = 0;
}

void CompletionQueue::detach() noexcept {
    const Exclusive all(core());
    disarm();
    holding_payloads_.unlink();
    stop_using_ring();
    core().workers.release(*this);
    registry().release_number(number_);
    if (!channel) return;
    channel->withdraw_events_of(*this);
    --channel->handle.refcnt;
}

std::uint64_t CompletionQueue::pinned_for(std::uint32_t capacity) const noexcept {
    return device().caps().pins_queues
               ? pages_spanned(0, std::uint64_t{places_for(capacity)} * std::max(format.size, 64U))
               : 0;
}

bool CompletionQueue::raise_completion_event() noexcept {
    return listener != nullptr ? listener->on_completion() : channel->announce(*this);
}

void CompletionQueue::raise_doubtful_event() noexcept {
    if (channel && !channel->has_event_of(*this)) raise_completion_event();
}

void CompletionQueue::on_armed(bool armed) noexcept {
    if (channel) armed ? ++channel->armed_queues : --channel->armed_queues;
}

void CompletionQueue::leave_to_program(std::uint32_t entries) noexcept {
    capacity_ = entries;
    has_events_ = true;
}

void CompletionQueue::on_overrun(std::string_view cause) noexcept {
    if (ObjectHooks* hooks = registry().hooks()) hooks->on_overrun(number_, cause);
    context().raise({this, IBV_EVENT_CQ_ERR}, number_);
}

void CompletionQueue::export_ring() {
    use_ring(*ring);
    if (channel) channel->watches_waits = false;
}

void CompletionQueue::resize(int entries) {
    device().require(device().caps().has_cq_resize, "ibv_resize_cq");
    const std::uint32_t capacity = checked_capacity(context(), static_cast<std::uint32_t>(entries));
    Storage storage(parent ? parent->queue_allocator() : nullptr, capacity, payload_room());
    std::unique_ptr<CompletionSink> other_ring = place_ring(capacity);
    const Exclusive all(core());
    worker().catch_up();
    finish_purges();
    check_room_in(storage);
    lock_memory(pinned_for(capacity));
    move_to(storage);
    ring.swap(other_ring);
    handle.cqe = static_cast<int>(capacity);
}

}  // namespace anyverbs::nic
