// Completion queues and the channels that announce them.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstdint>

#include "nic/base/biased_lock.hpp"
#include "nic/base/event_queue.hpp"
#include "nic/objects/domains.hpp"
#include "nic/objects/object.hpp"

namespace anyverbs::nic {

class CompletionQueue;

class CompletionChannel : public Exposed<ibv_comp_channel, CompletionChannel>, public Object {
public:
    explicit CompletionChannel(Context& context);

    // Without the engine's lock. Null leaves the reason in errno.
    CompletionQueue* wait();
    void leave_parent() noexcept override { events.renew_after_fork(); }

    EventQueue<CompletionQueue*> events;
};

// As on hardware, a work queue gets its slots back only when a completion is polled.
struct SlotRelease {
    std::uint32_t* released;
    std::uint32_t count;
};

struct Completion {
    ibv_wc wc;
    SlotRelease slots;
    std::uint64_t timestamp_ns;
};

class CompletionQueue : public Exposed<ibv_cq_ex, CompletionQueue>, public Object {
public:
    CompletionQueue(Context& context, const ibv_cq_init_attr_ex& attributes);
    static CompletionQueue& from(const ibv_cq* cq) noexcept { return from(reinterpret_cast<const ibv_cq_ex*>(cq)); }
    using Exposed::from;
    [[nodiscard]] ibv_cq* verbs() noexcept { return ibv_cq_ex_to_cq(&handle); }

    [[nodiscard]] bool has_room() const noexcept { return size() < capacity_; }
    // False if the queue has overrun, which is fatal to the queue pair whose completion it was.
    template <class Fill>
    bool push(SlotRelease slots, bool solicited, Fill fill) noexcept {
        const std::uint32_t tail = tail_.load(std::memory_order_relaxed);
        if (!has_room() && !make_room()) [[unlikely]] {
            *slots.released += slots.count;
            return false;
        }
        Completion& entry = at(tail);
        entry.wc = {};
        fill(entry.wc);
        entry.slots = slots;
        if (rarely(timestamps_)) entry.timestamp_ns = now_ns();
        tail_.store(tail + 1, std::memory_order_relaxed);
        const bool urgent = solicited || entry.wc.status != IBV_WC_SUCCESS;
        if (rarely(urgent)) urgent_end_ = tail + 1;
        if (rarely(armed_ != Armed::no)) notify(urgent);
        return true;
    }

    // Removes the completions of a queue that is being reset or destroyed.
    template <class Predicate>
    void purge(Predicate matches) noexcept {
        std::uint32_t kept = head_;
        for (std::uint32_t index = head_; index != tail_; ++index) {
            if (const Completion& entry = at(index); matches(entry)) {
                // Positions after it move up with the entries.
                for (std::uint32_t* end : {&announced_end_, &urgent_end_})
                    *end -= *end - kept - 1 < tail_ - kept ? 1 : 0;
                *entry.slots.released += entry.slots.count;
            } else {
                at(kept++) = entry;
            }
        }
        tail_ = kept;
    }

    // These take the engine's lock themselves.
    int poll(int wanted, ibv_wc* results) noexcept;
    bool poll_into_current() noexcept;
    void arm(bool solicited_only) noexcept;
    void resize(int entries);

    // For the extended interface, which reads one completion field by field between start_poll and end_poll.
    BiasedLock reading;
    Completion current{};

private:
    enum class Armed : std::uint8_t { no, solicited, any };

    [[nodiscard]] Completion& at(std::uint32_t index) const noexcept {
        return reinterpret_cast<Completion*>(memory_.data())[index & mask_];
    }
    [[nodiscard]] std::uint32_t size() const noexcept {
        return tail_.load(std::memory_order_relaxed) - head_.load(std::memory_order_relaxed);
    }
    template <class Take>
    std::uint32_t poll_with(std::uint32_t wanted, Take take) noexcept;
    [[gnu::cold, gnu::noinline]] bool make_room() noexcept;
    [[gnu::noinline]] void notify(bool urgent) noexcept;
    void disarm() noexcept;
    void attach() override;
    void detach() noexcept override;

    // Changed under the engine's lock. Atomic only so that a poller who cannot have the lock may glance at them.
    std::atomic<std::uint32_t> head_{0};
    std::atomic<std::uint32_t> tail_{0};
    std::uint32_t capacity_;  // Zero after an overrun.
    std::uint32_t mask_;
    std::uint32_t announced_end_ = 0;  // The tail at the last event.
    std::uint32_t urgent_end_ = 0;     // The tail after the last solicited or failed completion.
    Armed armed_ = Armed::no;
    bool timestamps_;
    bool ignore_overrun_ = false;
    Use<CompletionChannel> channel_;
    Use<ProtectionDomain> parent_;
    QueueMemory memory_;
};

}  // namespace anyverbs::nic
