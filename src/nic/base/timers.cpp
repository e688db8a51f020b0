#include "nic/base/timers.hpp"

#include <utility>

namespace anyverbs::nic {

void TimerQueue::run_due() noexcept {
    const std::uint64_t now = now_ns();
    while (!running_.empty() && running_.begin()->first <= now) {
        Timer& timer = *running_.begin()->second;
        timer.cancel();
        call_handler(timer.handler_);
    }
    next_deadline_ = running_.empty() ? UINT64_MAX : running_.begin()->first;
    if (!running_.empty()) reactor_.wake_at(next_deadline_);
}

void TimerQueue::cancel_all() noexcept {
    while (!running_.empty()) running_.begin()->second->cancel();
    next_deadline_ = UINT64_MAX;
}

Timer::Timer(TimerQueue& queue, std::function<void()> handler) : queue_(queue), handler_(std::move(handler)) {
    TimerQueue::Order maker;
    node_ = maker.extract(maker.emplace(0, this));
}

void Timer::start(std::uint64_t delay_ns) noexcept {
    cancel();
    const std::uint64_t deadline = node_.key() = now_ns() + delay_ns;
    place_ = queue_.running_.insert(queue_.running_.end(), std::move(node_));
    if (deadline >= queue_.next_deadline_) return;
    queue_.next_deadline_ = deadline;
    queue_.reactor_.wake_at(deadline);
}

}  // namespace anyverbs::nic
