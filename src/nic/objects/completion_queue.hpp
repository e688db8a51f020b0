// Completion queues and the channels that announce them.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "nic/base/biased_lock.hpp"
#include "nic/base/event_queue.hpp"
#include "nic/mlx5/completion_ring.hpp"
#include "nic/mlx5/doorbells.hpp"
#include "nic/objects/completion.hpp"
#include "nic/objects/domains.hpp"
#include "nic/objects/object.hpp"
#include "nic/transport/request.hpp"

namespace anyverbs::nic {

class CompletionQueue;

class CompletionChannel : public Exposed<ibv_comp_channel, CompletionChannel>, public Object {
public:
    explicit CompletionChannel(Context& context);

    // Without the engine's lock. Null leaves the reason in errno.
    CompletionQueue* wait();
    void leave_parent() noexcept override { events.renew_after_fork(); }

    EventQueue<CompletionQueue*> events;
    std::uint32_t armed_queues = 0;
    // Until it is known that a queue may be armed behind our back, or that the program has been told.
    bool watches_waits = true;

private:
    [[gnu::cold]] void explain_endless_wait() noexcept;
};

// Its place on one of the engine's lists.
struct ListedQueue : ListLink<ListedQueue> {
    explicit ListedQueue(CompletionQueue& of) noexcept : queue(of) {}

    CompletionQueue& queue;
};

// For an mlx5 device.
struct EntryFormat {
    std::uint32_t size = 0;  // Zero for the default.
    bool padded = false;
};

class CompletionQueue : public Exposed<ibv_cq_ex, CompletionQueue>, public Object {
public:
    CompletionQueue(Context& context, const ibv_cq_init_attr_ex& attributes, EntryFormat format = {});
    static CompletionQueue& from(const ibv_cq* cq) noexcept { return from(reinterpret_cast<const ibv_cq_ex*>(cq)); }
    using Exposed::from;
    [[nodiscard]] ibv_cq* verbs() noexcept { return ibv_cq_ex_to_cq(&handle); }

    [[nodiscard]] bool has_room() const noexcept { return size() < capacity_ || ignore_overrun_; }
    // Without those that the program has read from an exported ring.
    [[nodiscard]] std::uint32_t unpolled() const noexcept {
        const std::uint32_t read = is_exported() ? (ring_->consumed() - head_) & low_24_bits : 0;
        return size() - (read <= size() ? read : 0);
    }
    // False if the queue has overrun, which is fatal to the queue pair whose completion it was.
    template <class Fill>
    bool push(std::uint32_t& released, std::uint32_t slots, bool solicited, Fill fill) noexcept {
        const std::uint32_t tail = tail_.load(std::memory_order_relaxed);
        if (size() >= capacity_ && !make_room()) [[unlikely]] {
            released += slots;
            return false;
        }
        Completion& entry = at(tail);
        entry.wc = {};
        entry.origin = {&released, static_cast<std::uint16_t>(slots)};
        fill(entry.wc, entry.origin);
        tail_.store(tail + 1, std::memory_order_relaxed);
        const bool urgent = solicited || entry.wc.status != IBV_WC_SUCCESS;
        if (rarely(urgent)) urgent_end_ = tail + 1;
        if (rarely(timestamps_ || armed_ != Armed::no)) announce(solicited);
        return true;
    }

    // Writes new completions to an exported ring, and raises any event that they call for.
    void show() noexcept;
    // Before their buffers leave the addresses that a poll would copy them to.
    void deliver_payloads() noexcept;

    // The longest payload that a completion can hold, and the place for that of the next one.
    [[nodiscard]] std::uint32_t payload_room() const noexcept { return payload_room_; }
    [[nodiscard]] std::uint32_t entry_size() const noexcept { return entry_size_; }
    [[nodiscard]] HeldPayload& next_payload() const noexcept { return payload(tail_.load(std::memory_order_relaxed)); }

    // Removes the completions of a queue that is being reset or destroyed. An exported queue keeps them.
    void purge(const std::function<bool(const Completion&)>& matches) noexcept;
    // EFA keeps those of a destroyed queue pair, and the poll that meets one fails.
    void orphan(std::uint32_t qpn) noexcept;
    [[nodiscard]] bool is_exported() const noexcept { return doorbell_ != nullptr; }
    [[nodiscard]] bool ignores_overrun() const noexcept { return ignore_overrun_; }
    // From now on, polling it does the work of any doorbell that has been rung.
    void serve_doorbells() noexcept { serves_doorbells_ = true; }

    // These take the engine's lock themselves. Polls give a count, or a negative errno.
    int poll(int wanted, ibv_wc* results) noexcept;
    int poll_into_current() noexcept;
    void arm(bool solicited_only) noexcept;
    void resize(int entries);
    void export_to(mlx5dv_cq& description);

    // For the extended interface, which reads one completion field by field between start_poll and end_poll.
    BiasedLock reading;
    Completion current{};
    VendorTable<CompletionQueue, 6> vendor{{}, this};

private:
    enum class Armed : std::uint8_t { no, solicited, any };

    [[nodiscard]] Completion& at(std::uint32_t index) const noexcept {
        return reinterpret_cast<Completion*>(memory_.data())[index & mask_];
    }
    [[nodiscard]] HeldPayload& payload(std::uint32_t index) const noexcept {
        return reinterpret_cast<HeldPayload*>(payloads_.data())[index & mask_];
    }
    [[nodiscard]] std::uint32_t size() const noexcept {
        return tail_.load(std::memory_order_relaxed) - head_.load(std::memory_order_relaxed);
    }
    template <class Take>
    int poll_with(std::uint32_t wanted, Take take) noexcept;
    [[gnu::noinline]] std::uint32_t inspect(std::uint32_t ready) noexcept;
    [[gnu::noinline]] bool make_room() noexcept;
    [[gnu::cold, gnu::noinline]] void explain_overrun() noexcept;
    [[gnu::noinline]] void announce(bool solicited) noexcept;  // Of the newest entry.
    bool deliver_payload(std::uint32_t index) noexcept;
    [[gnu::cold, gnu::noinline]] void fail_delivery(std::uint32_t index) noexcept;
    void arm_from(std::uint32_t first_unheard, bool solicited_only) noexcept;
    void on_doorbell(std::uint32_t named) noexcept;
    [[gnu::noinline]] void notify(bool urgent) noexcept;
    void disarm() noexcept;
    void leave_parent() noexcept override;
    void attach() override;
    void detach() noexcept override;
    [[nodiscard]] std::uint64_t bytes_to_lock() const noexcept override;

    // Changed under the engine's lock. Atomic only so that a poller who cannot have the lock may glance at them.
    std::atomic<std::uint32_t> head_{0};
    std::atomic<std::uint32_t> tail_{0};
    std::uint32_t capacity_;  // Zero after an overrun.
    std::uint32_t mask_;
    std::uint32_t announced_end_ = 0;  // The tail at the last event.
    std::uint32_t urgent_end_ = 0;     // The tail after the last solicited or failed completion.
    std::uint32_t shown_end_ = 0;      // The tail of the exported ring.
    std::uint32_t inherited_end_ = 0;  // The tail at the fork, in a child.
    Armed armed_ = Armed::no;
    bool timestamps_;
    bool ignore_overrun_ = false;
    bool serves_doorbells_ = false;
    std::uint32_t entry_size_;  // In ConnectX's format.
    std::uint32_t payload_room_;
    std::uint32_t slots_of_nobody_ = 0;
    bool has_urgent_news_ = false;
    ListedQueue unannounced_{*this};
    ListedQueue holding_payloads_{*this};
    Use<CompletionChannel> channel_;
    Use<ProtectionDomain> parent_;
    QueueMemory memory_;
    QueueMemory payloads_;
    std::unique_ptr<mlx5::CompletionRing> ring_;  // Made early if the program supplies its memory.
    std::unique_ptr<mlx5::Doorbell> doorbell_;    // Null until the queue is exported.
};

}  // namespace anyverbs::nic
