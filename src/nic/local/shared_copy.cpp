#include "nic/local/shared_copy.hpp"

#include <sched.h>

#include <algorithm>
#include <cerrno>

namespace anyverbs::nic::local {
namespace {

constexpr std::uint32_t unit = 32 * 1024;
constexpr std::uint32_t shortest_shared = 2 * unit - 8;  // The caller keeps the tail.
constexpr std::uint64_t patience_ns = 300'000;
constexpr std::uint32_t misses_forgiven = 2;
constexpr std::uint32_t longest_backoff = 64;

// Large claims first, for few system calls; small ones last, so that both finish together.
std::uint32_t claim_size(std::uint32_t units_left) noexcept { return (units_left + 2) / 3; }

struct Part {
    std::uint32_t offset;
    std::uint32_t length;
};

Part part_of(std::uint32_t length, std::uint32_t first, std::uint32_t units) noexcept {
    return {first * unit, std::min(units * unit, length - first * unit)};
}

}  // namespace

bool SharedCopy::worth_asking(std::uint32_t length) noexcept {
    if (length < shortest_shared || peer_.is_self() || !peer_.theirs().can_copy.load(std::memory_order_relaxed))
        return false;
    if (copies_to_skip_ == 0) return true;
    --copies_to_skip_;
    return false;
}

void SharedCopy::note_help(bool came) noexcept {
    // A helper that had to be woken often arrives only for the next copy.
    backoff_ = came ? 0 : std::min(backoff_ + 1 + backoff_ / 2, longest_backoff);
    copies_to_skip_ = backoff_ > misses_forgiven ? backoff_ : 0;
}

int SharedCopy::drive(std::uint32_t own_qpn, Direction direction, std::byte* own, std::uint64_t remote,
                      std::uint32_t length) noexcept {
    CopyJob& job = peer_.ours().job;
    const std::uint32_t units = (length + unit - 1) / unit;
    job.helped.store(0, std::memory_order_relaxed);
    job.help_failed.store(false, std::memory_order_relaxed);
    job.driver_cpu.store(sched_getcpu(), std::memory_order_relaxed);
    job.to_helper = direction == Direction::to_peer;
    job.length = length;
    job.driver_address = address_of(own);
    job.helper_address = remote;
    std::uint32_t unclaimed = units << 16;
    job.unclaimed.store(unclaimed, std::memory_order_release);  // Pairs with the helper's claim in take_part().
    peer_.notify();

    int error = 0;
    const auto copy = [&](std::uint32_t first, std::uint32_t count) {
        const Part part = part_of(length, first, count);
        if (error == 0) error = peer_.copy(direction, own + part.offset, remote + part.offset, part.length);
    };
    while (first_of(unclaimed) != end_of(unclaimed)) {
        const std::uint32_t count = claim_size(end_of(unclaimed) - first_of(unclaimed));
        if (!job.unclaimed.compare_exchange_weak(unclaimed, unclaimed + count, std::memory_order_relaxed)) continue;
        copy(first_of(unclaimed), count);
        unclaimed = job.unclaimed.load(std::memory_order_relaxed);
    }

    const std::uint32_t claimed = units - end_of(unclaimed);
    note_help(claimed != 0);
    // Pairs with the release in take_part().
    for (const std::uint64_t deadline = now_ns() + patience_ns;
         job.helped.load(std::memory_order_acquire) != claimed;) {
        if (now_ns() > deadline) {
            owed_ = claimed;
            owed_for_qpn_ = own_qpn;
            copies_to_skip_ = backoff_ = longest_backoff;
            return EINPROGRESS;
        }
    }
    if (job.help_failed.load(std::memory_order_relaxed)) copy(end_of(unclaimed), claimed);
    return error;
}

bool SharedCopy::still_owed() noexcept {
    // Pairs with the release in take_part().
    if (peer_.ours().job.helped.load(std::memory_order_acquire) == owed_ || !peer_.alive()) owed_ = 0;
    return owed_ != 0;
}

void SharedCopy::await_helper(const Revoked& revoked) noexcept {
    if (owed_ == 0) return;
    const CopyJob& job = peer_.ours().job;
    // A window may begin inside the copy.
    if (!revoked.covers(owed_for_qpn_, job.driver_address) && revoked.address - job.driver_address >= job.length)
        return;
    // Pairs with the release in take_part().
    peer_.await([&] { return job.helped.load(std::memory_order_acquire) == owed_; });
}

bool SharedCopy::take_part() noexcept {
    CopyJob& job = peer_.theirs().job;
    // On the driver's own core we would only be in its way.
    if (!peer_.can_copy() || !peer_.alive() || job.driver_cpu.load(std::memory_order_relaxed) == sched_getcpu())
        return false;
    // While units are unclaimed the driver is inside its own Hazard, so both ends of the copy are still allowed.
    std::uint32_t unclaimed = job.unclaimed.load(std::memory_order_relaxed);
    std::uint32_t count = 0;
    do {
        count = claim_size(end_of(unclaimed) - first_of(unclaimed));
        if (count == 0) return false;
    } while (!job.unclaimed.compare_exchange_weak(unclaimed, unclaimed - (count << 16), std::memory_order_acquire));

    const Part part = part_of(job.length, end_of(unclaimed) - count, count);
    if (peer_.copy(job.to_helper ? Direction::from_peer : Direction::to_peer,
                   to_pointer(job.helper_address + part.offset), job.driver_address + part.offset, part.length) != 0) {
        job.help_failed.store(true, std::memory_order_relaxed);
    }
    job.helped.fetch_add(count, std::memory_order_release);  // Pairs with the acquires in drive() and still_owed().
    peer_.notify();
    return true;
}

}  // namespace anyverbs::nic::local
