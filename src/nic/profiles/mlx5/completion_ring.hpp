// A completion queue in ConnectX's format. Entry n of the ring shows entry n of the queue.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "nic/profiles/mlx5/doorbell_record.hpp"
#include "nic/profiles/mlx5/ring_memory.hpp"
#include "nic/queues/completion.hpp"

namespace anyverbs::nic::mlx5 {

class CompletionRing final : public CompletionSink {
public:
    CompletionRing(const QueueAllocator* allocator, std::uint32_t count, std::uint32_t entry_size);

    // Until this is called, the ring is only memory.
    void open(CqContext& owner);
    void close() noexcept override { doorbell_.reset(); }
    void write(std::uint32_t index, const Completion& completion, const HeldPayload& payload,
               bool solicited) noexcept override;

    [[nodiscard]] std::uint32_t consumed() const noexcept override { return record_.get(consumer_word); }
    void set_consumed(std::uint32_t index) noexcept override;

    void describe(mlx5dv_cq& description) const noexcept;

private:
    static constexpr int consumer_word = 0;
    static constexpr int arming_word = 1;

    [[nodiscard]] std::byte* entry(std::uint32_t index) const noexcept {
        return entries_.data() + std::size_t{index & (count_ - 1)} * entry_size_;
    }

    void on_doorbell(CqContext& owner, std::uint32_t named) const noexcept;

    std::uint32_t count_;
    std::uint32_t entry_size_;
    RingMemory entries_;
    DoorbellRecord record_;
    std::optional<Doorbell> doorbell_;
};

}  // namespace anyverbs::nic::mlx5
