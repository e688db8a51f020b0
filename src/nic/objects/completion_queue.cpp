#include "nic/objects/completion_queue.hpp"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/inspect/inspector.hpp"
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
    return context.device().profile().is_mlx5() ? std::bit_ceil(entries + 1) - 1 : entries;
}

// ConnectX's ring is always longer than the capacity, which matters only when that is 1.
std::uint32_t mask_for(std::uint32_t capacity) noexcept { return std::bit_ceil(std::max(capacity, 2U)) - 1; }

// Zero unless the device is ConnectX.
std::uint32_t checked_entry_size(const Context& context, const EntryFormat& format) {
    if (!context.device().profile().is_mlx5()) return 0;
    const char* variable = std::getenv("MLX5_CQE_SIZE");
    const std::uint64_t size = format.size != 0      ? format.size
                               : variable != nullptr ? std::strtoul(variable, nullptr, 10)
                                                     : 64;
    if (size != 64 && size != 128)
        refuse(EINVAL, "{} is {}, and must be 64 or 128", format.size != 0 ? "cqe_size" : "MLX5_CQE_SIZE", size);
    if (format.padded && size != 128) refuse(EINVAL, "only a cqe_size of 128 can be padded");
    return static_cast<std::uint32_t>(size);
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
    {
        const Guard guard(engine().lock);
        if (engine().inspector != nullptr) engine().inspector->let_go();
        if (armed_queues == 0 && events.empty() && std::exchange(watches_waits, false)) explain_endless_wait();
    }
    CompletionQueue* result = nullptr;
    events.wait(engine().lock, [&](CompletionQueue* queue) {
        queue->count_delivered_event();
        result = queue;
    });
    return result;
}

// Only where it is certain: no other thread of the program could arm a queue.
void CompletionChannel::explain_endless_wait() noexcept {
    if ((fcntl(events.fd(), F_GETFL) & O_NONBLOCK) != 0 || count_threads().count != (engine().link ? 2 : 1)) return;
    remark(
        "ibv_get_cq_event will wait for ever: no completion queue of its channel is armed. Call ibv_req_notify_cq "
        "first, and again after each event");
}

CompletionQueue::CompletionQueue(Context& context, const ibv_cq_init_attr_ex& attributes, EntryFormat format)
    : Object(context, ObjectKind::completion_queue),
      capacity_(checked_capacity(context, attributes.cqe)),
      mask_(mask_for(capacity_)),
      timestamps_((attributes.wc_flags & timestamp_fields) != 0),
      entry_size_(checked_entry_size(context, format)),
      payload_room_(format.padded ? entry_size_ / 4 : entry_size_ / 2),
      channel_(use_in<CompletionChannel>(context, attributes.channel)),
      parent_(use_in<ProtectionDomain>(context, parent_in(attributes))),
      memory_(parent_.get(), QueueMemory::Purpose::completion_queue, (mask_ + 1) * sizeof(Completion)),
      payloads_(nullptr, QueueMemory::Purpose::completion_queue,
                payload_room_ != 0 ? (mask_ + 1) * sizeof(HeldPayload) : 0) {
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
    device().require(!device().profile().is_efa() || !timestamps_, "completion timestamps");
    device().require(!device().profile().is_efa() || !ignore_overrun_, "IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN");
    if (entry_size_ != 0 && QueueMemory::is_placed(parent_.get(), QueueMemory::Purpose::completion_queue))
        ring_ = std::make_unique<mlx5::CompletionRing>(parent_.get(), mask_ + 1, entry_size_);
    handle.context = context.verbs();
    handle.channel = attributes.channel;
    handle.cq_context = attributes.cq_context;
    handle.cqe = static_cast<int>(capacity_);
}

void CompletionQueue::attach() {
    handle.handle = engine().next_serial();
    if (payload_room_ != 0) engine().queues_with_payloads.push_back(holding_payloads_);
    if (channel_) ++channel_->handle.refcnt;
}

void CompletionQueue::leave_parent() noexcept {
    reading.forget_other_threads();
    inherited_end_ = tail_;
}

void CompletionQueue::detach() noexcept {
    disarm();
    holding_payloads_.unlink();
    doorbell_.reset();
    if (!channel_) return;
    channel_->events.withdraw([this](const CompletionQueue* queue) { return queue == this; });
    --channel_->handle.refcnt;
}

template <class Take>
[[gnu::always_inline]] inline int CompletionQueue::poll_with(std::uint32_t wanted, Take take) noexcept {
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
        if (rarely(serves_doorbells_)) busy = nic.doorbells.attend();
        busy |= nic.progress(Look::quick);
    }
    const std::uint32_t head = head_.load(std::memory_order_relaxed);
    std::uint32_t ready = std::min(size(), wanted);
    if (rarely(nic.inspector != nullptr) && ready != 0) ready = inspect(ready);
    std::uint32_t count = 0;
    for (; count < ready; ++count) {
        const Completion& entry = at(head + count);
        if (entry.origin.held != 0 && rarely(!deliver_payload(head + count))) break;
        take(count, entry);
        entry.release_slots();
    }
    if (rarely(count == 0 && ready != 0)) {
        explain("cq {:#x}: a completion is for qp {:#x}, which has been destroyed. On EFA, poll its completions first",
                handle.handle, at(head).wc.qp_num);
        head_.store(head + 1, std::memory_order_relaxed);
        nic.lock.unlock();
        return -EINVAL;
    }
    head_.store(head + count, std::memory_order_relaxed);
    if (rarely(doorbell_ != nullptr) && count != 0) ring_->set_consumed(head + count);
    nic.lock.unlock();
    nic.thread.count_poll(busy || count != 0);
    return static_cast<int>(count);
}

[[gnu::flatten]] int CompletionQueue::poll(int wanted, ibv_wc* results) noexcept {
    return poll_with(static_cast<std::uint32_t>(std::max(wanted, 0)),
                     [results](std::uint32_t i, const Completion& entry) { results[i] = entry.wc; });
}

[[gnu::flatten]] int CompletionQueue::poll_into_current() noexcept {
    return poll_with(1, [this](std::uint32_t, const Completion& entry) { current = entry; });
}

// Gives how many of them this poll takes.
std::uint32_t CompletionQueue::inspect(std::uint32_t ready) noexcept {
    Inspector& inspector = *engine().inspector;
    const std::uint32_t head = head_;
    // What an event has announced must be found. Arming announces whatever is hidden.
    const auto lies_ahead = [&](std::uint32_t end) { return end - head - 1 < size(); };
    if (!is_exported() && size() * 2 <= capacity_ && !lies_ahead(announced_end_) && !lies_ahead(urgent_end_))
        ready = std::min(ready, inspector.visible(*this, head, size()));
    if (check::Checker* checker = inspector.checker()) {
        for (std::uint32_t i = 0; i < ready && at(head + i).origin.held != Origin::orphaned; ++i)
            checker->sends.on_polled(at(head + i));
    }
    return ready;
}

// False for an orphan.
inline bool CompletionQueue::deliver_payload(std::uint32_t index) noexcept {
    const std::uint8_t length = at(index).origin.held;
    if (rarely(length == Origin::orphaned)) return false;
    if (rarely(!payload(index).deliver(length))) fail_delivery(index);
    return true;
}

void CompletionQueue::deliver_payloads() noexcept {
    // The parent delivers its own, perhaps to memory that we share.
    for (std::uint32_t index = tail_ - std::min(unpolled(), tail_ - inherited_end_); index != tail_; ++index) {
        std::uint8_t& length = at(index).origin.held;
        if (length != 0 && length != Origin::orphaned && payload(index).deliver(length)) length = 0;
    }
}

void CompletionQueue::fail_delivery(std::uint32_t index) noexcept {
    ibv_wc& wc = at(index).wc;
    wc.status = IBV_WC_LOC_PROT_ERR;
    if (!payload(index).is_misdirected()) return explain(memory_gone_cause, wc.qp_num);
    explain(
        "qp {:#x}: {} bytes came in the completion, for a buffer whose address is not its place in this process. "
        "On hardware the poll would crash. Use MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE or MLX5_SCATTER_TO_CQE=0",
        wc.qp_num, at(index).origin.held);
}

void CompletionQueue::announce(bool solicited) noexcept {
    Completion& entry = at(tail_ - 1);
    if (timestamps_) entry.timestamp_ns = now_ns();
    if (!doorbell_ && armed_ == Armed::no) return;
    entry.origin.solicited = solicited;
    has_urgent_news_ |= solicited || entry.wc.status != IBV_WC_SUCCESS;
    // The program sees a ring or an event without the lock, and may exit at once. So they tell it of a receive only
    // when the link has acknowledged the message.
    if (unannounced_.linked() || (entry.is_receive() && entry.wc.status == IBV_WC_SUCCESS)) {
        engine().unannounced.push_back(unannounced_);
    } else {
        show();
    }
}

void CompletionQueue::show() noexcept {
    for (; doorbell_ && shown_end_ != tail_; ++shown_end_)
        ring_->write(shown_end_, at(shown_end_), payload(shown_end_), at(shown_end_).origin.solicited);
    if (const bool urgent = std::exchange(has_urgent_news_, false); armed_ != Armed::no) notify(urgent);
}

void CompletionQueue::purge(const std::function<bool(const Completion&)>& matches) noexcept {
    std::uint32_t kept = head_;
    for (std::uint32_t index = head_; index != tail_; ++index) {
        Completion& entry = at(index);
        if (matches(entry)) {
            entry.release_slots();
            entry.origin.released = &slots_of_nobody_;
            if (!doorbell_) {
                // Positions after it move up with the entries.
                for (std::uint32_t* end : {&announced_end_, &urgent_end_})
                    *end -= *end - kept - 1 < tail_ - kept ? 1 : 0;
                continue;
            }
        }
        if (entry.origin.held != 0 && payload_room_ != 0) payload(kept) = payload(index);
        at(kept++) = entry;
    }
    tail_ = kept;
}

void CompletionQueue::orphan(std::uint32_t qpn) noexcept {
    for (std::uint32_t index = head_; index != tail_; ++index) {
        if (at(index).wc.qp_num == qpn) at(index).origin = {.released = &slots_of_nobody_, .held = Origin::orphaned};
    }
}

bool CompletionQueue::make_room() noexcept {
    // What the program has read from the ring itself frees no slot of a work queue, as on hardware.
    if (const std::uint32_t read = doorbell_ ? (ring_->consumed() - head_) & low_24_bits : 0;
        capacity_ != 0 && read != 0 && read <= size()) {
        head_ += read;
        return true;
    }
    if (ignore_overrun_) {
        const std::uint32_t oldest = head_.load(std::memory_order_relaxed);
        at(oldest).release_slots();
        head_.store(oldest + 1, std::memory_order_relaxed);
        return true;
    }
    if (capacity_ != 0) {
        explain_overrun();
        capacity_ = 0;
        context().raise(this, {.element = {.cq = verbs()}, .event_type = IBV_EVENT_CQ_ERR});
    }
    return false;
}

void CompletionQueue::explain_overrun() noexcept {
    struct Source {
        std::uint32_t qpn;
        bool receives;
        std::uint32_t count;
    };
    std::array<Source, 6> sources{};
    std::uint32_t others = 0;
    for (std::uint32_t index = head_; index != tail_; ++index) {
        const Completion& entry = at(index);
        Source* source = std::ranges::find_if(sources, [&](const Source& known) {
            return known.count == 0 || (known.qpn == entry.wc.qp_num && known.receives == entry.is_receive());
        });
        if (source != sources.end()) *source = {entry.wc.qp_num, entry.is_receive(), source->count + 1};
        others += source == sources.end() ? 1 : 0;
    }
    Line line;
    line.add("cq {:#x} has overrun: all its {} entries wait to be polled", handle.handle, capacity_);
    for (const Source& source : sources) {
        if (source.count != 0)
            line.add(", {} from the {} queue of qp {:#x}", source.count, source.receives ? "receive" : "send",
                     source.qpn);
    }
    if (others != 0) line.add(", and {} from others", others);
    explain("{}", line.add(". Poll sooner, or make it as large as the queues that use it").view());
    if (check::Checker* checker = check::Checker::if_any()) {
        checker->findings.add(check::Severity::error, check::FindingKind::cq_overrun,
                              {{"created", checker->handles.creation_of(&handle)}}, "{}", line.view());
    }
}

std::uint64_t CompletionQueue::bytes_to_lock() const noexcept {
    // EFA's rings are the kernel's own memory.
    return device().profile().is_efa() ? 0 : pages_spanned(0, (mask_ + 1ULL) * std::max(entry_size_, 64U));
}

void CompletionQueue::arm(bool solicited_only) noexcept {
    if (!channel_) return;
    const Guard guard(engine().lock);
    // ConnectX also announces what came since the last event and has not been polled. The specification does not ask
    // for that, but UCX arms and sleeps without polling again.
    arm_from(announced_end_ - head_ <= size() ? announced_end_ : head_.load(), solicited_only);
}

void CompletionQueue::on_doorbell(std::uint32_t named) noexcept {
    if (named != handle.handle)
        return explain("cq {:#x}: its doorbell was rung for cq {:#x}, and is ignored", handle.handle, named);
    const auto [first_unseen, solicited_only] = ring_->arming();
    if (channel_) arm_from(tail_ - ((tail_ - first_unseen) & low_24_bits), solicited_only);
}

void CompletionQueue::arm_from(std::uint32_t first_unheard, bool solicited_only) noexcept {
    const bool was_armed = armed_ != Armed::no;
    armed_ = solicited_only && armed_ != Armed::any ? Armed::solicited : Armed::any;
    if (!was_armed) {
        ++channel_->armed_queues;
        engine().thread.add_sleeper();
    }
    if (armed_ != Armed::no && first_unheard != tail_) notify(urgent_end_ - first_unheard - 1 < tail_ - first_unheard);
}

void CompletionQueue::disarm() noexcept {
    if (std::exchange(armed_, Armed::no) == Armed::no) return;
    --channel_->armed_queues;
    engine().thread.remove_sleeper();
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

void CompletionQueue::export_to(mlx5dv_cq& description) {
    const Guard guard(engine().lock);
    if (!doorbell_) {
        if (!ring_) ring_ = std::make_unique<mlx5::CompletionRing>(nullptr, mask_ + 1, entry_size_);
        doorbell_ = std::make_unique<mlx5::Doorbell>([this](std::uint32_t named) { on_doorbell(named); });
        ring_->clear();
        ring_->set_consumed(head_);
        for (std::uint32_t index = head_; index != tail_; ++index) {
            if (!timestamps_) at(index).timestamp_ns = now_ns();
            ring_->write(index, at(index), payload(index), false);
        }
        shown_end_ = tail_;
        timestamps_ = serves_doorbells_ = true;
        if (channel_) channel_->watches_waits = false;
    }
    description = {.cq_uar = doorbell_->address() + mlx5::register_half - MLX5_CQ_DOORBELL, .cqn = handle.handle};
    ring_->describe(description);
}

void CompletionQueue::resize(int entries) {
    device().require(!device().profile().is_efa(), "ibv_resize_cq");
    const std::uint32_t capacity = checked_capacity(context(), static_cast<std::uint32_t>(entries));
    const std::uint32_t mask = mask_for(capacity);
    QueueMemory memory(parent_.get(), QueueMemory::Purpose::completion_queue, (mask + 1) * sizeof(Completion));
    QueueMemory payloads(nullptr, QueueMemory::Purpose::completion_queue,
                         payload_room_ != 0 ? (mask + 1) * sizeof(HeldPayload) : 0);
    std::unique_ptr<mlx5::CompletionRing> ring;
    if (ring_) ring = std::make_unique<mlx5::CompletionRing>(parent_.get(), mask + 1, entry_size_);

    const Guard guard(engine().lock);
    engine().catch_up();
    if (doorbell_) refuse(EOPNOTSUPP, "cq {:#x} is exported, and its ring cannot move. Resize it first", handle.handle);
    if (capacity_ == 0) refuse(EINVAL, "cq {:#x} has overrun, and can only be destroyed", handle.handle);
    if (size() > capacity) refuse(EINVAL, "{} completions do not fit in {} entries. Poll them first", size(), capacity);
    lock_memory(pages_spanned(0, (mask + 1ULL) * std::max(entry_size_, 64U)));
    for (std::uint32_t index = head_; index != tail_; ++index) {
        reinterpret_cast<Completion*>(memory.data())[index & mask] = at(index);
        if (at(index).origin.held != 0) reinterpret_cast<HeldPayload*>(payloads.data())[index & mask] = payload(index);
    }
    memory_.swap(memory);
    payloads_.swap(payloads);
    ring_.swap(ring);
    capacity_ = capacity;
    mask_ = mask;
    handle.cqe = static_cast<int>(capacity);
}

}  // namespace anyverbs::nic
