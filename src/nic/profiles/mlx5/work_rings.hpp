// The send and receive rings of a queue pair, and the ring of a shared receive queue, as mlx5dv_init_obj gives them
// out.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "nic/profiles/mlx5/doorbell_record.hpp"
#include "nic/profiles/mlx5/receive_ring.hpp"
#include "nic/transport/doorbells.hpp"

namespace anyverbs::nic::mlx5 {

class QueuePairRings final : public WorkSource {
public:
    QueuePairRings(QpContext& owner, const QueueAllocator* allocator);

    // Until this is called, the rings are only memory.
    void open();
    void close() noexcept override { doorbell_.reset(); }
    void describe(mlx5dv_qp& description) const noexcept;
    [[nodiscard]] ReceiveRing& receives() noexcept override { return receives_; }

    void rewind() noexcept override;
    void read_record() noexcept override;
    bool fetch(std::uint32_t outstanding) noexcept override;
    [[nodiscard]] bool is_busy() const noexcept override { return announced() != next_block_; }
    void show(Work& work) noexcept override;

private:
    [[nodiscard]] std::uint16_t announced() const noexcept {
        return static_cast<std::uint16_t>(record_.get(MLX5_SND_DBR));
    }
    [[nodiscard]] std::byte* block(std::uint32_t index) const noexcept;
    void on_doorbell(std::uint32_t named) noexcept;
    void read_next(Work& work) noexcept;

    QpContext& owner_;
    std::uint32_t send_blocks_;
    std::uint32_t receive_count_;
    std::uint32_t receive_stride_;
    RingMemory memory_;  // The receive ring, then the send ring.
    DoorbellRecord record_;
    ReceiveRing receives_;
    std::optional<Doorbell> doorbell_;
    std::uint16_t next_block_ = 0;
    std::uint16_t rung_end_ = 0;
    bool overrun_ = false;  // The program has written over a WQE that hardware might have read again.
    bool program_has_posted_ = false;
};

class SharedRing final : public VendorPart {
public:
    SharedRing(const QueueAllocator* allocator, std::uint32_t depth, std::uint32_t max_sge);

    // `outstanding` receives have been posted through the library, and not polled.
    void describe(mlx5dv_srq& description, std::uint32_t outstanding) const noexcept;
    [[nodiscard]] ReceiveRing& receives() noexcept { return receives_; }

private:
    std::uint32_t count_;
    std::uint32_t stride_;
    RingMemory memory_;
    DoorbellRecord record_;
    ReceiveRing receives_;
};

}  // namespace anyverbs::nic::mlx5
