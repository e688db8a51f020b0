#include "nic/base/forks.hpp"

#include <pthread.h>

#include <array>
#include <cstdlib>

#include "nic/base/assert.hpp"

namespace anyverbs::nic {
namespace {

constinit std::mutex gate;
constinit std::array<ForkHandlers, 4> followers{};
constinit std::size_t count = 0;

[[gnu::constructor]] void register_at_load() noexcept {
    // An allocator may register at its first use. It must do so before us, since our handlers allocate.
    void* volatile block = std::malloc(1);
    std::free(block);
    pthread_atfork(
        [] {
            gate.lock();
            for (std::size_t i = count; i != 0; --i) followers[i - 1].before();
        },
        [] {
            for (std::size_t i = 0; i != count; ++i) followers[i].in_parent();
            gate.unlock();
        },
        [] {
            for (std::size_t i = 0; i != count; ++i) followers[i].in_child();
            gate.unlock();
        });
}

}  // namespace

std::unique_lock<std::mutex> hold_up_forks() { return std::unique_lock(gate); }

void follow_forks(const ForkHandlers& handlers) noexcept {
    ANYVERBS_ASSERT(count != followers.size());
    followers[count++] = handlers;
}

}  // namespace anyverbs::nic
