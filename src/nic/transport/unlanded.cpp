#include "nic/transport/unlanded.hpp"

#include <algorithm>
#include <array>
#include <string_view>

namespace anyverbs::nic {
namespace {

// A requester that has not tried again for so long has given up.
constexpr std::uint64_t lifetime_ns = 60'000'000'000;

std::uint64_t digest_of(const void* bytes, std::size_t length) noexcept {
    return std::hash<std::string_view>()({static_cast<const char*>(bytes), length});
}

std::uint64_t digest_of(const Unlanded::Arrival& arrival) noexcept {
    const Request& request = arrival.request;
    const bool atomic = is_atomic(request.operation);
    const std::array<std::uint64_t, 10> facts{
        static_cast<std::uint64_t>(request.operation),
        request.destination,
        request.source,
        is_addressed(request.transport) ? 0 : request.psn,
        request.key,
        request.remote_address + request.offset,
        arrival.epoch,
        atomic ? request.atomic.compare_or_add : digest_of(arrival.bytes, request.length),
        atomic ? request.atomic.swap : 0,
        request.has(Request::masked) ? digest_of(&request.masks, sizeof request.masks) : 0};
    return digest_of(facts.data(), sizeof facts);
}

}  // namespace

bool Unlanded::keep(const Arrival& arrival, Effect effect) noexcept try {
    const std::lock_guard guard(mutex_);
    kept_.push_back({digest_of(arrival), effect, now_ns()});
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

std::optional<Unlanded::Effect> Unlanded::take(const Arrival& arrival) noexcept {
    const std::lock_guard guard(mutex_);
    std::erase_if(kept_, [](const Kept& kept) { return now_ns() - kept.since_ns > lifetime_ns; });
    if (kept_.empty()) return std::nullopt;
    const auto found = std::ranges::find(kept_, digest_of(arrival), &Kept::digest);
    if (found == kept_.end()) return std::nullopt;
    const Effect effect = found->effect;
    kept_.erase(found);
    return effect;
}

// No thread of the parent can have had the lock, since a fork holds all workers.
void Unlanded::after_fork_child() noexcept { kept_.clear(); }

}  // namespace anyverbs::nic
