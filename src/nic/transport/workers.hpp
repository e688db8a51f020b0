// The workers of a process: which serves each queue, and how to stop them all.
//
// State that belongs to the whole process is read under the lock of any worker, and changed under those of all. Only
// the holder of the control lock may wait for a worker's lock while it holds another.
#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <cstdint>
#include <memory>

#include "nic/transport/worker.hpp"

namespace anyverbs::nic {

class Workers {
public:
    // Whether the queues need the first worker, which has the wire, raw packets, XRC, multicast, doorbells and hooks.
    enum class Need : std::uint8_t { any, own, first };

    explicit Workers(Core& core);

    // With or without a lock.
    [[nodiscard]] std::uint32_t count() const noexcept {
        return count_.load(std::memory_order_acquire);
    }  // Pairs with add().
    Worker& operator[](std::uint32_t index) const noexcept { return *all_[index]; }
    [[nodiscard]] Worker& first() const noexcept { return *all_[0]; }
    template <class Action>
    void for_each(Action action) const {
        for (std::uint32_t index = 0, end = count(); index != end; ++index) action(*all_[index]);
    }

    // The rest need all workers.
    // Gives the queues one lock, and a worker to each that has none: that of the first that has one, if any. Null
    // entries are left out.
    void place(std::initializer_list<WorkerUser*> queues, Need need);
    // For a queue that is about to have a doorbell.
    void place_with_doorbells(WorkerUser& queue);
    void release(WorkerUser& queue) noexcept;
    // For good. The control lock then is the first worker's.
    void join_control() noexcept;
    void join_all() noexcept;
    // In the child of a fork.
    void forget_other_threads() noexcept;

private:
    friend class Exclusive;

    Worker& choose(bool own);
    Worker& add();
    void bind(WorkerUser& queue, Worker& worker) noexcept;
    void join(Worker& one, Worker& other) noexcept;
    void regroup() noexcept;
    // Negative `pauses` wait for ever.
    bool lock_all(int pauses, long pause_ns) noexcept;
    void unlock_all() noexcept;
    // Null if it cannot be had.
    locks::BiasedLock* lock_control(int pauses, long pause_ns) const noexcept;
    [[nodiscard]] locks::BiasedLock& control_lock() const noexcept;
    [[nodiscard]] bool is_any_held() const noexcept;

    Core& core_;
    std::array<std::unique_ptr<Worker>, max_workers> all_;
    std::atomic<std::uint32_t> count_;
    // The control lock guards these.
    alignas(apart) std::uint32_t depth_ = 0;
    std::bitset<max_workers> locked_;
    bool stay_joined_ = false;
};

// Holds the control lock and every worker's. It may be nested.
class Exclusive {
public:
    // For a thread that holds the control lock, or none.
    explicit Exclusive(Core& core) noexcept;
    // For a thread that holds a worker's lock. If it fails, that thread must let go of its worker before it tries
    // again.
    Exclusive(Core& core, std::try_to_lock_t) noexcept;
    // Gives up at once if the caller holds any lock, and otherwise after so many pauses for one, unless that is
    // negative.
    Exclusive(Core& core, int pauses, long pause_ns) noexcept;
    Exclusive(const Exclusive&) = delete;
    Exclusive& operator=(const Exclusive&) = delete;
    ~Exclusive();

    explicit operator bool() const noexcept { return holds_all_; }

private:
    Core& core_;
    locks::BiasedLock* control_ = nullptr;  // Null if the caller had it already.
    bool holds_all_ = false;
};

}  // namespace anyverbs::nic
