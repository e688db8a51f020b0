// The entries of a completion queue.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/queues/completion.hpp"
#include "nic/queues/queue_memory.hpp"

namespace anyverbs::nic {

// A ring in a vendor's format, which the program reads itself. Entry n of it shows entry n of the queue.
class CompletionSink {
public:
    virtual ~CompletionSink() = default;
    virtual void write(std::uint32_t index, const Completion& completion, const HeldPayload& payload,
                       bool solicited) noexcept = 0;
    // How far the program has read. The index has 24 bits.
    [[nodiscard]] virtual std::uint32_t consumed() const noexcept = 0;
    virtual void set_consumed(std::uint32_t index) noexcept = 0;
    // Its queue is being destroyed.
    virtual void close() noexcept = 0;
};

class CompletionBuffer {
public:
    struct Storage {
        Storage(const QueueAllocator* allocator, std::uint32_t most, std::uint32_t payload_room);

        std::uint32_t capacity;
        QueueMemory entries;
        QueueMemory payloads;
    };

    // A vendor's ring is always longer than the capacity, which matters only when that is 1.
    static std::uint32_t places_for(std::uint32_t capacity) noexcept { return std::bit_ceil(std::max(capacity, 2U)); }

    [[nodiscard]] std::uint32_t number() const noexcept { return number_; }
    [[nodiscard]] bool is_full() const noexcept { return size() >= capacity_; }
    [[nodiscard]] bool has_room() const noexcept { return !is_full() || ignore_overrun_; }
    [[nodiscard]] std::uint32_t free_entries() const noexcept { return capacity_ - std::min(size(), capacity_); }
    // Without those that the program has read from an exported ring.
    [[nodiscard]] std::uint32_t unpolled() const noexcept {
        const std::uint32_t read = is_exported() ? (ring_->consumed() - head_) & low_24_bits : 0;
        return size() - (read <= size() ? read : 0);
    }
    // False if the queue has overrun, which is fatal to the queue pair whose completion it was.
    template <class Fill>
    bool push(std::uint32_t& released, std::uint32_t slots, bool solicited, Fill fill) noexcept {
        if (is_full() && !make_room()) [[unlikely]] {
            released += slots;
            return false;
        }
        const std::uint32_t tail = tail_.load(std::memory_order_relaxed);
        Completion& entry = at(tail);
        entry.wc = {};
        entry.origin = {&released, static_cast<std::uint16_t>(slots)};
        fill(entry.wc, entry.origin);
        count_entry(tail, solicited || entry.wc.status != IBV_WC_SUCCESS, solicited);
        return true;
    }
    // The same in two steps, for successes that there are free entries for: they are written from the tail on, and then
    // added.
    [[nodiscard]] std::uint32_t tail() const noexcept { return tail_.load(std::memory_order_relaxed); }
    [[nodiscard]] Completion& entry_at(std::uint32_t index) const noexcept { return at(index); }
    void add_written(std::uint32_t count, bool solicited) noexcept {
        if (!rarely(solicited) && !rarely(is_watched())) return tail_.store(tail() + count, std::memory_order_relaxed);
        for (; count != 0; --count) count_entry(tail(), solicited, solicited);
    }

    // Before their buffers leave the addresses that a poll would copy them to.
    void deliver_payloads() noexcept;

    // The longest payload that a completion can hold, and the place for that of the next one.
    [[nodiscard]] std::uint32_t payload_room() const noexcept { return payload_room_; }

    [[nodiscard]] HeldPayload& next_payload() noexcept {
        finish_purges();
        return payload(tail_.load(std::memory_order_relaxed));
    }

    // Removes the completions of a queue that is being reset or destroyed. An exported queue keeps them.
    void purge(const std::function<bool(const Completion&)>& matches) noexcept;
    // The same for a work queue that is being destroyed, but one later pass serves many. False if it has done nothing.
    bool purge_later(const std::uint32_t& released) noexcept;
    // Before anything looks at the entries.
    void finish_purges() noexcept {
        if (rarely(destroyed_ != nullptr)) purge_destroyed();
    }
    // Some devices keep those of a destroyed queue pair, and the poll that meets one fails.
    void orphan(std::uint32_t qpn) noexcept;
    [[nodiscard]] bool is_exported() const noexcept { return ring_ != nullptr; }
    [[nodiscard]] bool ignores_overrun() const noexcept { return ignore_overrun_; }

protected:
    enum class Armed : std::uint8_t { no, solicited, any };

    CompletionBuffer(const QueueAllocator* allocator, std::uint32_t capacity, std::uint32_t payload_room);
    ~CompletionBuffer() = default;

    virtual void announce(
        bool solicited) noexcept = 0;  // Of the newest entry, if the queue is armed or has timestamps.
    virtual void on_overrun(std::string_view cause) noexcept = 0;

    void release_polled() noexcept {
        if (std::uint32_t* released = std::exchange(polled_.released, nullptr)) *released += polled_.slots;
    }
    // Refuses unless the entries can move there.
    void check_room_in(const Storage& other) const;
    // Leaves the old memory in its place.
    void move_to(Storage& other) noexcept;
    // False for an orphan.
    [[gnu::noinline]] bool deliver_payload(std::uint32_t index) noexcept {
        const std::uint8_t length = at(index).origin.held;
        if (rarely(length == Origin::orphaned)) return false;
        if (rarely(!payload(index).deliver(length))) fail_delivery(index);
        return true;
    }

    [[nodiscard]] Completion& at(std::uint32_t index) const noexcept {
        return reinterpret_cast<Completion*>(storage_.entries.data())[index & mask_];
    }

    [[nodiscard]] HeldPayload& payload(std::uint32_t index) const noexcept {
        return reinterpret_cast<HeldPayload*>(storage_.payloads.data())[index & mask_];
    }

    [[nodiscard]] std::uint32_t size() const noexcept {
        return tail_.load(std::memory_order_relaxed) - head_.load(std::memory_order_relaxed);
    }

    // Changed under the worker's lock. Atomic only so that a poller who cannot have the lock may glance at them.
    std::atomic<std::uint32_t> head_{0};
    std::atomic<std::uint32_t> tail_{0};
    std::uint32_t capacity_;  // Zero after an overrun.
    std::uint32_t mask_;
    std::uint32_t announced_end_ = 0;  // The tail at the last event.
    std::uint32_t urgent_end_ = 0;     // The tail after the last solicited or failed completion.
    std::uint32_t inherited_end_ = 0;  // The tail at the fork, in a child.
    std::uint32_t number_ = 0;
    Armed armed_ = Armed::no;
    bool timestamps_ = false;
    bool ignore_overrun_ = false;
    Origin polled_{};                 // Of a completion that has been polled, and still holds its slots.
    CompletionSink* ring_ = nullptr;  // Null until the queue is exported.

private:
    [[nodiscard]] bool is_watched() const noexcept { return timestamps_ || armed_ != Armed::no; }
    void count_entry(std::uint32_t index, bool urgent, bool solicited) noexcept {
        tail_.store(index + 1, std::memory_order_relaxed);
        if (rarely(urgent)) urgent_end_ = index + 1;
        if (rarely(is_watched())) announce(solicited);
    }
    [[gnu::cold, gnu::noinline]] void purge_destroyed() noexcept;
    void mark_destroyed() noexcept;
    [[gnu::noinline]] bool make_room() noexcept;
    [[nodiscard, gnu::cold, gnu::noinline]] Line describe_overrun() const noexcept;
    [[gnu::cold, gnu::noinline]] void fail_delivery(std::uint32_t index) noexcept;

    std::uint32_t payload_room_;
    std::uint32_t slots_of_nobody_ = 0;
    // For each Origin::released that has gone, the tail at that time.
    using Destroyed = std::unordered_map<const std::uint32_t*, std::uint32_t>;
    std::unique_ptr<Destroyed> destroyed_;
    Storage storage_;
};

}  // namespace anyverbs::nic
