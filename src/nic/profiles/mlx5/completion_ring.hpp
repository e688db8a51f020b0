// A completion queue in ConnectX's format. Entry n of the ring shows entry n of the queue.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "nic/profiles/mlx5/doorbell_record.hpp"
#include "nic/profiles/mlx5/ring_memory.hpp"
#include "nic/profiles/mlx5/uar.hpp"
#include "nic/queues/completion.hpp"

namespace anyverbs::nic::mlx5 {

class CompletionRing final : public CompletionSink, private Rung {
public:
    CompletionRing(const QueueAllocator* allocator, std::uint32_t count, std::uint32_t entry_size);
    // In a collapsed one, each completion takes the place of the last.
    CompletionRing(UmemPlace entries, UmemPlace record, std::uint32_t count, std::uint32_t entry_size,
                   bool is_collapsed);

    // With all workers. Until this is called, the ring is only memory. A borrowed one needs a UAR, and others get a
    // register.
    void open(CqContext& owner, Uar* uar = nullptr);
    void close() noexcept override;
    void write(std::uint32_t index, const Completion& completion, const HeldPayload& payload,
               bool solicited) noexcept override;

    [[nodiscard]] std::uint32_t consumed() const noexcept override { return record_.get(consumer_word); }
    void set_consumed(std::uint32_t index) noexcept override;

    void describe(mlx5dv_cq& description) const noexcept;

private:
    static constexpr int consumer_word = 0;
    static constexpr int arming_word = 1;

    static constexpr std::uint32_t no_request = UINT32_MAX;

    bool on_doorbell(Store store) noexcept override;

    std::uint32_t count_;
    std::uint32_t entry_size_;
    bool is_collapsed_ = false;
    RingMemory entries_;
    DoorbellRecord record_;
    CqContext* owner_ = nullptr;
    std::optional<OwnRegister> register_;
};

}  // namespace anyverbs::nic::mlx5
