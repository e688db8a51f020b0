// The channels that announce completions.
#pragma once

#include <atomic>
#include <optional>

#include "nic/base/event_pipe.hpp"
#include "nic/base/event_queue.hpp"
#include "nic/objects/object.hpp"

namespace anyverbs::nic {

class CompletionQueue;

class CompletionChannel : public Exposed<ibv_comp_channel, CompletionChannel>, public Object {
public:
    explicit CompletionChannel(Context& context);

    // Without any lock. Null leaves the reason in errno.
    CompletionQueue* wait();
    // False if there is no memory for the event.
    bool announce(CompletionQueue& queue) noexcept;
    [[nodiscard]] bool has_event_of(const CompletionQueue& queue) noexcept;
    void withdraw_events_of(CompletionQueue& queue) noexcept;

    std::atomic<std::uint32_t> armed_queues{0};
    // Until it is known that a queue may be armed behind our back, or that the program has been told.
    std::atomic<bool> watches_waits{true};

private:
    static void on_taken(void* cq) noexcept;
    void after_fork_child() noexcept override;
    [[nodiscard]] bool is_empty() noexcept { return pipe_ ? pipe_->empty() : queue_->empty(); }
    [[gnu::cold]] void explain_endless_wait() noexcept;

    // It has one of the two. An event is the address of an ibv_cq, as in the kernel's file.
    std::optional<EventQueue<void*>> queue_;
    std::optional<EventPipe> pipe_;
};

}  // namespace anyverbs::nic
