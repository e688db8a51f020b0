#include "nic/transport/workers.hpp"

#include <sys/sysinfo.h>

#include <algorithm>
#include <utility>

#include "nic/base/assert.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic {

namespace {

// A thread that makes a completion queue for each connection must leave workers for other threads.
std::uint32_t most_for_one_thread() noexcept { return std::max<std::uint32_t>(max_workers / 2, get_nprocs()); }

constexpr long upgrade_pause_ns = 20'000;

}  // namespace

// All are made now, so that a race detector in the program has seen a lock made before a thread finds it by an atomic.
Workers::Workers(Core& core) : core_(core), count_(1) {
    for (std::uint32_t index = 0; index != max_workers; ++index) all_[index] = std::make_unique<Worker>(core, index);
}

void Workers::place(std::initializer_list<WorkerUser*> queues, Need need) {
    const auto is_bound = [this](const WorkerUser* queue) {
        return queue != nullptr && &queue->worker() != &core_.control;
    };
    if (stay_joined_) need = Need::first;
    const auto* bound = std::ranges::find_if(queues, is_bound);
    Worker& chosen = bound != queues.end() && (need != Need::first || bound == queues.begin()) ? (*bound)->worker()
                     : need == Need::first                                                     ? first()
                                           : choose(need == Need::own);
    for (WorkerUser* queue : queues) {
        if (is_bound(queue)) {
            join(chosen, queue->worker());
        } else if (queue != nullptr) {
            bind(*queue, chosen);
        }
    }
    if (need == Need::first) join(chosen, first());
}

// An idle worker or a new one, and otherwise the least used, of the caller's if it has any.
Worker& Workers::choose(bool own) {
    const auto rank = [](const Worker& worker) { return std::pair(!worker.was_last_used_by_caller(), worker.users_); };
    Worker* idle = nullptr;
    Worker* least = &first();
    std::uint32_t callers = 0;
    for_each([&](Worker& worker) {
        if (idle == nullptr && worker.users_ == 0 && worker.next_in_group_ == &worker) idle = &worker;
        if (rank(worker) < rank(*least)) least = &worker;
        callers += worker.users_ != 0 && worker.was_last_used_by_caller() ? 1 : 0;
    });
    if ((!own && callers >= most_for_one_thread()) || (idle == nullptr && count() == max_workers)) return *least;
    Worker& fresh = idle != nullptr ? *idle : add();
    fresh.note_user();
    return fresh;
}

Worker& Workers::add() {
    const std::uint32_t index = count();
    Worker& worker = *all_[index];
    if (core_.is_started()) core_.host.connect(worker);
    worker.own_lock_.lock();
    locked_.set(index);
    count_.store(index + 1, std::memory_order_release);
    regroup();
    return worker;
}

void Workers::bind(WorkerUser& queue, Worker& worker) noexcept {
    ++worker.users_;
    queue.on_moved(*queue.worker_.exchange(&worker));
}

void Workers::place_with_doorbells(WorkerUser& queue) {
    core_.host.start();
    place({&queue}, Need::first);
    // The NIC thread may be in a long sleep. Its turn waits for our locks, and so finds the doorbell.
    first().record->wants_turn = true;
    core_.reactor.wake();
}

void Workers::release(WorkerUser& queue) noexcept {
    if (&queue.worker() == &core_.control || --queue.worker().users_ != 0 || stay_joined_) return;
    Worker& leaving = queue.worker();
    if (leaving.leader_ == &leaving) return;
    Worker* before = &leaving;
    while (before->next_in_group_ != &leaving) before = before->next_in_group_;
    before->next_in_group_ = std::exchange(leaving.next_in_group_, &leaving);
    leaving.leader_ = &leaving;
    regroup();
}

// The leader is the member with the lowest index, so the first worker never follows.
void Workers::join(Worker& one, Worker& other) noexcept {
    if (one.shares_lock_with(other)) return;
    Worker* const leader = std::min(one.leader_.load(), other.leader_.load(),
                                    [](const Worker* a, const Worker* b) { return a->index < b->index; });
    std::swap(one.next_in_group_, other.next_in_group_);
    one.for_each_in_group([&](Worker& member) { member.leader_ = leader; });
    regroup();
    // One of them may have had a sleeper.
    one.for_each_in_group([](Worker& member) {
        member.set_poll_state(PollState::asleep);
        member.wake_thread();
    });
}

void Workers::join_control() noexcept { join(core_.control, first()); }

void Workers::join_all() noexcept {
    stay_joined_ = true;
    join_control();
    for_each([this](Worker& worker) { join(worker, first()); });
}

void Workers::regroup() noexcept {
    const auto update = [this](Worker& worker) {
        bool others = false;
        for_each([&](const Worker& other) { others |= !worker.shares_lock_with(other); });
        worker.has_others = others;
        worker.own_lock_.allow_bias(worker.leader_ == &worker);
        worker.refresh();
    };
    for_each(update);
    if (core_.control.leader_ != &core_.control && core_.control.own_lock_.is_held_by_caller())
        core_.control.own_lock_.allow_bias(false);
    core_.control.has_others = first().has_others || !core_.control.shares_lock_with(first());
}

void Workers::forget_other_threads() noexcept {
    core_.control.own_lock_.forget_other_threads();
    for_each([](Worker& worker) { worker.own_lock_.forget_other_threads(); });
}

bool Workers::is_any_held() const noexcept {
    bool held = false;
    for_each([&](const Worker& worker) { held |= worker.own_lock_.is_held_by_caller(); });
    return held;
}

locks::BiasedLock* Workers::lock_control(int pauses, long pause_ns) const noexcept {
    Worker& control = core_.control;
    if (pauses < 0) {
        control.lock();
    } else if (!control.try_lock_for(pauses, pause_ns)) {
        return nullptr;
    }
    return &control_lock();
}

locks::BiasedLock& Workers::control_lock() const noexcept { return core_.control.leader_.load()->own_lock_; }

// The locks of followers are taken too, so that a group can change meanwhile.
bool Workers::lock_all(int pauses, long pause_ns) noexcept {
    if (depth_++ != 0) return true;
    bool in_order = true;
    for (std::uint32_t index = 1; index < count(); ++index) in_order &= !all_[index]->own_lock_.is_held_by_caller();
    for (std::uint32_t index = 0; index != count(); ++index) {
        locks::BiasedLock& lock = all_[index]->own_lock_;
        if (lock.is_held_by_caller()) continue;
        if (pauses < 0 && in_order) {
            lock.lock();
        } else if (!lock.try_lock_for(pauses, pause_ns)) {  // A race detector would report waiting out of order.
            unlock_all();
            return false;
        }
        locked_.set(index);
    }
    return true;
}

void Workers::unlock_all() noexcept {
    if (--depth_ != 0) return;
    for_each([this](Worker& worker) {
        if (locked_[worker.leader_.load()->index]) worker.announce_completions();
    });
    // After a join, the loop releases the control lock too, and the next holder of that uses `locked_`.
    const auto locked = locked_;
    locked_.reset();
    for (std::uint32_t index = count(); index-- != 0;) {
        Worker& worker = *all_[index];
        if (!locked[index]) continue;
        worker.leader_ == &worker ? worker.own_lock_.unlock_unearned() : worker.own_lock_.unlock_for_all();
    }
}

Exclusive::Exclusive(Core& core) noexcept : core_(core) {
    if (!core.control.is_held_by_caller()) {
        ANYVERBS_ASSERT(!core.workers.is_any_held());
        control_ = core.workers.lock_control(-1, 0);
    }
    holds_all_ = core.workers.lock_all(-1, upgrade_pause_ns);
}

// The holder of the control lock may be waiting for the caller's worker.
Exclusive::Exclusive(Core& core, std::try_to_lock_t) noexcept : core_(core) {
    if (core.control.is_held_by_caller() || (control_ = core.workers.lock_control(2, upgrade_pause_ns)) != nullptr)
        holds_all_ = core.workers.lock_all(-1, upgrade_pause_ns);
}

Exclusive::Exclusive(Core& core, int pauses, long pause_ns) noexcept : core_(core) {
    if (core.control.is_held_by_caller() || core.workers.is_any_held()) return;
    control_ = core.workers.lock_control(pauses, pause_ns);
    holds_all_ = control_ != nullptr && core.workers.lock_all(pauses, pause_ns);
}

Exclusive::~Exclusive() {
    const bool was_joined = control_ != nullptr && holds_all_ && control_ != &core_.workers.control_lock();
    if (holds_all_) core_.workers.unlock_all();
    if (control_ != nullptr) was_joined ? control_->unlock_for_all() : control_->unlock_unearned();
}

}  // namespace anyverbs::nic
