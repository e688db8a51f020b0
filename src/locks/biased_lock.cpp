#include "locks/biased_lock.hpp"

#include <linux/futex.h>
#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>
#include <new>
#include <utility>
#include <chrono>

namespace anyverbs::locks {
namespace {

// Ending a favour costs about as much as 500 turns through the mutex.
constexpr std::uint32_t turns_to_earn_favour = 1024;
constexpr int spins_before_sleeping = 40;

std::atomic<bool> favours_enabled{false};
std::atomic<bool> favours_forbidden{false};

bool membarrier(int command) noexcept { return syscall(SYS_membarrier, command, 0, 0) == 0; }

void sleep_ns(long duration) noexcept {
    const timespec time{0, duration};
    syscall(SYS_nanosleep, &time, nullptr);
}

void spin_pause() noexcept {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

void BiasedLock::enable_favours() noexcept {
    favours_enabled = !favours_forbidden && membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
}

void BiasedLock::forbid_favours() noexcept { favours_forbidden = true; }

BiasedLock::~BiasedLock() {
    for (Seat* seat = first_seat_.next; seat != nullptr;) delete std::exchange(seat, seat->next.load());
}

void BiasedLock::lock_mutex() noexcept {
    if (impatient_.load(std::memory_order_relaxed) != 0) sleep_ns(100'000);
    if (!mutex_.try_lock()) {
        waiting_.fetch_add(1, std::memory_order_relaxed);
        bool locked = false;
        for (int spin = 0; spin < spins_before_sleeping && !locked; ++spin) {
            spin_pause();
            locked = mutex_.try_lock();
        }
        // A mutex goes to whoever is running, so a thread that keeps taking it could starve one that sleeps.
        if (!locked && !mutex_.try_lock_until(std::chrono::system_clock::now() + std::chrono::milliseconds(1))) {
            impatient_.fetch_add(1, std::memory_order_relaxed);
            mutex_.lock();
            impatient_.fetch_sub(1, std::memory_order_relaxed);
        }
        waiting_.fetch_sub(1, std::memory_order_relaxed);
    }
    end_favour();
}

bool BiasedLock::try_lock_mutex() noexcept {
    return waiting_.load(std::memory_order_relaxed) == 0 && impatient_.load(std::memory_order_relaxed) == 0 &&
           mutex_.try_lock() && end_favour();
}

bool BiasedLock::try_lock_for(int pauses, long pause_ns) noexcept {
    if (enter_as_favourite()) return true;
    impatient_.fetch_add(1, std::memory_order_relaxed);
    bool locked = mutex_.try_lock();
    for (int spin = 0; !locked && pauses != 0; locked = mutex_.try_lock()) {
        if (++spin < spins_before_sleeping) {
            spin_pause();
        } else {
            sleep_ns(pause_ns);
            --pauses;
        }
    }
    impatient_.fetch_sub(1, std::memory_order_relaxed);
    return locked && end_favour(pauses, pause_ns);
}

// With the mutex. Unless `pauses` is negative it may give up, and then releases the mutex.
bool BiasedLock::end_favour(int pauses, long pause_ns) noexcept {
    mutex_holder_.store(__builtin_thread_pointer(), std::memory_order_relaxed);
    if (Seat* seat = favourite_.load(std::memory_order_relaxed)) {
        favourite_.store(nullptr);
        if (!membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
            // A seccomp filter came after enable_favours(). This is far longer than any store stays buffered.
            favours_enabled = false;
            sleep_ns(10'000'000);
        }
        const timespec pause{0, pause_ns};
        // Pairs with the release in leave().
        for (; seat->occupied.load(std::memory_order_acquire) != 0; pauses -= pauses > 0 ? 1 : 0) {
            if (pauses == 0) {
                favourite_.store(seat);
                mutex_holder_.store(nullptr, std::memory_order_relaxed);
                mutex_.unlock();
                return false;
            }
            syscall(SYS_futex, &seat->occupied, FUTEX_WAIT_PRIVATE, 1, pauses > 0 ? &pause : nullptr);
        }
    }
    held_from_.store(nullptr, std::memory_order_relaxed);
    return true;
}

void BiasedLock::unlock_for_all() noexcept {
    if (unlock_as_favourite()) lock_mutex();
    unlock_mutex();
}

void BiasedLock::wake_successor(Seat& seat) noexcept { syscall(SYS_futex, &seat.occupied, FUTEX_WAKE_PRIVATE, 1); }

void BiasedLock::unlock_mutex() noexcept {
    const void* thread = __builtin_thread_pointer();
    streak_ = thread == last_thread_ ? streak_ + 1 : 0;
    last_thread_ = thread;
    if (streak_ == turns_to_earn_favour) [[unlikely]] {
        streak_ = 0;
        // Pairs with the acquire in enter_as_favourite().
        if (favours_enabled && allows_favour_) favourite_.store(seat_of(thread), std::memory_order_release);
    }
    mutex_holder_.store(nullptr, std::memory_order_relaxed);
    mutex_.unlock();
}

// With the mutex. Null if there is no memory. A new thread usually has the pointer of one that has ended, and its seat.
BiasedLock::Seat* BiasedLock::seat_of(const void* thread) noexcept {
    if (first_seat_.thread == nullptr) first_seat_.thread = thread;
    Seat* seat = &first_seat_;
    for (; seat != nullptr && seat->thread != thread; seat = seat->next) {
        if (seat->next == nullptr) seat->next = new (std::nothrow) Seat{thread};
    }
    return seat;
}

bool BiasedLock::is_held_by_caller() const noexcept {
    const void* thread = __builtin_thread_pointer();
    // Only an occupied seat's thread is read, which has been settled since before it was first occupied.
    for (const Seat* seat = &first_seat_; seat != nullptr; seat = seat->next) {
        if (seat->occupied != 0 && seat->thread == thread) return true;
    }
    return mutex_holder_.load(std::memory_order_relaxed) == thread;
}

void BiasedLock::forget_other_threads() noexcept {
    const bool held = is_held_by_caller();
    if (mutex_holder_.exchange(nullptr) == __builtin_thread_pointer()) mutex_.unlock();
    new (&mutex_) std::timed_mutex;
    favourite_ = held_from_ = nullptr;
    waiting_ = impatient_ = 0;
    for (Seat* seat = &first_seat_; seat != nullptr; seat = seat->next) seat->occupied = 0;
    if (held) lock_mutex();
}

}  // namespace anyverbs::locks
