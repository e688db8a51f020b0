#include "nic/transport/worker.hpp"

#include "nic/base/threads.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/cq_context.hpp"

namespace anyverbs::nic {

Worker::Worker(Core& of, std::uint8_t place)
    : core(of),
      index(place),
      keys(of.keys.plain()),
      record(&of.unshared_record),
      timers(of.reactor),
      counters(of.counters.of_worker(place)) {}

Worker::~Worker() = default;

// The leader changes only under the old leader's lock.
void Worker::lock_leader() noexcept {
    for (;;) {
        Worker* leader = leader_;
        leader->own_lock_.lock();
        if (leader == leader_) return;
        leader->own_lock_.unlock();
    }
}

bool Worker::try_lock() noexcept {
    Worker* leader = leader_;
    if (!leader->own_lock_.try_lock()) return false;
    if (leader == leader_) return true;
    leader->own_lock_.unlock();
    return false;
}

bool Worker::try_lock_for(int pauses, long pause_ns) noexcept {
    Worker* leader = leader_;
    if (!leader->own_lock_.try_lock_for(pauses, pause_ns)) return false;
    if (leader == leader_) return true;
    leader->own_lock_.unlock();
    return try_lock_for(pauses, pause_ns);
}

void Worker::refresh() noexcept { is_plain_ = local && !wire && !frames && hooks == nullptr && next_in_group_ == this; }

bool Worker::progress_group(PollMode mode) noexcept {
    if (hooks != nullptr && core.is_started()) hooks->progress(mode);
    bool busy = false;
    for_each_in_group([&](Worker& member) {
        if (mode == PollMode::quick) member.note_poll();
        if (member.local) busy |= member.local->progress(mode);
        if (member.wire) busy |= member.wire->progress(mode);
        if (member.frames) busy |= member.frames->progress(mode);
    });
    for_each_in_group([&](Worker& member) { busy = member.finish_turn(busy); });
    return busy;
}

[[gnu::noinline]] void Worker::announce_completions() noexcept {
    while (CqContext* queue = unannounced.pop_front()) queue->show();
}

// Those that a turn has no bytes left for go first in the next.
bool Worker::run_senders() noexcept {
    IntrusiveList<Sender> round;
    round.take(runnable);
    for (const std::uint64_t end = bytes_copied + max_segment; !round.empty() && bytes_copied < end;)
        round.pop_front()->run();
    if (round.empty()) return true;
    round.take(runnable);
    runnable.take(round);
    wake_thread();
    return true;
}

// Bounded, because a peer may keep sending for ever.
void Worker::catch_up() noexcept {
    constexpr int most_rounds = 16;
    if (shares_lock_with(core.workers.first())) core.doorbells.attend();
    const auto copied = [this] {
        std::uint64_t sum = 0;
        for_each_in_group([&](const Worker& member) { sum += member.bytes_copied; });
        return sum;
    };
    const std::uint64_t end = copied() + 2 * max_segment;
    for (int round = 0; round < most_rounds && copied() < end && progress(); ++round) {
    }
}

// Looking at the wire takes a system call, so that is done only for a queue that has run dry.
void Worker::judge_closely(const ReceiveQueue& queue, const Device& device) noexcept {
    if (local->outnumbers(queue.waiting()) || (device.is_on_wire() && queue.waiting() == 0)) catch_up();
}

void Worker::judge_frames(const ReceiveQueue& queue) const noexcept {
    if (FrameSwitch* first = core.workers.first().frames.get()) first->judge_arrivals(queue.waiting());
}

void Worker::run_later(Sender& sender) noexcept {
    runnable.push_back(sender);
    wake_thread();
}

bool Worker::try_revoke(const Revoked& revoked) noexcept {
    return !local || (local->revoke(revoked) && !has_active_proxy(*this));
}

void Worker::revoke(const Revoked& revoked) noexcept {
    wait_for([&] { return try_revoke(revoked); });
}

void Worker::recall(std::uint32_t qpn) noexcept {
    const std::uint64_t since_ns = now_ns();
    if (wire) wire->recall(qpn, since_ns);
    if (!local) return;
    // If a request that we are serving has failed the queue pair, its sender may be waiting for us in the same way.
    const DeliveryPause pause(*this);
    wait_for([&] { return local->recall(qpn, since_ns); });
    revoke({.qpn = qpn});
}

void Worker::note_user() noexcept {
    if (!was_last_used_by_caller()) user_.store(__builtin_thread_pointer(), std::memory_order_relaxed);
}

bool Worker::has_sleepers() noexcept {
    bool any = false;
    for_each_in_group([&](const Worker& member) { any |= member.sleepers_ != 0; });
    return any;
}

void Worker::add_sleeper() noexcept {
    ++sleepers_;
    bool was_polled = false;
    for_each_in_group([&](Worker& member) {
        if (member.poll_state() != PollState::polled) return;
        // The thread is between two ticks, so it needs no waking to go over to sleep.
        member.set_poll_state(PollState::asleep);
        was_polled = true;
    });
    if (was_polled && progress()) for_each_in_group([](Worker& member) { member.wake_thread(); });
}

void Worker::set_poll_state(PollState next) noexcept {
    if (!local || next == poll_state()) return;
    if (next == PollState::asleep) ++sleeps_;
    if (wire) wire->set_polled(next == PollState::polled);
    const std::uint32_t word = sleeps_ * poll_state_values + static_cast<std::uint32_t>(next);
    record->poll_state.store(word, std::memory_order_relaxed);
    if (frames) frames->show_poll_state(word);
    // Pairs with the fences in ChannelEnd::wake() and Peers::wake_if_asleep(): either the peer sees this, or our next
    // look sees its work.
    std::atomic_thread_fence(std::memory_order_seq_cst);
}

void Worker::wake_thread() noexcept {
    if (!local || poll_state() != PollState::asleep) return;
    set_poll_state(PollState::awake);
    record->wants_turn = true;
    core.reactor.wake();
}

WorkerUser::WorkerUser(Core& core) noexcept : worker_(&core.control), core_(core) {}

// A queue changes its worker only under the old one's lock.
Worker& WorkerUser::lock_slowly() const noexcept {
    for (;;) {
        Worker& present = worker();
        present.lock();
        if (&present == &worker()) {
            present.note_user();
            return present;
        }
        present.unlock();
    }
}

Worker* WorkerUser::try_lock_worker() const noexcept {
    Worker& present = worker();
    if (!present.try_lock()) return nullptr;
    if (&present != &worker()) {
        present.unlock();
        return nullptr;
    }
    present.note_user();
    return &present;
}

}  // namespace anyverbs::nic
