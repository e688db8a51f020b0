// Work queues, which are receive queues for frames, and the tables over which a queue pair spreads frames among them.
#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "nic/objects/completion_queue.hpp"
#include "nic/transport/frame_queue.hpp"

namespace anyverbs::nic {

// What it must have checked before it is made.
struct WorkQueueParts {
    WorkQueueParts(Context& context, const ibv_wq_init_attr& wanted, bool has_strides);

    Use<ProtectionDomain> protection;
    Use<CompletionQueue> completions;
    ReceiveQueue queue;
    std::uint32_t held = no_receive;
};

class WorkQueue final : public Exposed<ibv_wq, WorkQueue>,
                        public Object,
                        private WorkQueueParts,
                        public WorkerUser,
                        public FrameQueue {
public:
    WorkQueue(Context& context, const ibv_wq_init_attr& wanted, std::optional<Strides> strides = {});

    using Object::core;

    // These two take the worker's lock themselves. The first returns 0 or an errno.
    int post(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept;
    void modify(const ibv_wq_attr& wanted);
    // With the worker's lock.
    void fail(bool has_overrun) noexcept override;

    std::unique_ptr<VendorPart> ring;  // Null until it is exported.

private:
    void attach() override;
    void detach() noexcept override;
    [[nodiscard]] std::uint64_t bytes_to_lock() const noexcept override;
    [[nodiscard]] std::uint32_t number() const noexcept override { return number_; }
    [[nodiscard]] bool is_ready() const noexcept override { return state_ == IBV_WQS_RDY; }
    void flush() noexcept;
    void empty() noexcept;

    std::optional<Timer> flush_timer_;
    std::uint32_t number_ = 0;
    ibv_wq_state state_ = IBV_WQS_RESET;  // The handle has only what the program has asked for.
};

class IndirectionTable final : public Exposed<ibv_rwq_ind_table, IndirectionTable>, public Object {
public:
    IndirectionTable(Context& context, const ibv_rwq_ind_table_init_attr& wanted);

    [[nodiscard]] std::span<FrameQueue* const> queues() const noexcept { return queues_; }

private:
    void attach() override;
    void detach() noexcept override;

    std::vector<Use<WorkQueue>> uses_;
    std::vector<FrameQueue*> queues_;
    std::uint32_t number_ = 0;
};

}  // namespace anyverbs::nic
