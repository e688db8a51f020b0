#include "nic/assembly/doorbell_watch.hpp"

#include <sched.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace anyverbs::nic {
namespace {

constexpr std::uint64_t awake_ns = 1'000'000;  // After work.
constexpr std::uint64_t listening_ns = 2'000;
constexpr std::uint64_t one_spin_ns = 10'000;
constexpr std::uint64_t lost_core_ns = 15'000;
constexpr std::uint64_t first_penalty_ns = 100'000;
constexpr std::uint64_t longest_penalty_ns = 500'000'000;
constexpr std::uint64_t finest_period_ns = 10'000;  // Every period is this times a power of two.
constexpr std::uint64_t longest_period_ns = 6'000'000;
constexpr std::uint64_t period_for_each_doorbell_ns = 1'500;  // Keeps looking at thousands to a small share of a core.

// The longest that is not over `most_ns`, if there is one.
std::uint64_t period_within(std::uint64_t most_ns) noexcept {
    return finest_period_ns * std::bit_floor(std::max<std::uint64_t>(most_ns / finest_period_ns, 1));
}

}  // namespace

bool DoorbellWatch::keeps_awake(Turn turn) noexcept {
    if (doorbells_.count() == 0) return false;
    const std::uint64_t now = now_ns();
    if (turn != Turn::idle) last_work_ns_ = now;
    if (now - last_work_ns_ >= awake_ns) return false;
    is_resting_next_ = turn != Turn::streaming && !may_spin(now) && now >= listen_until_ns_;
    return true;
}

bool DoorbellWatch::wait(int timeout_ms) noexcept {
    if (std::exchange(is_resting_next_, false)) return nap_until_tick(now_ns(), shortest_period_ns());
    if (timeout_ms == 0 || doorbells_.count() == 0) return reactor_.wait(timeout_ms);
    std::uint64_t now = now_ns();
    for (const std::uint64_t end = now + timeout_ms * 1'000'000ULL; now < end; now = now_ns()) {
        if (doorbells_.any_rung()) return true;
        const std::uint64_t longest = longest_period_ns + doorbells_.count() * period_for_each_doorbell_ns;
        const std::uint64_t period =
            std::max(period_within(std::min((now - last_work_ns_) / 8, longest)), shortest_period_ns());
        if (period > end - now ? reactor_.nap(end - now) : nap_until_tick(now, period)) return true;
    }
    return doorbells_.any_rung();
}

// A tick costs about as much of the core as it is late. A thread that takes half of a shared core is made to wait for
// whole time slices.
std::uint64_t DoorbellWatch::shortest_period_ns() const noexcept {
    constexpr std::uint64_t coarsest_ns = 200'000;
    return period_within(std::min(3 * lateness_ns_, coarsest_ns));
}

bool DoorbellWatch::nap_until_tick(std::uint64_t now, std::uint64_t period_ns) noexcept {
    constexpr std::uint64_t step_ns = 250;
    const std::uint64_t tick = (now / period_ns + 1) * period_ns;
    if (reactor_.nap(tick - now)) return true;
    now = now_ns();
    lateness_ns_ = now > tick + lateness_ns_ ? lateness_ns_ + step_ns : lateness_ns_ - std::min(lateness_ns_, step_ns);
    listen_until_ns_ = now + listening_ns;
    return false;
}

// A program that polls a raw ring never yields. On its core, spinning would keep it from the doorbell that we wait for.
bool DoorbellWatch::may_spin(std::uint64_t now) noexcept {
    if (now < no_spinning_until_ns_) return false;
    if (now < next_yield_ns_) return true;
    sched_yield();
    const std::uint64_t after = now_ns();
    next_yield_ns_ = after + one_spin_ns;
    if (after - now <= lost_core_ns) {
        penalty_ns_ -= penalty_ns_ / 16;
        return true;
    }
    penalty_ns_ = std::clamp(std::max(penalty_ns_ * 2, (after - now) * 8), first_penalty_ns, longest_penalty_ns);
    no_spinning_until_ns_ = after + penalty_ns_;
    return false;
}

}  // namespace anyverbs::nic
