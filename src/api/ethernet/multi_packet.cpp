#include "api/ethernet/multi_packet.hpp"

#include <atomic>
#include <mutex>

#include "api/node.hpp"

namespace anyverbs::detail {

MultiPacketRing::MultiPacketRing(ibv_wq* queue, std::uint32_t stride_size, std::uint32_t strides)
    : stride_size_(stride_size), strides_(strides) {
    mlx5dv_obj objects{};
    objects.rwq = {queue, &ring_};
    check("mlx5dv_init_obj", verbs().mlx5dv_init_obj(&objects, MLX5DV_OBJ_RWQ));
    ids_.resize(ring_.wqe_cnt);
}

int MultiPacketRing::post(const ibv_recv_wr& receive) noexcept {
    const std::uint32_t size = stride_size_ * strides_;
    if (receive.num_sge != 1 || receive.sg_list->length < size) return EMSGSIZE;
    const std::lock_guard guard(mutex_);
    if (posted_ - finished_ == ring_.wqe_cnt) return ENOMEM;
    const std::uint32_t place = posted_++ % ring_.wqe_cnt;
    ids_[place] = receive.wr_id;
    auto& entry =
        *reinterpret_cast<mlx5_mprq_wqe*>(static_cast<std::byte*>(ring_.buf) + std::size_t{place} * ring_.stride);
    entry.dseg = {htobe32(size), htobe32(receive.sg_list->lkey), htobe64(receive.sg_list->addr)};
    // The device reads the entry after the record.
    std::atomic_ref(*ring_.dbrec).store(htobe32(posted_ & UINT16_MAX), std::memory_order_release);
    return 0;
}

// The byte count has the length, above that the strides taken, and at the top a bit for no frame.
void MultiPacketRing::describe(ibv_wc& completion) noexcept {
    const std::lock_guard guard(mutex_);
    const std::uint32_t count = completion.byte_len;
    completion.wr_id = ids_[finished_ % ring_.wqe_cnt];
    completion.byte_len = count >> 31 != 0 ? 0 : count & UINT16_MAX;
    completion.src_qp = next_stride_ * stride_size_;
    next_stride_ += count >> 16 & INT16_MAX;
    if (completion.status == IBV_WC_SUCCESS && next_stride_ < strides_) {
        completion.wc_flags |= Inside::receive_goes_on;
    } else {
        ++finished_;
        next_stride_ = 0;
    }
}

void MultiPacketRing::start_over(const std::function<void()>& reset) {
    const std::lock_guard guard(mutex_);
    reset();
    posted_ = finished_ = next_stride_ = 0;
}

}  // namespace anyverbs::detail
