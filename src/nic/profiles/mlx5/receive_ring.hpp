// A receive queue in ConnectX's format. No doorbell announces a receive: the ring is read when a message needs one.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "nic/profiles/mlx5/doorbell_record.hpp"

namespace anyverbs::nic::mlx5 {

class ReceiveRing final : public ReceiveSource {
public:
    // Unless it is bare, as a queue pair's own is, an entry begins with the index of another. Only a list follows
    // those.
    enum class Kind : std::uint8_t { bare, shared_list, shared_cycle };

    // It is at the start of `memory`.
    ReceiveRing(const RingMemory& memory, std::uint32_t count, std::uint32_t stride, const DoorbellRecord& record,
                Kind kind) noexcept
        : memory_(memory), count_(count), stride_(stride), record_(record), kind_(kind) {}

    virtual ~ReceiveRing() = default;

    void format() noexcept;
    void rewind() noexcept { start_after(0); }
    void start_after(std::uint32_t receives) noexcept override;

    [[nodiscard]] std::uint32_t unread() const noexcept override {
        return count_ == 0 ? 0 : static_cast<std::uint16_t>(record_.get(MLX5_RCV_DBR) - taken_);
    }
    [[nodiscard]] std::uint32_t capacity() const noexcept override { return count_; }
    [[nodiscard]] std::uint16_t position() const noexcept override { return position_; }
    void read(Receive& receive) noexcept override;
    void show(std::span<const ibv_sge> list) noexcept override;

private:
    [[nodiscard]] std::byte* entry(std::uint32_t index) const noexcept {
        return memory_.at(std::size_t{index & (count_ - 1)} * stride_, stride_);
    }
    [[nodiscard]] std::span<mlx5_wqe_data_seg> segments() const noexcept;
    void advance() noexcept;

    const RingMemory& memory_;
    std::uint32_t count_;
    std::uint32_t stride_;
    const DoorbellRecord& record_;
    Kind kind_;
    std::uint16_t taken_ = 0;
    std::uint16_t position_ = 0;
};

}  // namespace anyverbs::nic::mlx5
