#include "nic/profiles/mlx5/receive_ring.hpp"

#include <cstring>

#include "nic/profiles/mlx5/wqe_format.hpp"

namespace anyverbs::nic::mlx5 {

void ReceiveRing::format() noexcept {
    if (count_ != 0) std::memset(memory_.data(), 0, std::size_t{count_} * stride_);
    for (std::uint32_t index = 0; kind_ != Kind::bare && index < count_; ++index)
        reinterpret_cast<mlx5_wqe_srq_next_seg*>(entry(index))->next_wqe_index = htobe16((index + 1) & (count_ - 1));
    rewind();
}

void ReceiveRing::start_after(std::uint32_t receives) noexcept {
    taken_ = static_cast<std::uint16_t>(receives);
    position_ = kind_ == Kind::shared_list ? taken_ & (count_ - 1) : taken_;
    if (!record_.is_borrowed()) record_.set(MLX5_RCV_DBR, taken_);
}

std::span<mlx5_wqe_data_seg> ReceiveRing::segments() const noexcept {
    return std::span(reinterpret_cast<mlx5_wqe_data_seg*>(entry(position_)), stride_ / wqe_unit)
        .subspan(kind_ != Kind::bare ? 1 : 0);
}

void ReceiveRing::advance() noexcept {
    ++taken_;
    const auto* link = reinterpret_cast<const mlx5_wqe_srq_next_seg*>(entry(position_));
    position_ = kind_ == Kind::shared_list ? be16toh(link->next_wqe_index) & (count_ - 1) : taken_;
}

void ReceiveRing::read(Receive& receive) noexcept {
    receive.num_sge = 0;
    for (const mlx5_wqe_data_seg& segment : segments()) {
        if (be32toh(segment.lkey) == MLX5_INVALID_LKEY) break;
        ++receive.num_sge;
        receive.sges().back() = to_entry(segment);
    }
    advance();
}

void ReceiveRing::show(std::span<const ibv_sge> list) noexcept {
    const auto room = segments();
    std::size_t count = 0;
    for (const ibv_sge& piece : list) {
        if (piece.length != 0) room[count++] = to_segment(piece);
    }
    if (count < room.size()) room[count] = to_segment({.lkey = MLX5_INVALID_LKEY});
    advance();
    record_.set(MLX5_RCV_DBR, taken_);
}

}  // namespace anyverbs::nic::mlx5
