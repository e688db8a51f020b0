#include "nic/assembly/doorbell_watch.hpp"

#include <sched.h>

#include <algorithm>
#include <utility>

namespace anyverbs::nic {
namespace {

constexpr std::uint64_t spinning_ns = 1'000'000;
constexpr std::uint64_t one_spin_ns = 10'000;
constexpr std::uint64_t lost_core_ns = 15'000;
constexpr std::uint64_t first_penalty_ns = 100'000;
constexpr std::uint64_t longest_penalty_ns = 500'000'000;
constexpr std::uint64_t shortest_nap_ns = 15'000;
constexpr std::uint64_t longest_nap_ns = 2'000'000;
constexpr std::uint64_t nap_for_each_doorbell_ns = 3'000;  // Keeps looking at thousands to a small share of a core.

}  // namespace

bool DoorbellWatch::wait(int timeout_ms) noexcept {
    if (timeout_ms == 0 || doorbells_.count() == 0) return reactor_.wait(timeout_ms);
    std::uint64_t now = now_ns();
    if (std::exchange(worked_, false)) last_work_ns_ = now;
    for (const std::uint64_t end = now + timeout_ms * 1'000'000ULL; now < end; now = now_ns()) {
        if (doorbells_.any_rung()) return true;
        const std::uint64_t idle = now - last_work_ns_;
        if (idle < spinning_ns && now >= no_spinning_until_ns_) {
            if (spin(now) || reactor_.wait(0)) return true;
            continue;
        }
        const std::uint64_t longest = longest_nap_ns + doorbells_.count() * nap_for_each_doorbell_ns;
        if (reactor_.nap(std::min(std::clamp(idle / 8, shortest_nap_ns, longest), end - now))) return true;
    }
    return doorbells_.any_rung();
}

// A program that polls a raw ring never yields. On its core, spinning would keep it from the doorbell that we wait for.
bool DoorbellWatch::spin(std::uint64_t start) noexcept {
    std::uint64_t now = start;
    for (; now - start < one_spin_ns; now = now_ns()) {
        if (doorbells_.any_rung()) return true;
    }
    sched_yield();
    now = now_ns();
    if (now - start > one_spin_ns + lost_core_ns) {
        penalty_ns_ = std::clamp(std::max(penalty_ns_ * 2, (now - start) * 8), first_penalty_ns, longest_penalty_ns);
        no_spinning_until_ns_ = now + penalty_ns_;
    } else {
        penalty_ns_ -= penalty_ns_ / 16;
    }
    return false;
}

}  // namespace anyverbs::nic
