// The send and receive rings of a queue pair, and the rings of shared receive queues and work queues. Either
// mlx5dv_init_obj gives them out, or a DevX program has made them.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "nic/profiles/mlx5/doorbell_record.hpp"
#include "nic/profiles/mlx5/receive_ring.hpp"
#include "nic/profiles/mlx5/uar.hpp"

namespace anyverbs::nic::mlx5 {

class QueuePairRings final : public WorkSource, private Rung {
public:
    // The receive ring comes first, and then the send ring.
    struct Shape {
        std::uint32_t receives;
        std::uint32_t receive_stride;
        std::uint32_t send_blocks;

        [[nodiscard]] std::size_t send_offset() const noexcept { return std::size_t{receives} * receive_stride; }
        [[nodiscard]] std::size_t length() const noexcept {
            return send_offset() + std::size_t{send_blocks} * MLX5_SEND_WQE_BB;
        }
    };

    QueuePairRings(QpContext& owner, const QueueAllocator* allocator);
    QueuePairRings(QpContext& owner, Shape shape, UmemPlace memory, UmemPlace record);

    // With all workers. Until this is called, the rings are only memory. Borrowed ones need a UAR, and others get a
    // register.
    void open(Uar* uar = nullptr);
    void close() noexcept override;
    void limit_messages(std::uint32_t longest) noexcept { longest_message_ = longest; }
    [[nodiscard]] std::uint32_t longest_message() const noexcept { return longest_message_; }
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
    bool on_doorbell(Store store) noexcept override;
    void on_stray_doorbell(std::uint32_t named) const noexcept override;
    void read_next(Work& work) noexcept;

    QpContext& owner_;
    Shape shape_;
    RingMemory memory_;
    DoorbellRecord record_;
    ReceiveRing receives_;
    std::optional<OwnRegister> register_;
    std::uint32_t longest_message_ = UINT32_MAX;
    std::uint16_t next_block_ = 0;
    std::uint16_t rung_end_ = 0;
    bool overrun_ = false;  // The program has written over a WQE that hardware might have read again.
    bool program_has_posted_ = false;
};

class SharedRing final : public VendorPart {
public:
    SharedRing(const QueueAllocator* allocator, std::uint32_t depth, std::uint32_t max_sge);
    SharedRing(UmemPlace memory, UmemPlace record, std::uint32_t count, std::uint32_t stride, ReceiveRing::Kind kind);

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

class WorkQueueRing final : public VendorPart {
public:
    // From now on, the queue's receives also come from it.
    WorkQueueRing(ReceiveQueue& queue, bool has_strides);

    void describe(mlx5dv_rwq& description) const noexcept {
        description = {memory_.data(), record_.words(), count_, stride_, 0};
    }

private:
    std::uint32_t count_;
    std::uint32_t stride_;
    RingMemory memory_;
    DoorbellRecord record_{nullptr};
    ReceiveRing receives_;
};

}  // namespace anyverbs::nic::mlx5
