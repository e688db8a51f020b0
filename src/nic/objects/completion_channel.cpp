#include "nic/objects/completion_channel.hpp"

#include <fcntl.h>

#include "nic/base/explain.hpp"
#include "nic/base/threads.hpp"
#include "nic/objects/completion_queue.hpp"

namespace anyverbs::nic {

CompletionChannel::CompletionChannel(Context& context) : Object(context, ObjectKind::completion_channel) {
    handle.context = context.verbs();
    handle.fd = device().caps().has_readable_channels ? pipe_.emplace(on_taken).fd() : queue_.emplace().fd();
}

void CompletionChannel::on_taken(void* cq) noexcept {
    CompletionQueue& queue = CompletionQueue::from(static_cast<ibv_cq*>(cq));
    queue.count_delivered_event(EventKind::completion);
    --queue.unread_events_;
}

CompletionQueue* CompletionChannel::wait() {
    if (Hooks* hooks = core().hooks()) {
        const Guard guard(core().control);
        hooks->let_go();
    }
    if (armed_queues == 0 && watches_waits && is_empty() && watches_waits.exchange(false)) explain_endless_wait();
    void* cq = nullptr;
    if (pipe_) {
        cq = pipe_->wait();
    } else {
        queue_->wait([&](void* event) { on_taken(cq = event); });
    }
    return cq != nullptr ? &CompletionQueue::from(static_cast<ibv_cq*>(cq)) : nullptr;
}

bool CompletionChannel::announce(CompletionQueue& queue) noexcept {
    ++queue.unread_events_;
    try {
        pipe_ ? pipe_->push(queue.verbs()) : queue_->push(queue.verbs());
        return true;
    } catch (const std::bad_alloc&) {
        --queue.unread_events_;
        return false;
    }
}

bool CompletionChannel::has_event_of(const CompletionQueue& queue) noexcept {
    if (pipe_ && queue.unread_events_ != 0) pipe_->catch_up();
    return queue.unread_events_ != 0;
}

void CompletionChannel::withdraw_events_of(CompletionQueue& queue) noexcept {
    if (pipe_) return pipe_->withdraw(queue.verbs());
    queue_->withdraw([&](const void* cq) { return cq == queue.verbs(); });
}

void CompletionChannel::after_fork_child() noexcept { pipe_ ? pipe_->renew_after_fork() : queue_->renew_after_fork(); }

// Only where it is certain: no other thread of the program could arm a queue.
void CompletionChannel::explain_endless_wait() noexcept {
    const Guard guard(core().control);
    if ((fcntl(handle.fd, F_GETFL) & O_NONBLOCK) != 0 || count_threads().count != (core().is_started() ? 2 : 1)) return;
    remark(
        "ibv_get_cq_event will wait for ever: no completion queue of its channel is armed. Call ibv_req_notify_cq "
        "first, and again after each event");
}

}  // namespace anyverbs::nic
