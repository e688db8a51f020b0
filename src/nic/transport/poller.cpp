#include "nic/transport/poller.hpp"

#include <sched.h>

#include <algorithm>

#include "nic/transport/core.hpp"

namespace anyverbs::nic {

namespace {

constexpr std::uint32_t idle_polls_on_shared_core = 2;
constexpr std::uint64_t yield_to_nobody_ns = 3'000;

}  // namespace

// With more polling processes than cores, the one that we are waiting for may be waiting for this core.
void Poller::offer_core(const WorkerUser& polled) noexcept {
    const std::uint64_t before = now_ns();
    sched_yield();
    const bool taken = now_ns() - before > yield_to_nobody_ns;
    const std::uint32_t allowed = state.idle_polls_allowed;
    state.idle_polls_allowed =
        taken ? std::max(allowed / 4, idle_polls_on_shared_core) : std::min(allowed * 2, idle_polls_on_own_core);
    state.idle_polls = 0;
    if (!taken) polled.core().host.keep_thread_running();
}

bool Poller::help(Worker& own) noexcept {
    const Workers& workers = own.core.workers;
    const std::uint32_t count = workers.count();
    for (std::uint32_t tries = 0; tries < count; ++tries) {
        Worker& other = workers[state.helped % count];
        if (&other == &own || !other.was_last_used_by_caller()) {
            ++state.helped;
            continue;
        }
        bool busy = false;
        if (other.try_lock()) {
            other.note_poll();
            busy = other.progress(PollMode::quick);
            other.unlock();
        }
        state.helped += busy ? 0 : 1;
        return busy;
    }
    return false;
}

}  // namespace anyverbs::nic
