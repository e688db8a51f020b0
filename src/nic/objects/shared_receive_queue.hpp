// A shared receive queue as the program has it.
#pragma once

#include <memory>

#include "nic/objects/completion_queue.hpp"
#include "nic/transport/srq_context.hpp"

namespace anyverbs::nic {

// What it must have checked before it is made.
struct SharedQueueParts {
    SharedQueueParts(Context& context, const ibv_srq_init_attr_ex& attributes);

    Use<ProtectionDomain> protection;
    Use<XrcDomain> xrc_domain;
    Use<CompletionQueue> xrc_completions;
};

class SharedReceiveQueue : public Exposed<ibv_srq, SharedReceiveQueue>,
                           public Object,
                           private SharedQueueParts,
                           public SrqContext {
public:
    SharedReceiveQueue(Context& context, const ibv_srq_init_attr_ex& attributes);

    using SrqContext::core;
    using SrqContext::device;

    [[nodiscard]] std::uint32_t depth_wanted() const noexcept { return depth_wanted_; }

    // These two take the worker's lock themselves.
    void modify(const ibv_srq_attr& attributes, int mask);
    [[nodiscard]] ibv_srq_attr query() noexcept;

    void after_fork_child() noexcept override { forget_record(); }

    std::unique_ptr<VendorPart> ring;  // Made early if the program supplies its memory.

private:
    void attach() override;
    void detach() noexcept override;
    [[nodiscard]] std::uint64_t bytes_to_lock() const noexcept override { return pinned_bytes_; }
    void raise(ibv_event_type event) noexcept override { context().raise({this, event}); }

    std::uint32_t depth_wanted_;
    std::uint64_t pinned_bytes_;
};

}  // namespace anyverbs::nic
