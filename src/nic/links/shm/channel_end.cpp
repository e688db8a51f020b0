#include "nic/links/shm/channel_end.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "nic/base/threads.hpp"

namespace anyverbs::nic::shm {

namespace {

constexpr std::uint64_t usual_copy_ns = 200'000;
constexpr std::uint64_t time_to_explain_ns = 2'000'000'000;

}  // namespace

void ChannelEnd::face(std::uint32_t worker) noexcept {
    if (peer_.directory() == nullptr) return;
    their_worker_ = &peer_.directory()->workers[worker % max_workers];
    ours_.can_copy = peer_.can_copy();
    ours_.has_directory = true;
}

void ChannelEnd::wake() noexcept {
    if (rarely(their_worker_ == nullptr)) return send_wake();
    std::atomic_thread_fence(std::memory_order_seq_cst);  // Pairs with the fence in Worker::set_poll_state().
    const std::uint32_t word = their_worker_->poll_state.load(std::memory_order_relaxed);
    if (word == sleep_ended_ || poll_state_in(word) != PollState::asleep) return;
    sleep_ended_ = word;
    send_wake();
}

void ChannelEnd::send_wake() const noexcept {
    if (!peer_.met()) return;  // Whoever meets it notifies it.
    if (their_worker_ != nullptr) their_worker_->wants_turn = true;
    peer_.send({.kind = Message::Kind::wake, .number = their_worker_ == nullptr ? 1U : 0U});
}

void ChannelEnd::prod() const noexcept {
    if (their_worker_ != nullptr &&
        poll_state_in(their_worker_->poll_state.load(std::memory_order_relaxed)) == PollState::polled &&
        !their_worker_->wants_turn.exchange(true))
        peer_.send({.kind = Message::Kind::wake});
}

bool ChannelEnd::need_not_wait_for(std::uint64_t hazard, const Revoked& revoked) noexcept {
    const std::uint64_t now = now_ns();
    if (hazard != awaited_.hazard) awaited_ = {hazard, now, now, awaited_.last_seen_ns, false};
    awaited_.last_seen_ns = now;
    // One that was raised after the revocation finds the record closed.
    if (awaited_.not_yet_raised_ns > revoked.since_ns) return true;
    if (now - awaited_.first_seen_ns < usual_copy_ns) return false;
    if (peer_.has_ended(awaited_.first_seen_ns) || cancel(hazard, revoked)) return true;
    if (now - awaited_.first_seen_ns > time_to_explain_ns && !std::exchange(awaited_.was_told, true))
        warn("waiting for process {}, which has stopped in the middle of copying our memory. Continue or kill it",
             peer_.pid());
    return false;
}

// The kernel reads the remote ranges when the call begins, and a stopped thread is never in the middle of one.
bool ChannelEnd::cancel(std::uint64_t hazard, const Revoked& revoked) noexcept {
    const bool knows_threads = peer_.directory() != nullptr && peer_.directory()->pid == peer_.pid();
    // A frozen thread shows as a sleeping one.
    const auto is_frozen = [&] {
        return knows_threads && place_of_thread(theirs_.copier).value_or(ThreadPlace{}).is_outside_call;
    };
    if (!Hazard::can_be_cancelled(hazard) || !(peer_.is_stopped() || is_frozen())) return false;
    if (revoked.qpn != 0 && !revoked.keeps_connection) theirs_.closed = hazard;
    theirs_.cancelled = hazard;  // Pairs with the fence below: the peer sees it, or we see its ranges.
    std::atomic_ref(theirs_.remote.iov_len).store(0);
    // From the end, since the peer may go on meanwhile, and the bytes for an empty range would land in the next.
    for (std::size_t index = std::min<std::size_t>(theirs_.batched, batch_.size()); index-- != 0;)
        std::atomic_ref(batch_[index].iov_len).store(0);
    if (!knows_threads || (state_of_thread(theirs_.copier) == RunState::running && !is_frozen())) return false;
    // Or we would go on to do our half of it.
    CopyStage offered = CopyStage::offered;
    theirs_.job.stage.compare_exchange_strong(offered, CopyStage::none);
    return true;
}

bool ChannelEnd::cancel_copy() noexcept {
    const std::uint64_t hazard = theirs_.hazard;
    return hazard % 2 != 0 && cancel(hazard, {});
}

int ChannelEnd::copy(Direction direction, std::span<const iovec> own, std::uint64_t remote,
                     std::size_t length) noexcept {
    ours_.remote = {to_pointer(remote), length};
    return copy_unless_cancelled(direction, own, {&ours_.remote, 1}).error;
}

std::size_t ChannelEnd::copy_batch(Direction direction, std::span<const iovec> own,
                                   std::span<const iovec> remote) noexcept {
    std::ranges::copy(remote, batch_.begin());
    ours_.batched.store(remote.size(), std::memory_order_relaxed);
    const Copied copied = copy_unless_cancelled(direction, own, batch_.first(remote.size()));
    ours_.batched.store(0, std::memory_order_relaxed);
    return copied.bytes;
}

Copied ChannelEnd::copy_unless_cancelled(Direction direction, std::span<const iovec> own,
                                         std::span<const iovec> shown) noexcept {
    std::atomic_thread_fence(std::memory_order_seq_cst);  // Pairs with the store to `cancelled` in cancel().
    if (ours_.cancelled == ours_.hazard.load(std::memory_order_relaxed)) return {ECANCELED, 0};
    const Copied copied = peer_.copy(direction, own, shown);
    if (rarely(!peer_.can_copy())) ours_.can_copy = false;
    return copied;
}

}  // namespace anyverbs::nic::shm
