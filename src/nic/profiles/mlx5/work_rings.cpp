#include "nic/profiles/mlx5/work_rings.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/profiles/mlx5/wqe_reader.hpp"
#include "nic/profiles/mlx5/wqe_writer.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::mlx5 {
namespace {

std::uint32_t blocks_of(const std::byte* wqe) noexcept {
    return std::max(round_up(wqe_length(wqe), wqe_block) / wqe_block, 1U);
}

QueuePairRings::Shape shape_of(const QpContext& owner) noexcept {
    const ibv_qp_cap& capacity = owner.attributes().cap;
    return {capacity.max_recv_wr, capacity.max_recv_wr != 0 ? capacity.max_recv_sge * wqe_unit : 0,
            owner.options().send_blocks};
}

}  // namespace

QueuePairRings::QueuePairRings(QpContext& owner, const QueueAllocator* allocator)
    : owner_(owner),
      shape_(shape_of(owner)),
      memory_(allocator, QueueMemory::Purpose::queue_pair, shape_.length(), page_size()),
      record_(allocator),
      receives_(memory_, shape_.receives, shape_.receive_stride, record_, ReceiveRing::Kind::bare) {}

QueuePairRings::QueuePairRings(QpContext& owner, Shape shape, UmemPlace memory, UmemPlace record)
    : owner_(owner),
      shape_(shape),
      memory_(std::move(memory)),
      record_(std::move(record)),
      receives_(memory_, shape_.receives, shape_.receive_stride, record_, ReceiveRing::Kind::bare) {}

void QueuePairRings::open(Uar* uar) {
    owner_.send_queue().widen(longest_wqe);
    owner_.core().workers.place_with_doorbells(owner_);
    if (uar != nullptr) {
        uar->add(*this, DoorbellRegister::Purpose::sending);
    } else {
        register_.emplace(owner_.core().doorbells, static_cast<Rung&>(*this), DoorbellRegister::Purpose::sending);
        if (shape_.send_blocks != 0) std::memset(block(0), 0, std::size_t{shape_.send_blocks} * wqe_block);
        receives_.format();
    }
    rewind();
    owner_.use_rings(*this);
}

void QueuePairRings::close() noexcept {
    unlink();
    register_.reset();
}

void QueuePairRings::describe(mlx5dv_qp& description) const noexcept {
    description.dbrec = record_.words();
    description.sq = {block(0), shape_.send_blocks, wqe_block};
    description.rq = {memory_.data(), shape_.receives, std::max(shape_.receive_stride, 1U)};
    description.bf = {register_->memory.data(), register_half};
    description.comp_mask = 0;
}

std::byte* QueuePairRings::block(std::uint32_t index) const noexcept {
    return memory_.at(shape_.send_offset() + std::size_t{index & (shape_.send_blocks - 1)} * wqe_block, wqe_block);
}

// A count that is left in a borrowed record would pass for work when another queue rings the same register.
void QueuePairRings::rewind() noexcept {
    next_block_ = rung_end_ = 0;
    overrun_ = program_has_posted_ = false;
    record_.set(MLX5_SND_DBR, 0);
    receives_.rewind();
}

void QueuePairRings::read_record() noexcept {
    if (shape_.send_blocks != 0) rung_end_ = announced();
}

bool QueuePairRings::on_doorbell(Store store) noexcept {
    const std::uint32_t named = store.named;
    const std::uint32_t qpn = owner_.number();
    if (named != qpn && register_) {
        explain("qp {:#x}: its doorbell was rung with the first bytes of a WQE for qp {:#x}, and is ignored", qpn,
                named);
    } else if (owner_.state() < IBV_QPS_RTS) {
        if (named == qpn) explain("qp {:#x}: its doorbell was rung before RTS, and is ignored", qpn);
    } else if (announced() != rung_end_) {
        read_record();
        const Work* oldest = owner_.requester().oldest_unfinished();
        overrun_ |= oldest != nullptr && oldest->is(Work::from_ring) &&
                    static_cast<std::uint16_t>(rung_end_ - oldest->ring_index) > shape_.send_blocks;
        owner_.requester().run();
    } else if (named == qpn && store.wqe_index == rung_end_) {
        explain(
            "qp {:#x}: its doorbell was rung for the WQE at index {}, and its doorbell record counts only {} blocks. "
            "Store the producer index to the record first",
            qpn, rung_end_, rung_end_);
    }
    return named == qpn || register_;
}

void QueuePairRings::on_stray_doorbell(std::uint32_t named) const noexcept {
    if (owner_.core().queues.find_qp(named) != nullptr)
        explain("qp {:#x}: a doorbell was rung for it that is not that of its uar_page, and is ignored", named);
}

bool QueuePairRings::fetch(std::uint32_t outstanding) noexcept {
    SendQueue& queue = owner_.send_queue();
    const std::uint32_t first = queue.posted();
    for (; next_block_ != rung_end_ && outstanding < queue.room_for_ring(); ++outstanding) {
        read_next(queue.at(queue.posted()));
        queue.count_from_ring();
    }
    return owner_.note_fetched(first);
}

// The WQE is copied first, so that the program cannot change it between the checks and the use.
void QueuePairRings::read_next(Work& work) noexcept {
    const std::uint32_t rung = static_cast<std::uint16_t>(rung_end_ - next_block_);
    std::memcpy(work.data(), block(next_block_), wqe_block);
    const std::uint32_t blocks = std::min(blocks_of(work.data()), rung);
    for (std::uint32_t i = 1; i < blocks; ++i)
        std::memcpy(work.data() + std::size_t{i} * wqe_block, block(next_block_ + i), wqe_block);
    program_has_posted_ = true;
    work.wr_id = next_block_;  // For explanations.
    work.marks = Work::wqe | Work::from_ring;
    work.ring_index = next_block_;

    const auto index = be32toh(reinterpret_cast<const mlx5_wqe_ctrl_seg*>(work.data())->opmod_idx_opcode) >> 8 & 0xffff;
    if (std::exchange(overrun_, false) || rung > shape_.send_blocks) {
        reject_wqe(work, owner_, "the doorbell record was more than the ring's length ahead of an unfinished WQE");
        next_block_ = rung_end_;
        return;
    }
    if (index != next_block_) {
        reject_wqe(work, owner_, "the index in its control segment is not its place in the ring");
    } else if (blocks != blocks_of(work.data())) {
        reject_wqe(work, owner_, "its DS reaches past the producer index in the doorbell record, which counts blocks");
    } else {
        read_wqe(work, owner_);
        if (work.length > longest_message_ && !is_local(work.operation)) {
            work.status =
                explained(IBV_WC_LOC_LEN_ERR, "qp {:#x}: a message of {} bytes is over the {} that log_msg_max allows",
                          owner_.number(), work.length, longest_message_);
        }
    }
    next_block_ += blocks;
}

void QueuePairRings::show(Work& work) noexcept {
    if (std::exchange(program_has_posted_, false)) {
        explain(
            "qp {:#x}: the library posts after the program has written WQEs itself. The real driver does not see "
            "those, and would overwrite them",
            owner_.number());
    }
    alignas(wqe_block) std::array<std::byte, longest_entry> wqe;
    const std::uint32_t length = write_wqe(work, owner_.transport(), owner_.device(), owner_.number(), wqe.data());
    auto& control = *reinterpret_cast<mlx5_wqe_ctrl_seg*>(wqe.data());
    control.opmod_idx_opcode =
        htobe32((be32toh(control.opmod_idx_opcode) & 0xff0000ff) | std::uint32_t{next_block_} << 8);
    work.ring_index = next_block_;
    for (std::uint32_t i = 0; i * wqe_block < length; ++i)
        std::memcpy(block(next_block_++), &wqe[std::size_t{i} * wqe_block], wqe_block);
    rung_end_ = next_block_;
    record_.set(MLX5_SND_DBR, next_block_);
}

SharedRing::SharedRing(const QueueAllocator* allocator, std::uint32_t depth, std::uint32_t max_sge)
    : count_(depth + 1),
      stride_((max_sge + 1) * wqe_unit),
      memory_(allocator, QueueMemory::Purpose::shared_receive_queue, std::size_t{count_} * stride_, page_size()),
      record_(allocator),
      receives_(memory_, count_, stride_, record_, ReceiveRing::Kind::shared_list) {}

SharedRing::SharedRing(UmemPlace memory, UmemPlace record, std::uint32_t count, std::uint32_t stride,
                       ReceiveRing::Kind kind)
    : count_(count),
      stride_(stride),
      memory_(std::move(memory)),
      record_(std::move(record)),
      receives_(memory_, count_, stride_, record_, kind) {}

void SharedRing::describe(mlx5dv_srq& description, std::uint32_t outstanding) const noexcept {
    description.buf = memory_.data();
    description.dbrec = record_.words();
    description.stride = stride_;
    description.head = receives_.position();
    description.tail = (description.head - outstanding - 1) & (count_ - 1);
}

WorkQueueRing::WorkQueueRing(ReceiveQueue& queue, bool has_strides)
    : count_(queue.depth()),
      stride_((queue.max_sge() + (has_strides ? 1 : 0)) * wqe_unit),
      memory_(nullptr, QueueMemory::Purpose::queue_pair, std::size_t{count_} * stride_, page_size()),
      receives_(memory_, count_, stride_, record_,
                has_strides ? ReceiveRing::Kind::shared_cycle : ReceiveRing::Kind::bare) {
    receives_.format();
    queue.use_ring(receives_);
}

}  // namespace anyverbs::nic::mlx5
