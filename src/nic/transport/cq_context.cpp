#include "nic/transport/cq_context.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <utility>

#include "nic/base/held.hpp"
#include "nic/transport/poller.hpp"

namespace anyverbs::nic {

CqContext::CqContext(Core& core, const Caps& caps, const QueueAllocator* allocator, std::uint32_t capacity,
                     std::uint32_t payload_room, bool has_events)
    : CompletionBuffer(allocator, capacity, payload_room), WorkerUser(core), has_events_(has_events), caps_(caps) {}

// Null if another thread has the lock, and so is making the progress that this one would.
Worker* CqContext::lock_for_poll() noexcept {
    if (Worker* locked = try_lock_worker()) return locked;
    // The holder may be waiting for this very core, and a real-time thread gives that up only by sleeping.
    if (Poller::has_missed_often()) return &lock_worker();
    // What a proxy has logged has completed for its sender, and must be found too. A replay adds to the queue before it
    // ends.
    if ((&worker() != &core().control && has_proxy_log(core())) || size() != 0) return &lock_worker();
    worker().note_poll();
    Poller::count_poll(false);
    return nullptr;
}

// Taking in no more than is asked for keeps a fast sender from using up receives that are about to be replaced.
inline bool CqContext::fill(Worker& own, std::uint32_t wanted) noexcept {
    if (size() >= wanted) return true;
    own.note_poll();
    const bool rung = rarely(serves_doorbells_) && own.core.doorbells.attend();
    return own.progress(PollMode::quick) || rung;
}

template <class Take>
[[gnu::always_inline]] inline int CqContext::poll_with(std::uint32_t wanted, Take take) noexcept {
    Poller::rest_if_idle(*this);
    Worker* locked = &worker();
    if (rarely(!locked->lock_biased()) && (locked = lock_for_poll()) == nullptr) return 0;
    Worker& own = *locked;
    finish_purges();
    const bool busy = fill(own, wanted);
    std::uint32_t ready = std::min(size(), wanted);
    if (ready == 0) {
        own.unlock();
        Poller::count_poll(busy || Poller::help_another(own));
        return 0;
    }
    if (rarely(own.hooks != nullptr)) ready = inspect(ready);
    const std::uint32_t head = head_.load(std::memory_order_relaxed);
    std::uint32_t count = 0;
    for (; count != ready; ++count) {
        const Completion& entry = at(head + count);
        if (rarely(entry.origin.held != 0) && !deliver_payload(head + count)) {
            if (count == 0) return drop_orphan(own);
            break;
        }
        take(count, entry);
    }
    head_.store(head + count, std::memory_order_relaxed);
    if (rarely(ring_ != nullptr)) ring_->set_consumed(head + count);
    own.unlock();
    Poller::count_poll(count != 0 || busy);
    return static_cast<int>(count);
}

int CqContext::drop_orphan(Worker& own) noexcept {
    const Routine routine;  // A program may drain the queue, and expect these.
    explain("cq {:#x}: a completion is for qp {:#x}, which has been destroyed. On EFA, poll its completions first",
            number_, at(head_).wc.qp_num);
    ++head_;
    own.unlock();
    return -EINVAL;
}

[[gnu::flatten]] int CqContext::poll(int wanted, ibv_wc* results) noexcept {
    return poll_with(static_cast<std::uint32_t>(std::max(wanted, 0)),
                     [this, results](std::uint32_t i, const Completion& entry) {
                         entry.release_slots();
                         if (rarely(entry.wc.status != IBV_WC_SUCCESS)) return give_failure(entry.wc, results[i]);
                         results[i] = entry.wc;
                     });
}

[[gnu::flatten]] int CqContext::poll_one(Completion& result) noexcept {
    leave_polled();
    return poll_with(1, [this, &result](std::uint32_t, const Completion& entry) {
        if (caps_.frees_slots_late) {
            polled_ = entry.origin;
            holds_polled_ = true;
        } else {
            entry.release_slots();
        }
        result = entry;
        if (rarely(entry.wc.status != IBV_WC_SUCCESS)) give_failure(entry.wc, result.wc = {});
    });
}

void CqContext::lock_and_release_polled() noexcept {
    const Guard guard(lock_worker(), std::adopt_lock);
    release_polled();
}

// As ConnectX's library does, it leaves the undefined fields as they were.
void CqContext::give_failure(const ibv_wc& failure, ibv_wc& result) const noexcept {
    if (caps_.describes_failed_work) {
        result = failure;
        return;
    }
    result.wr_id = failure.wr_id;
    result.status = failure.status;
    result.vendor_err = failure.vendor_err;
    result.qp_num = failure.qp_num;
    result.wc_flags = 0;
    // What the stack held may be negative, which a binding that converts every field cannot take for an enumerator.
    std::uint32_t opcode = 0;
    std::memcpy(&opcode, &result.opcode, sizeof opcode);
    opcode &= UINT8_MAX;
    std::memcpy(&result.opcode, &opcode, sizeof opcode);
    if (Hooks* hooks = worker().hooks) hooks->on_failure_polled(result);
}

// Gives how many of them this poll takes.
std::uint32_t CqContext::inspect(std::uint32_t ready) noexcept {
    Hooks& hooks = *worker().hooks;
    const std::uint32_t head = head_;
    // What an event has announced must be found. Arming announces whatever is hidden.
    const auto lies_ahead = [&](std::uint32_t end) { return end - head - 1 < size(); };
    if (!is_exported() && size() * 2 <= capacity_ && !lies_ahead(announced_end_) && !lies_ahead(urgent_end_))
        ready = std::min(ready, hooks.visible(*this, head, size()));
    for (std::uint32_t i = 0; i < ready && at(head + i).origin.held != Origin::orphaned; ++i)
        hooks.on_polled(at(head + i));
    return ready;
}

void CqContext::announce(bool solicited) noexcept {
    Completion& entry = at(tail_ - 1);
    if (timestamps_) entry.timestamp_ns = now_ns();
    if (!is_exported() && armed_ == Armed::no) return;
    entry.origin.solicited = solicited;
    has_urgent_news_ |= solicited || entry.wc.status != IBV_WC_SUCCESS;
    // The program sees a ring or an event without the lock, and may exit at once. So they tell it of a receive only
    // when the link has acknowledged the message.
    if (linked() || (entry.is_receive() && entry.wc.status == IBV_WC_SUCCESS)) {
        worker().unannounced.push_back(*this);
    } else {
        show();
    }
}

void CqContext::show() noexcept {
    if (is_exported()) {
        static const HeldPayload none{};
        // A queue that ignores an overrun may have lost some already.
        for (shown_end_ = tail_ - std::min(tail_ - shown_end_, mask_ + 1); shown_end_ != tail_; ++shown_end_)
            ring_->write(shown_end_, at(shown_end_), payload_room() != 0 ? payload(shown_end_) : none,
                         at(shown_end_).origin.solicited);
        wake_waiters();
    }
    if (const bool urgent = std::exchange(has_urgent_news_, false); armed_ != Armed::no) notify(urgent);
}

bool CqContext::has_reached(std::uint32_t index, Sender& sender) noexcept {
    if (((shown_end_ - 1 - index) & low_24_bits) <= low_24_bits / 2) return true;
    waiters_.push_back(sender);
    return false;
}

void CqContext::wake_waiters() noexcept {
    while (Sender* sender = waiters_.pop_front()) worker().run_later(*sender);
}

void CqContext::stop_using_ring() noexcept {
    if (!is_exported()) return;
    core().queues.exported_cqs.erase(number_);
    wake_waiters();
    ring_->close();
}

void CqContext::use_ring(CompletionSink& ring) {
    core().queues.exported_cqs.emplace(number_, this);
    finish_purges();
    ring_ = &ring;
    ring.set_consumed(head_);
    for (std::uint32_t index = head_; index != tail_; ++index) {
        if (!timestamps_) at(index).timestamp_ns = now_ns();
        ring.write(index, at(index), payload(index), false);
    }
    shown_end_ = tail_;
    timestamps_ = serves_doorbells_ = true;
}

void CqContext::arm(bool solicited_only) noexcept {
    if (!has_events_) return;
    const Guard guard(lock_worker(), std::adopt_lock);
    finish_purges();
    // ConnectX also announces what came since the last event and has not been polled. The specification does not ask
    // for that, but UCX arms and sleeps without polling again.
    arm_from(announced_end_ - head_ <= size() ? announced_end_ : head_.load(), solicited_only);
}

void CqContext::arm_through_ring(std::uint32_t first_unseen, std::uint32_t mask, bool solicited_only) noexcept {
    if (has_events_) arm_from(tail_ - ((tail_ - first_unseen) & mask), solicited_only);
}

void CqContext::arm_from(std::uint32_t first_unheard, bool solicited_only) noexcept {
    const bool was_armed = armed_ != Armed::no;
    armed_ = solicited_only && armed_ != Armed::any ? Armed::solicited : Armed::any;
    if (!was_armed) {
        on_armed(true);
        worker().add_sleeper();
    }
    if (armed_ != Armed::no && first_unheard != tail_) notify(urgent_end_ - first_unheard - 1 < tail_ - first_unheard);
}

void CqContext::on_moved(Worker& from) noexcept {
    if (armed_ == Armed::no) return;
    from.remove_sleeper();
    worker().add_sleeper();
}

void CqContext::disarm() noexcept {
    if (std::exchange(armed_, Armed::no) == Armed::no) return;
    on_armed(false);
    worker().remove_sleeper();
}

void CqContext::notify(bool urgent) noexcept {
    if (armed_ == Armed::solicited && !urgent) return;
    if (!raise_completion_event())
        return warn("out of memory: a completion event is put off until the next completion");
    announced_end_ = tail_;
    disarm();
}

}  // namespace anyverbs::nic
