#include "locks/biased_lock.hpp"

#include <linux/futex.h>
#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <ctime>
#include <new>
#include <utility>

namespace anyverbs::locks {
namespace {

// Revoking a bias costs about as much as 500 turns through the mutex.
constexpr std::uint32_t turns_to_earn_bias = 1024;
constexpr std::chrono::milliseconds longest_overtaken{1};
constexpr int spins_before_sleeping = 40;

std::atomic<bool> bias_enabled{false};
std::atomic<bool> bias_forbidden{false};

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

void BiasedLock::enable_bias() noexcept {
    bias_enabled = !bias_forbidden && membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
}

void BiasedLock::forbid_bias() noexcept { bias_forbidden = true; }

BiasedLock::~BiasedLock() {
    for (BiasSlot* slot = first_slot_.next; slot != nullptr;) delete std::exchange(slot, slot->next.load());
}

void BiasedLock::lock_mutex() noexcept {
    // A mutex goes to whoever is running, so a thread that keeps taking it could starve one that sleeps.
    const Clock::time_point since = waiting_since_.load(std::memory_order_relaxed);
    if (impatient_.load(std::memory_order_relaxed) != 0 ||
        (since != Clock::time_point{} && Clock::now() - since > longest_overtaken))
        sleep_ns(100'000);
    if (!mutex_.try_lock()) {
        waiting_.fetch_add(1, std::memory_order_relaxed);
        bool locked = false;
        for (int spin = 0; spin < spins_before_sleeping && !locked; ++spin) {
            spin_pause();
            locked = mutex_.try_lock();
        }
        if (!locked) {
            Clock::time_point nobody{};
            waiting_since_.compare_exchange_strong(nobody, Clock::now(), std::memory_order_relaxed);
            mutex_.lock();
        }
        const bool others_wait = waiting_.fetch_sub(1, std::memory_order_relaxed) != 1;
        waiting_since_.store(others_wait ? Clock::now() : Clock::time_point{}, std::memory_order_relaxed);
    }
    revoke_bias();
}

bool BiasedLock::try_lock_mutex() noexcept {
    return waiting_.load(std::memory_order_relaxed) == 0 && impatient_.load(std::memory_order_relaxed) == 0 &&
           mutex_.try_lock() && revoke_bias();
}

bool BiasedLock::try_lock_for(int pauses, long pause_ns) noexcept {
    if (enter_biased()) return true;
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
    return locked && revoke_bias(pauses, pause_ns);
}

// With the mutex. Unless `pauses` is negative it may give up, and then releases the mutex.
bool BiasedLock::revoke_bias(int pauses, long pause_ns) noexcept {
    mutex_holder_.store(__builtin_thread_pointer(), std::memory_order_relaxed);
    if (BiasSlot* slot = owner_.load(std::memory_order_relaxed)) {
        owner_.store(nullptr);
        if (!membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
            // A seccomp filter came after enable_bias(). This is far longer than any store stays buffered.
            bias_enabled = false;
            sleep_ns(10'000'000);
        }
        const timespec pause{0, pause_ns};
        // Pairs with the release in leave().
        for (; slot->occupied.load(std::memory_order_acquire) != 0; pauses -= pauses > 0 ? 1 : 0) {
            if (pauses == 0) {
                owner_.store(slot);
                mutex_holder_.store(nullptr, std::memory_order_relaxed);
                mutex_.unlock();
                return false;
            }
            syscall(SYS_futex, &slot->occupied, FUTEX_WAIT_PRIVATE, 1, pauses > 0 ? &pause : nullptr);
        }
    }
    held_from_.store(nullptr, std::memory_order_relaxed);
    return true;
}

void BiasedLock::unlock_for_all() noexcept {
    if (unlock_biased()) lock_mutex();
    unlock_unearned();
}

void BiasedLock::unlock_unearned() noexcept {
    if (unlock_biased()) return;
    streak_ = 0;
    unlock_mutex();
}

void BiasedLock::wake_successor(BiasSlot& slot) noexcept { syscall(SYS_futex, &slot.occupied, FUTEX_WAKE_PRIVATE, 1); }

void BiasedLock::unlock_mutex() noexcept {
    const void* thread = __builtin_thread_pointer();
    streak_ = thread == last_thread_ ? streak_ + 1 : 0;
    last_thread_ = thread;
    if (streak_ == turns_to_earn_bias) [[unlikely]] {
        streak_ = 0;
        // Pairs with the acquire in enter_biased().
        if (bias_enabled && allows_bias_) owner_.store(slot_of(thread), std::memory_order_release);
    }
    mutex_holder_.store(nullptr, std::memory_order_relaxed);
    mutex_.unlock();
}

// With the mutex. Null if there is no memory. A new thread usually has the pointer of one that has ended, and its slot.
BiasedLock::BiasSlot* BiasedLock::slot_of(const void* thread) noexcept {
    if (first_slot_.thread == nullptr) first_slot_.thread = thread;
    BiasSlot* slot = &first_slot_;
    for (; slot != nullptr && slot->thread != thread; slot = slot->next) {
        if (slot->next == nullptr) slot->next = new (std::nothrow) BiasSlot{thread};
    }
    return slot;
}

bool BiasedLock::is_held_by_caller() const noexcept {
    const void* thread = __builtin_thread_pointer();
    for (const BiasSlot* slot = &first_slot_; slot != nullptr; slot = slot->next) {
        if (slot->occupied != 0 && slot->thread == thread) return true;
    }
    return mutex_holder_.load(std::memory_order_relaxed) == thread;
}

void BiasedLock::forget_other_threads() noexcept {
    const bool held = is_held_by_caller();
    if (mutex_holder_.exchange(nullptr) == __builtin_thread_pointer()) mutex_.unlock();
    new (&mutex_) std::mutex;
    owner_ = held_from_ = nullptr;
    waiting_ = impatient_ = 0;
    waiting_since_ = Clock::time_point{};
    for (BiasSlot* slot = &first_slot_; slot != nullptr; slot = slot->next) slot->occupied = 0;
    if (held) lock_mutex();
}

}  // namespace anyverbs::locks
