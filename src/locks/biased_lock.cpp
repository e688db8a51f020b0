#include "locks/biased_lock.hpp"

#include <linux/futex.h>
#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

namespace anyverbs::locks {
namespace {

// Ending a favour costs about as much as 500 turns through the mutex.
constexpr std::uint32_t turns_to_earn_favour = 1024;
constexpr int spins_before_sleeping = 40;

std::atomic<bool> favours_enabled{false};

bool membarrier(int command) noexcept { return syscall(SYS_membarrier, command, 0, 0) == 0; }

void spin_pause() noexcept {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

void BiasedLock::enable_favours() noexcept { favours_enabled = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED); }

void BiasedLock::lock_mutex() noexcept {
    if (!mutex_.try_lock()) {
        waiting_.fetch_add(1, std::memory_order_relaxed);
        bool locked = false;
        for (int spin = 0; spin < spins_before_sleeping && !locked; ++spin) {
            spin_pause();
            locked = mutex_.try_lock();
        }
        if (!locked) mutex_.lock();
        waiting_.fetch_sub(1, std::memory_order_relaxed);
    }
    end_favour();
}

bool BiasedLock::try_lock_mutex() noexcept {
    if (waiting_.load(std::memory_order_relaxed) != 0 || !mutex_.try_lock()) return false;
    end_favour();
    return true;
}

void BiasedLock::end_favour() noexcept {
    if (Seat* seat = favourite_.load(std::memory_order_relaxed)) {
        favourite_.store(nullptr);
        if (!membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
            // A seccomp filter came after enable_favours(). This is far longer than any store stays buffered.
            favours_enabled = false;
            const timespec time{0, 10'000'000};
            syscall(SYS_nanosleep, &time, nullptr);
        }
        // Pairs with the release in leave().
        while (seat->occupied.load(std::memory_order_acquire) != 0) {
            syscall(SYS_futex, &seat->occupied, FUTEX_WAIT_PRIVATE, 1, nullptr);
        }
    }
    held_from_ = nullptr;
}

void BiasedLock::wake_successor(Seat& seat) noexcept { syscall(SYS_futex, &seat.occupied, FUTEX_WAKE_PRIVATE, 1); }

void BiasedLock::unlock_mutex() noexcept {
    const void* thread = __builtin_thread_pointer();
    streak_ = thread == last_thread_ ? streak_ + 1 : 0;
    last_thread_ = thread;
    if (streak_ == turns_to_earn_favour) [[unlikely]] {
        streak_ = 0;
        for (Seat& seat : seats_) {
            if (seat.thread == nullptr) seat.thread = thread;
            if (seat.thread != thread) continue;
            // Pairs with the acquire in enter_as_favourite().
            if (favours_enabled) favourite_.store(&seat, std::memory_order_release);
            break;
        }
    }
    mutex_.unlock();
}

void BiasedLock::unlock_after_fork() noexcept {
    favourite_ = nullptr;
    waiting_ = 0;
    for (Seat& seat : seats_) seat.occupied = 0;
    if (held_from_ == nullptr) {
        mutex_.unlock();
    } else {
        new (&mutex_) std::mutex;  // A thread of the parent may have held it, waiting for us to leave.
    }
}

}  // namespace anyverbs::locks
