// Work built by the ibv_wr_* calls. It waits here as ordinary work requests, so that both ways of posting meet the same
// rules, and so that the engine's lock is not held while the program builds it.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "nic/base/biased_lock.hpp"
#include "nic/objects/domains.hpp"

namespace anyverbs::nic {

class QueuePair;

class WorkBatch {
public:
    WorkBatch(QueuePair& owner, const ibv_qp_cap& capacity, std::uint64_t operations);

    // Other threads wait in start() until the batch is posted or aborted.
    void start() noexcept;
    int post() noexcept;
    void abort() noexcept { building_.unlock(); }

    // Begins a request. After a mistake the result is a dummy, and post() reports the first mistake.
    ibv_send_wr& add(ibv_wr_opcode opcode) noexcept;
    [[nodiscard]] ibv_send_wr& current() noexcept { return *current_; }
    void set_entries(std::span<const ibv_sge> entries) noexcept;
    void set_inline(std::span<const ibv_data_buf> pieces) noexcept;
    [[gnu::cold, gnu::noinline]] void mistake(int error, const char* cause) noexcept;

private:
    // Each request is followed by room for a gather list, or for one entry and the inline data that it points to.
    [[nodiscard]] ibv_sge* room() const noexcept { return reinterpret_cast<ibv_sge*>(current_ + 1); }

    QueuePair& owner_;
    ibv_qp_cap capacity_;
    std::uint64_t operations_;
    std::size_t stride_;
    QueueMemory memory_;
    BiasedLock building_;
    std::uint32_t count_ = 0;
    int error_ = 0;
    ibv_send_wr dummy_{};
    ibv_send_wr* current_ = &dummy_;
};

}  // namespace anyverbs::nic
