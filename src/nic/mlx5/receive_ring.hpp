// A receive queue in ConnectX's format. No doorbell announces a receive: the ring is read when a message needs one.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "nic/mlx5/doorbell_record.hpp"

namespace anyverbs::nic::mlx5 {

class ReceiveRing {
public:
    // In a shared queue, each entry begins with the index of the one that follows it.
    ReceiveRing(std::byte* entries, std::uint32_t count, std::uint32_t stride, const DoorbellRecord& record,
                bool shared) noexcept
        : entries_(entries), count_(count), stride_(stride), record_(record), shared_(shared) {}

    void format() noexcept;
    void rewind() noexcept { start_after(0); }
    // As if so many receives had been posted and taken.
    void start_after(std::uint32_t receives) noexcept;

    // Receives that the program has written, and that have not been read.
    [[nodiscard]] std::uint32_t unread() const noexcept {
        return count_ == 0 ? 0 : static_cast<std::uint16_t>(record_.get(MLX5_RCV_DBR) - taken_);
    }
    // The wqe_counter of the next receive that is read or shown.
    [[nodiscard]] std::uint16_t position() const noexcept { return position_; }
    // Returns the length of the next one's scatter list.
    std::uint32_t read(ibv_sge* list) noexcept;
    // For a receive that the library has posted, when none is unread.
    void show(std::span<const ibv_sge> list) noexcept;

private:
    [[nodiscard]] std::byte* entry(std::uint32_t index) const noexcept {
        return entries_ + std::size_t{index & (count_ - 1)} * stride_;
    }
    [[nodiscard]] std::span<mlx5_wqe_data_seg> segments() const noexcept;
    void advance() noexcept;

    std::byte* entries_;
    std::uint32_t count_;
    std::uint32_t stride_;
    const DoorbellRecord& record_;
    bool shared_;
    std::uint16_t taken_ = 0;
    std::uint16_t position_ = 0;
};

}  // namespace anyverbs::nic::mlx5
