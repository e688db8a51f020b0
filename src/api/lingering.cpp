#include "api/lingering.hpp"

#include <cstdlib>
#include <thread>
#include <vector>

#include "api/forks.hpp"
#include "api/waiting.hpp"

namespace anyverbs::detail {
namespace {

struct Roll : Origin {
    std::vector<std::pair<std::weak_ptr<Lingerer>, ExitStage>> entries;
    bool has_handler = false;
};

Mutex mutex;
Roll* roll = nullptr;  // Under `mutex`. It must outlast all statics.

void linger_on_roll(bool is_last) noexcept {
    std::vector<std::shared_ptr<Lingerer>> held;
    std::vector<Lingerer*> lingerers;
    {
        const std::lock_guard guard(mutex);
        if (roll == nullptr || roll->is_inherited()) return;
        for (const auto& [entry, stage] : roll->entries) {
            if (!is_last && stage == ExitStage::last) continue;
            if (Lingerer* open = held.emplace_back(entry.lock()).get()) lingerers.push_back(open);
        }
    }
    linger_on(lingerers);
}

[[gnu::destructor]] void linger_last() noexcept { linger_on_roll(true); }

}  // namespace

void linger_at_exit(std::weak_ptr<Lingerer> lingerer, ExitStage stage) {
    const std::lock_guard guard(mutex);
    if (roll == nullptr || roll->is_inherited()) roll = new Roll;
    if (stage == ExitStage::every && !roll->has_handler) {
        roll->has_handler = std::atexit([] { linger_on_roll(false); }) == 0;
    }
    auto& entries = roll->entries;
    if (entries.size() == entries.capacity()) {
        std::erase_if(entries, [](const auto& entry) { return entry.first.expired(); });
        entries.reserve(2 * entries.size());
    }
    entries.emplace_back(std::move(lingerer), stage);
}

void linger_on(std::span<Lingerer* const> lingerers) noexcept {
    const Clock::time_point start = Clock::now();
    for (Timeout waited = no_wait;; waited = Clock::now() - start) {
        bool settled = true;
        for (Lingerer* lingerer : lingerers) settled &= lingerer->has_settled(waited);
        if (settled) return;
        before_waiting();
        std::this_thread::sleep_for(std::min<Timeout>(waited / 8 + spin_time, std::chrono::milliseconds(1)));
    }
}

}  // namespace anyverbs::detail
