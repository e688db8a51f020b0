// A mutex that costs no atomic instruction while one thread keeps taking it.
//
// An atomic instruction waits for every earlier store, and on the data path those are stores to cache lines that
// another core is polling. So a thread that takes the lock many times in a row becomes its favourite and enters with
// plain stores. Any other thread first ends the favour, and pays for both sides' fences with membarrier(2).
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace anyverbs::locks {

class BiasedLock {
public:
    // Until this has been called, and where the kernel refuses, every BiasedLock is an ordinary mutex.
    static void enable_favours() noexcept;
    // For good, and before that: a race detector cannot see a favourite's locking.
    static void forbid_favours() noexcept;

    BiasedLock() = default;
    ~BiasedLock();

    void lock() noexcept {
        if (!enter_as_favourite()) [[unlikely]] {
            lock_mutex();
        }
    }
    // Gives way to threads that are waiting, so that a polling loop cannot starve them.
    bool try_lock() noexcept { return enter_as_favourite() || try_lock_mutex(); }
    // Gives up after so many pauses, even if the holder is the favourite. Other threads give way to it.
    bool try_lock_for(int pauses, long pause_ns) noexcept;
    void unlock() noexcept {
        if (Seat* seat = held_from_.load(std::memory_order_relaxed)) [[likely]] {
            leave(*seat);
        } else {
            unlock_mutex();
        }
    }

    // Holds the lock for `action`, if the caller is the favourite. False if it is not, or if the action says so.
    template <class Action>
    bool if_favourite(Action action) noexcept {
        if (!enter_as_favourite()) [[unlikely]]
            return false;
        Seat& seat = *held_from_.load(std::memory_order_relaxed);
        const bool result = action();
        leave(seat);
        return result;
    }

    // The two halves of lock() and unlock() that a favourite needs. False leaves the rest to the caller.
    bool lock_as_favourite() noexcept { return enter_as_favourite(); }
    bool unlock_as_favourite() noexcept {
        Seat* seat = held_from_.load(std::memory_order_relaxed);
        if (seat == nullptr) [[unlikely]] return false;
        leave(*seat);
        return true;
    }
    // With the lock. While it is false, nobody becomes the favourite. The present one stays until unlock_for_all().
    void allow_favour(bool allowed) noexcept { allows_favour_ = allowed; }
    void unlock_for_all() noexcept;

    // For code that a signal handler may call. Entering again as the favourite would succeed, and break the lock.
    [[nodiscard]] bool is_held_by_caller() const noexcept;

    // For the child of a fork, where no other thread exists: the lock is then held only if the caller held it.
    void forget_other_threads() noexcept;

private:
    // A seat belongs to one thread for good: a former favourite may still be about to store to its own.
    struct Seat {
        const void* thread = nullptr;
        std::atomic<std::uint32_t> occupied{0};
        std::atomic<Seat*> next{nullptr};
    };

    bool enter_as_favourite() noexcept {
        Seat* seat = favourite_.load(std::memory_order_acquire);  // Pairs with the release in unlock_mutex().
        if (seat == nullptr || seat->thread != __builtin_thread_pointer()) [[unlikely]]
            return false;
        seat->occupied.store(1, std::memory_order_relaxed);
        std::atomic_signal_fence(std::memory_order_seq_cst);  // The membarrier in end_favour() makes this a full fence.
        if (favourite_.load(std::memory_order_acquire) == seat) [[likely]] {
            held_from_.store(seat, std::memory_order_relaxed);
            return true;
        }
        leave(*seat);
        return false;
    }
    void leave(Seat& seat) noexcept {
        seat.occupied.store(0, std::memory_order_release);  // Pairs with the acquire in end_favour().
        std::atomic_signal_fence(std::memory_order_seq_cst);
        if (favourite_.load(std::memory_order_relaxed) != &seat) [[unlikely]] {
            wake_successor(seat);
        }
    }

    [[gnu::noinline]] void lock_mutex() noexcept;
    [[gnu::noinline]] bool try_lock_mutex() noexcept;
    [[gnu::noinline]] void unlock_mutex() noexcept;
    bool end_favour(int pauses = -1, long pause_ns = 0) noexcept;
    Seat* seat_of(const void* thread) noexcept;
    [[gnu::cold, gnu::noinline]] static void wake_successor(Seat& seat) noexcept;

    std::atomic<Seat*> favourite_{nullptr};
    std::atomic<Seat*> held_from_{nullptr};  // Null when the holder came through the mutex.
    Seat first_seat_;                        // The others are allocated, and follow it.
    std::atomic<const void*> mutex_holder_{nullptr};
    std::timed_mutex mutex_;
    std::atomic<std::uint32_t> waiting_{0};
    std::atomic<std::uint32_t> impatient_{0};  // Those in try_lock_for(), and those that have waited long.
    std::uint32_t streak_ = 0;
    bool allows_favour_ = true;
    const void* last_thread_ = nullptr;
};

}  // namespace anyverbs::locks
