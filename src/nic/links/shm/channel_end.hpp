// What both ends of a channel do alike: wake the other, touch its memory, and make it let go of ours.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "nic/base/threads.hpp"
#include "nic/links/shm/cancellable.hpp"
#include "nic/links/shm/layout.hpp"
#include "nic/links/shm/peer_process.hpp"
#include "nic/protocol/directory.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::shm {

// While one exists, the peer will not finish taking away the queue pair or key that the request names, unless it has
// found this process stopped and has cancelled the copy.
class Hazard {
public:
    Hazard(Side& ours, const Request& request, bool is_firm) noexcept : side_(ours) {
        entered_ = std::uint64_t{index_of(request.destination)} << queue_shift |
                   std::uint64_t{slot_of(request.key)} << key_shift |
                   (request.transport == TransportType::xrc ? names_shared_queue : 0) |
                   (is_firm ? cannot_be_cancelled : 0) |
                   (ours.hazard.load(std::memory_order_relaxed) + 1) % cannot_be_cancelled;
        ours.copier.store(own_thread_id(), std::memory_order_relaxed);
        ours.hazard.exchange(entered_, std::memory_order_seq_cst);  // A full fence, which pairs with those in revoke().
#if !defined(__x86_64__)
        std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
    }
    Hazard(const Hazard&) = delete;
    Hazard& operator=(const Hazard&) = delete;
    // Pairs with the acquire in ChannelEnd::has_let_go().
    ~Hazard() { side_.hazard.store(entered_ + 1, std::memory_order_release); }

    [[nodiscard]] bool is_cancelled() const noexcept { return side_.cancelled == entered_; }
    [[nodiscard]] bool has_lost_queue_pair() const noexcept { return side_.closed == entered_; }
    // The ways to touch the peer's memory through a mapping, and the record of its queue pair.
    [[nodiscard]] Cancellable memory() const noexcept { return {side_.cancelled, entered_}; }
    [[nodiscard]] Cancellable record() const noexcept { return {side_.closed, entered_}; }

    static bool concerns(std::uint64_t word, const Revoked& revoked) noexcept {
        return (revoked.qpn != 0 && word >> queue_shift == index_of(revoked.qpn)) ||
               (revoked.key != 0 && (word >> key_shift) % key_slots == slot_of(revoked.key)) ||
               (revoked.shared_queue && (word & names_shared_queue) != 0);
    }
    static bool can_be_cancelled(std::uint64_t word) noexcept { return (word & cannot_be_cancelled) == 0; }

private:
    // Below these is a count, which is odd inside.
    static constexpr std::uint64_t cannot_be_cancelled = 1U << 30;
    static constexpr std::uint64_t names_shared_queue = 1U << 31;
    static constexpr unsigned key_shift = 32;
    static constexpr unsigned queue_shift = 64 - index_bits;

    Side& side_;
    std::uint64_t entered_;
};

class ChannelEnd {
public:
    ChannelEnd(PeerProcess& peer, Side& ours, Side& theirs, std::span<iovec> batch) noexcept
        : peer_(peer), ours_(ours), theirs_(theirs), batch_(batch) {}

    // Once the peer has been met: its worker that has the other end.
    void face(std::uint32_t worker) noexcept;

    [[nodiscard]] PeerProcess& peer() const noexcept { return peer_; }
    [[nodiscard]] Side& ours() const noexcept { return ours_; }
    [[nodiscard]] Side& theirs() const noexcept { return theirs_; }
    // Null without the peer's directory.
    [[nodiscard]] WorkerRecord* their_worker() const noexcept { return their_worker_; }

    // After leaving the peer something to do: whether wake() must be called.
    [[nodiscard]] bool may_be_unwatched() const noexcept {
        std::atomic_signal_fence(std::memory_order_seq_cst);  // The NIC thread's extra tick stands in for a real fence.
        return !is_polled(poll_state_->load(std::memory_order_relaxed));
    }
    // While this is set, may_be_unwatched() is always true.
    void report_each_notice(bool wanted) noexcept {
        poll_state_ = wanted || their_worker_ == nullptr ? &never_polled : &their_worker_->poll_state;
    }
    [[gnu::noinline]] void wake() noexcept;
    void notify() noexcept {
        if (rarely(may_be_unwatched())) wake();
    }
    // Whether its NIC thread will soon look by itself, and would take this core from us if it were woken.
    [[nodiscard]] bool shares_core() const noexcept {
        return their_worker_ != nullptr &&
               their_worker_->napping_cpu.load(std::memory_order_relaxed) == sched_getcpu() + 1;
    }
    // For a peer that is thought to be polling, and is not answering.
    void prod() const noexcept;

    // Whether the peer has left any Hazard that matters and that it was in at the revocation. The caller has made a
    // full fence, and asks again until it has.
    template <class Predicate>
    bool has_let_go(const Revoked& revoked, Predicate matters) noexcept {
        const std::uint64_t seen =
            theirs_.hazard.load(std::memory_order_acquire);  // Pairs with the release in ~Hazard().
        return seen % 2 == 0 || !matters(seen) || need_not_wait_for(seen, revoked);
    }

    // For a peer that is stopped inside a Hazard. False if it is not, or if that cannot be cancelled.
    bool cancel_copy() noexcept;

    // Under a Hazard. The first two return 0 or an errno.
    int copy(Direction direction, std::span<const iovec> own, std::uint64_t remote, std::size_t length) noexcept;
    int copy(Direction direction, std::byte* own, std::uint64_t remote, std::size_t length) noexcept {
        const iovec here{own, length};
        return copy(direction, {&here, 1}, remote, length);
    }
    // For the requester. Returns how many bytes have been copied.
    std::size_t copy_batch(Direction direction, std::span<const iovec> own, std::span<const iovec> remote) noexcept;

private:
    static constinit inline const std::atomic<std::uint32_t> never_polled{0};

    [[gnu::cold, gnu::noinline]] bool need_not_wait_for(std::uint64_t hazard, const Revoked& revoked) noexcept;
    Copied copy_unless_cancelled(Direction direction, std::span<const iovec> own,
                                 std::span<const iovec> shown) noexcept;
    bool cancel(std::uint64_t hazard, const Revoked& revoked) noexcept;
    [[gnu::noinline]] void send_wake() const noexcept;

    const std::atomic<std::uint32_t>* poll_state_ = &never_polled;
    PeerProcess& peer_;
    Side& ours_;
    Side& theirs_;
    std::span<iovec> batch_;
    WorkerRecord* their_worker_ = nullptr;
    std::uint32_t sleep_ended_ = 1;  // The poll state for which we last woke it.
    struct {
        std::uint64_t hazard;
        std::uint64_t first_seen_ns;
        std::uint64_t last_seen_ns;
        std::uint64_t not_yet_raised_ns;
        bool was_told;
    } awaited_{};
};

}  // namespace anyverbs::nic::shm
