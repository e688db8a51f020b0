#include "api/forks.hpp"

#include <pthread.h>

#include "api/failure.hpp"
#include "api/waiting.hpp"

namespace anyverbs::detail {
namespace {

std::mutex adopting;

[[gnu::constructor]] void count_forks() noexcept {
    pthread_atfork(nullptr, nullptr, [] {
        ++forks;
        abandon(adopting);
    });
}

}  // namespace

void fail_inherited(const char* name) {
    fail(name, EBADF, "it stayed with the parent process at fork. Make a new one, or fork before opening a device");
}

void Mutex::adopt() noexcept {
    const std::lock_guard guard(adopting);
    if (forks_ == forks) return;
    if (mutex_.try_lock()) {
        mutex_.unlock();
    } else {
        torn_ = true;
        abandon(mutex_);
    }
    forks_.store(forks, std::memory_order_release);
}

// The holder may be waiting for a peer.
void Mutex::wait() noexcept {
    before_waiting();
    mutex_.lock();
}

}  // namespace anyverbs::detail
