// A mutex that costs no atomic instruction while one thread keeps taking it.
//
// An atomic instruction waits for every earlier store, and on the data path those are stores to cache lines that
// another core is polling. So a thread that takes the lock many times in a row becomes its bias owner and enters with
// plain stores. Any other thread first revokes the bias, and pays for both sides' fences with membarrier(2).
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>

namespace anyverbs::locks {

class BiasedLock {
public:
    // Until this has been called, and where the kernel refuses, every BiasedLock is an ordinary mutex.
    static void enable_bias() noexcept;
    // For good, and before that: a race detector cannot see a bias owner's locking.
    static void forbid_bias() noexcept;

    BiasedLock() = default;
    ~BiasedLock();

    void lock() noexcept {
        if (!enter_biased()) [[unlikely]] {
            lock_mutex();
        }
    }
    // Gives way to threads that are waiting, so that a polling loop cannot starve them.
    bool try_lock() noexcept { return enter_biased() || try_lock_mutex(); }
    // Gives up after so many pauses, even if the holder is the bias owner. Other threads give way to it.
    bool try_lock_for(int pauses, long pause_ns) noexcept;
    void unlock() noexcept {
        if (BiasSlot* slot = held_from_.load(std::memory_order_relaxed)) [[likely]] {
            leave(*slot);
        } else {
            unlock_mutex();
        }
    }

    // The two halves of lock() and unlock() that a bias owner needs. False leaves the rest to the caller.
    bool lock_biased() noexcept { return enter_biased(); }
    // After lock_biased() has succeeded.
    void leave_biased() noexcept { leave(*held_from_.load(std::memory_order_relaxed)); }
    bool unlock_biased() noexcept {
        BiasSlot* slot = held_from_.load(std::memory_order_relaxed);
        if (slot == nullptr) [[unlikely]]
            return false;
        leave(*slot);
        return true;
    }
    // With the lock. While it is false, nobody becomes the bias owner. The present one stays until unlock_for_all().
    void allow_bias(bool allowed) noexcept { allows_bias_ = allowed; }
    void unlock_for_all() noexcept;
    // As unlock(), but this turn earns no bias, which could allocate.
    void unlock_unearned() noexcept;

    // For code that a signal handler may call. Entering again as the bias owner would succeed, and break the lock.
    [[nodiscard]] bool is_held_by_caller() const noexcept;

    // For the child of a fork, where no other thread exists: the lock is then held only if the caller held it.
    void forget_other_threads() noexcept;

private:
    using Clock = std::chrono::steady_clock;

    // A slot belongs to one thread for good: a former bias owner may still be about to store to its own.
    struct BiasSlot {
        std::atomic<const void*> thread{nullptr};
        std::atomic<std::uint32_t> occupied{0};
        std::atomic<BiasSlot*> next{nullptr};
    };

    bool enter_biased() noexcept {
        BiasSlot* slot = owner_.load(std::memory_order_acquire);  // Pairs with the release in unlock_mutex().
        if (__builtin_expect(slot == nullptr, 0) ||
            __builtin_expect(slot->thread.load(std::memory_order_relaxed) != __builtin_thread_pointer(), 0))
            return false;
        slot->occupied.store(1, std::memory_order_relaxed);
        // The membarrier in revoke_bias() makes this a full fence.
        std::atomic_signal_fence(std::memory_order_seq_cst);
        if (__builtin_expect(owner_.load(std::memory_order_acquire) == slot, 1)) {
            held_from_.store(slot, std::memory_order_relaxed);
            return true;
        }
        leave(*slot);
        return false;
    }
    void leave(BiasSlot& slot) noexcept {
        slot.occupied.store(0, std::memory_order_release);  // Pairs with the acquire in revoke_bias().
        std::atomic_signal_fence(std::memory_order_seq_cst);
        if (__builtin_expect(owner_.load(std::memory_order_relaxed) != &slot, 0)) wake_successor(slot);
    }

    [[gnu::noinline]] void lock_mutex() noexcept;
    [[gnu::noinline]] bool try_lock_mutex() noexcept;
    [[gnu::noinline]] void unlock_mutex() noexcept;
    bool revoke_bias(int pauses = -1, long pause_ns = 0) noexcept;
    BiasSlot* slot_of(const void* thread) noexcept;
    [[gnu::cold, gnu::noinline]] static void wake_successor(BiasSlot& slot) noexcept;

    std::atomic<BiasSlot*> owner_{nullptr};
    std::atomic<BiasSlot*> held_from_{nullptr};  // Null when the holder came through the mutex.
    BiasSlot first_slot_;                        // The others are allocated, and follow it.
    std::atomic<const void*> mutex_holder_{nullptr};
    std::mutex mutex_;
    std::atomic<std::uint32_t> waiting_{0};
    std::atomic<std::uint32_t> impatient_{0};  // Those in try_lock_for().
    std::atomic<Clock::time_point> waiting_since_{};
    std::uint32_t streak_ = 0;
    bool allows_bias_ = true;
    const void* last_thread_ = nullptr;
};

}  // namespace anyverbs::locks
