#include "nic/base/forks.hpp"

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdlib>

#include "nic/base/assert.hpp"

namespace anyverbs::nic {
namespace {

constinit std::mutex gate;
constinit std::array<ForkHandlers, 4> followers{};
constinit std::size_t count = 0;

// Handlers that were registered before ours run while their thread holds the gate, and may make a first call.
constinit std::atomic<pthread_t> forking_thread{};
constinit std::size_t prepared = 0;

void before_fork() {
    gate.lock();
    forking_thread = pthread_self();
    prepared = count;
    for (std::size_t i = prepared; i != 0; --i) followers[i - 1].before();
}

template <void (*ForkHandlers::*handler)()>
void after_fork() {
    for (std::size_t i = 0; i != prepared; ++i) (followers[i].*handler)();
    forking_thread = pthread_t{};
    gate.unlock();
}

[[gnu::constructor]] void register_at_load() noexcept {
    // An allocator may register at its first use. It must do so before us, since our handlers allocate.
    void* volatile block = std::malloc(1);
    std::free(block);
    pthread_atfork(before_fork, after_fork<&ForkHandlers::in_parent>, after_fork<&ForkHandlers::in_child>);
}

}  // namespace

std::unique_lock<std::mutex> hold_up_forks() {
    return forking_thread == pthread_self() ? std::unique_lock<std::mutex>() : std::unique_lock(gate);
}

void follow_forks(const ForkHandlers& handlers) noexcept {
    ANYVERBS_ASSERT(count != followers.size());
    followers[count++] = handlers;
}

}  // namespace anyverbs::nic
