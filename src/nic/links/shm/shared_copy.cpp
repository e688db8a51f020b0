#include "nic/links/shm/shared_copy.hpp"

#include <sched.h>

#include <algorithm>
#include <cerrno>

namespace anyverbs::nic::shm {
namespace {

constexpr std::uint32_t shortest_shared = 64 * 1024 - 8;  // The caller keeps the tail.
constexpr std::uint32_t split_unit = 4096;
constexpr std::uint64_t timeout_ns = 300'000;
constexpr std::uint32_t misses_forgiven = 2;
constexpr std::uint32_t longest_backoff = 256;

}  // namespace

bool SharedCopy::worth_asking(std::uint32_t length) noexcept {
    if (length < shortest_shared || end_.peer().is_self() || !end_.theirs().can_copy.load(std::memory_order_relaxed))
        return false;
    if (is_claimed()) return false;
    if (copies_to_skip_ == 0) return true;
    --copies_to_skip_;
    return false;
}

void SharedCopy::note_help(bool came) noexcept {
    if (came) backoff_ = misses_ = 0;
    // A helper that had to be woken often arrives only for the next copy, so each attempt takes a few in a row.
    if (came || ++misses_ <= misses_forgiven) return;
    misses_ = 0;
    copies_to_skip_ = backoff_ = std::min(2 * backoff_ + 4, longest_backoff);
}

// Half for each: finer parts would cost more in system calls than their balance could save.
int SharedCopy::drive(const Hazard& hazard, std::uint32_t own_qpn, Direction direction, std::byte* own,
                      std::uint64_t remote, std::uint32_t length) noexcept {
    CopyJob& job = end_.ours().job;
    const std::uint32_t front = round_up(length / 2, split_unit);
    job.driver_cpu.store(sched_getcpu(), std::memory_order_relaxed);
    job.to_helper = direction == Direction::to_peer;
    job.length = length - front;
    job.driver_address = address_of(own) + front;
    job.helper_address = remote + front;
    if (!hazard.memory().store(&job.stage, CopyStage::offered))
        return ECANCELED;  // Pairs with the claim in take_part().
    notify_();
    const std::uint64_t start_ns = now_ns();
    const int error = end_.copy(direction, own, remote, front);
    // The helper may only just have begun, on pages that are as slow as ours.
    const std::uint64_t deadline = now_ns() + timeout_ns + std::min(now_ns() - start_ns, 3 * timeout_ns);
    CopyStage stage = CopyStage::offered;
    // This and the load below pair with the release in take_part().
    note_help(!job.stage.compare_exchange_strong(stage, CopyStage::none, std::memory_order_acquire));
    for (; stage == CopyStage::claimed; stage = job.stage.load(std::memory_order_acquire)) {
        if (now_ns() < deadline) continue;
        late_ = true;
        late_since_ns_ = now_ns();
        late_for_qpn_ = own_qpn;
        late_for_address_ = address_of(own);
        copies_to_skip_ = backoff_ = longest_backoff;
        return EINPROGRESS;
    }
    if (error != 0 || stage == CopyStage::done) return error;
    return end_.copy(direction, own + front, remote + front, length - front);
}

bool SharedCopy::is_claimed() const noexcept {
    // Pairs with the release in take_part().
    return end_.ours().job.stage.load(std::memory_order_acquire) == CopyStage::claimed;
}

// The copy of a helper that has been stopped is cancelled.
bool SharedCopy::still_late() noexcept {
    return late_ = is_claimed() && !end_.has_let_go({.since_ns = late_since_ns_}, [](std::uint64_t) { return true; });
}

bool SharedCopy::has_let_go(const Revoked& revoked) noexcept {
    if (!late_) return true;
    const CopyJob& job = end_.ours().job;
    const std::uint64_t length = job.driver_address + job.length - late_for_address_;
    // A window may begin inside the copy.
    return (!revoked.covers(late_for_qpn_, late_for_address_) && revoked.address - late_for_address_ >= length) ||
           !still_late();
}

bool SharedCopy::take_part() noexcept {
    CopyJob& job = end_.theirs().job;
    // On the driver's own core we would only be in its way.
    if (!end_.peer().can_copy() || !end_.peer().alive() ||
        job.driver_cpu.load(std::memory_order_relaxed) == sched_getcpu())
        return false;
    // While the offer stands the driver is inside its own Hazard, so both ends of the copy are still allowed. Ours
    // lets it cancel our part.
    const Hazard hazard(end_.ours(), {}, false);
    CopyStage offered = CopyStage::offered;
    if (!job.stage.compare_exchange_strong(offered, CopyStage::claimed, std::memory_order_acquire)) return false;
    const int error = end_.copy(job.to_helper ? Direction::from_peer : Direction::to_peer,
                                to_pointer(job.helper_address), job.driver_address, job.length);
    // Pairs with the acquires in drive() and is_claimed().
    job.stage.store(error == 0 ? CopyStage::done : CopyStage::none, std::memory_order_release);
    notify_();
    return true;
}

}  // namespace anyverbs::nic::shm
