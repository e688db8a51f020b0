// What lets a forked child close all that it inherits, although the parent's other threads stopped wherever they were.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

namespace anyverbs::detail {

// How many forks lie between the first process and this one. It changes only in a new child, which has one thread.
inline unsigned forks = 0;

class Origin {
public:
    // Whether it was made before a fork, and this is the child.
    [[nodiscard]] bool is_inherited() const noexcept { return forks_ != forks; }

private:
    unsigned forks_ = forks;
};

[[noreturn]] void fail_inherited(const char* name);

// A mutex that is free in a forked child, whoever held it.
class Mutex {
public:
    constexpr Mutex() noexcept : forks_(std::is_constant_evaluated() ? 0 : forks) {}

    void lock() noexcept {
        if (!try_lock()) [[unlikely]]
            wait();
    }
    bool try_lock() noexcept {
        settle();
        return mutex_.try_lock();
    }
    void unlock() noexcept { mutex_.unlock(); }

    // Whether it was held at a fork, so that what it guards may be half changed.
    [[nodiscard]] bool is_torn() noexcept {
        settle();
        return torn_;
    }
    // The same, once, for a holder that then starts afresh.
    bool mend() noexcept { return std::exchange(torn_, false); }

private:
    void settle() noexcept {
        // Pairs with the release in adopt().
        if (forks_.load(std::memory_order_acquire) != forks) [[unlikely]]
            adopt();
    }
    void adopt() noexcept;
    void wait() noexcept;

    std::mutex mutex_;
    std::atomic<unsigned> forks_;
    bool torn_ = false;
};

// Replaces a value that may be half changed with a new one, and never looks at the old.
template <class T>
void abandon(T& value) {
    std::construct_at(&value);
}

// For an object whose `mutex` guards all of it. If that is torn, the object is never destroyed.
template <class T, class... Arguments>
std::shared_ptr<T> make_guarded(Arguments&&... arguments) {
    return {new T(std::forward<Arguments>(arguments)...), [](T* object) {
                if (!object->mutex.is_torn()) delete object;
            }};
}

}  // namespace anyverbs::detail
