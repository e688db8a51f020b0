#include "nic/objects/work_batch.hpp"

#include <algorithm>

#include "nic/base/explain.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {

constexpr std::uint32_t word = 8;

WorkBatch::WorkBatch(QueuePair& owner, const QueuePairPlan& plan)
    : vendor{{}, &owner},
      owner_(owner),
      capacity_(plan.verbs.cap),
      operations_(owner.device().caps().has_every_builder ? builder_flags(owner.device().caps(), owner.transport())
                                                          : plan.verbs.send_ops_flags),
      too_much_(owner.device().caps().errno_over_capacity),
      stride_(sizeof(BuiltRequest) +
              std::max<std::size_t>({capacity_.max_send_sge * sizeof(ibv_sge),
                                     sizeof(ibv_sge) + round_up(capacity_.max_inline_data + 1, word),
                                     plan.options.longest_wqe})),
      memory_(nullptr, QueueMemory::Purpose::queue_pair, capacity_.max_send_wr * stride_) {}

void WorkBatch::start() noexcept {
    building_.lock();
    count_ = 0;
    error_ = 0;
    current_ = &dummy_;
}

int WorkBatch::post() noexcept {
    const auto* first = count_ != 0 ? reinterpret_cast<BuiltRequest*>(memory_.data()) : nullptr;
    const int error = error_ != 0 ? error_ : owner_.post_all_or_nothing(first);
    building_.unlock();
    return error;
}

BuiltRequest& WorkBatch::add(ibv_wr_opcode opcode) noexcept {
    if ((operations_ & builder_flag(opcode)) == 0) mistake(EOPNOTSUPP, "send_ops_flags did not ask for this operation");
    return begin(opcode);
}

std::byte* WorkBatch::add_wqe(std::uint64_t operations) noexcept {
    if ((owner_.options().vendor_operations & operations) == 0)
        mistake(EOPNOTSUPP, "the mlx5 send_ops_flags did not ask for this operation");
    BuiltRequest& request = begin(BuiltRequest::wqe_opcode);
    request.setters_left = 0;
    request.raw = false;
    return error_ == 0 ? reinterpret_cast<std::byte*>(room()) : nullptr;
}

inline BuiltRequest& WorkBatch::begin(ibv_wr_opcode opcode) noexcept {
    if (count_ == capacity_.max_send_wr) exceed(ENOMEM, count_ + 1, "requests", "max_send_wr", count_);
    if (error_ != 0) return dummy_;
    auto* wr = reinterpret_cast<BuiltRequest*>(memory_.data() + count_++ * stride_);
    current_->next = wr;
    current_ = wr;
    const ibv_qp_ex& qp = owner_.handle.extended;
    wr->wr_id = qp.wr_id;
    wr->next = nullptr;
    wr->sg_list = room();
    wr->num_sge = 0;
    wr->opcode = opcode;
    wr->send_flags = qp.wr_flags & ~unsigned{IBV_SEND_INLINE};  // Here the setter decides.
    wr->imm_data = 0;
    wr->destination = {};
    wr->qp_type.xrc.remote_srqn = 0;
    return *wr;
}

inline bool WorkBatch::takes_data() noexcept {
    if (current_ != &dummy_ && current_->opcode != BuiltRequest::wqe_opcode) return true;
    mistake(EINVAL, "data is set, and no request that takes any has been begun");
    return false;
}

void WorkBatch::set_sges(std::span<const ibv_sge> sges) noexcept {
    if (sges.size() > capacity_.max_send_sge)
        exceed(too_much_, sges.size(), "entries in a request", "max_send_sge", capacity_.max_send_sge);
    if (rarely(!takes_data())) return;
    copy_sges(room(), sges.data(), static_cast<std::uint32_t>(sges.size()));
    current_->num_sge = static_cast<int>(sges.size());
}

void WorkBatch::set_inline(std::span<const ibv_data_buf> iov) noexcept {
    if (rarely(!takes_data())) return;
    const std::size_t limit = current_->opcode == IBV_WR_ATOMIC_WRITE ? word : capacity_.max_inline_data;
    auto* data = reinterpret_cast<std::byte*>(room() + 1);
    std::size_t length = 0;
    for (const ibv_data_buf& piece : iov) {
        if (piece.length > limit - length)
            return exceed(too_much_, length + piece.length, "inline bytes in a request", "max_inline_data", limit);
        copy_bytes(data + length, static_cast<const std::byte*>(piece.addr), piece.length);
        length += piece.length;
    }
    *room() = {address_of(data), static_cast<std::uint32_t>(length), 0};
    current_->num_sge = 1;
    current_->send_flags |= IBV_SEND_INLINE;
}

void WorkBatch::mistake(int error, const char* cause) noexcept {
    current_ = &dummy_;
    if (error_ != 0) return;
    error_ = explained(error, "qp {:#x}: batch refused: {}", owner_.number(), cause);
}

void WorkBatch::exceed(int error, std::size_t count, const char* things, const char* limit, std::size_t most) noexcept {
    mistake(error, Line()
                       .add("it has {} {}, and {} is {}. Ask for more when you create the queue pair", count, things,
                            limit, most)
                       .view()
                       .data());
}

}  // namespace anyverbs::nic
