// Reading the completions of triggered queue pairs.
#include "api/triggered/queues.hpp"
#include "api/waiting.hpp"

namespace anyverbs {

using namespace detail;

namespace {

void read_arrival(const mlx5_cqe64& entry, ibv_wc& completion) noexcept {
    const unsigned kind = entry.op_own >> 4;
    const std::uint32_t source = be32toh(entry.flags_rqpn);
    completion.opcode = kind == MLX5_CQE_RESP_WR_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
    completion.wc_flags = (source >> 28 & 3) != 0 ? IBV_WC_GRH : 0;
    if (kind == MLX5_CQE_RESP_SEND_INV) {
        completion.wc_flags |= IBV_WC_WITH_INV;
        completion.invalidated_rkey = be32toh(entry.imm_inval_pkey);
    } else if (kind == MLX5_CQE_RESP_SEND) {
        completion.pkey_index = be32toh(entry.imm_inval_pkey) & 0xffff;
    } else {
        completion.wc_flags |= IBV_WC_WITH_IMM;
        completion.imm_data = entry.imm_inval_pkey;
    }
    completion.src_qp = source & 0xffffff;
    completion.sl = source >> 24 & 15;
    completion.slid = be16toh(entry.slid);
    completion.dlid_path_bits = entry.ml_path & 0x7f;
}

ibv_wc& inside(Completion& completion) noexcept { return const_cast<ibv_wc&>(completion.raw()); }

}  // namespace

std::uint64_t ReceiveQueue::complete(std::uint16_t counter) noexcept {
    const std::uint32_t oldest = completed++;
    if (!is_shared) return ids[oldest & (ids.size() - 1)];
    reinterpret_cast<mlx5_wqe_srq_next_seg*>(entry(std::exchange(tail, counter)))->next_wqe_index = htobe16(counter);
    return ids[counter];
}

void CompletionRing::check_ours(const char* call) const {
    if (this == &pair->sends && pair->counters) [[unlikely]]
        fail(call, EBUSY, "the send queue has been handed over to kernels, which take its completions");
}

bool CompletionRing::take(ibv_wc& completion, bool only_claimed) noexcept {
    if (consumed != claimed ? ring::load(busy(consumed)) != 0 : only_claimed) return false;
    if (!entries.has(consumed)) return false;
    if (!pair->efa) {
        read_cqe(completion);
    } else if (pair->efa->complete(entries.owner_word(consumed), entries.size, completion)) {
        ++pair->receive_queue.completed;
    }
    if (claimed == consumed++) claimed = consumed;
    entries.consume_up_to(consumed);
    return true;
}

inline void CompletionRing::read_cqe(ibv_wc& completion) const noexcept {
    const auto& entry = reinterpret_cast<const mlx5_cqe64*>(entries.owner_word(consumed) + 1)[-1];
    completion = {.byte_len = be32toh(entry.byte_cnt), .qp_num = be32toh(entry.sop_drop_qpn) & 0xffffff};
    const unsigned kind = entry.op_own >> 4;
    if (kind == MLX5_CQE_REQ || kind == MLX5_CQE_REQ_ERR) {
        pair->send_queue.complete(be16toh(entry.wqe_counter), completion);
    } else {
        completion.wr_id = pair->receive_queue.complete(be16toh(entry.wqe_counter));
        read_arrival(entry, completion);
    }
    if (kind == MLX5_CQE_REQ_ERR || kind == MLX5_CQE_RESP_ERR) [[unlikely]] {
        const auto* bytes = reinterpret_cast<const std::uint8_t*>(&entry);
        const Status status = triggered::status_of(bytes[offsetof(mlx5_err_cqe, syndrome)]);
        completion = {.wr_id = completion.wr_id,
                      .status = status == Status::success ? IBV_WC_GENERAL_ERR : static_cast<ibv_wc_status>(status),
                      .opcode = completion.opcode,
                      .vendor_err = bytes[offsetof(mlx5_err_cqe, vendor_err_synd)],
                      .qp_num = completion.qp_num};
    }
}

namespace triggered {

Status status_of(std::uint32_t syndrome) noexcept {
    if (syndrome >= ring::efa::status_mark) return efa_status_of(syndrome - ring::efa::status_mark);
    switch (syndrome) {
        case 0: return Status::success;
        case MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR: return Status::local_length_error;
        case MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR: return Status::local_operation_error;
        case MLX5_CQE_SYNDROME_LOCAL_PROT_ERR: return Status::local_protection_error;
        case MLX5_CQE_SYNDROME_WR_FLUSH_ERR: return Status::flushed;
        case MLX5_CQE_SYNDROME_MW_BIND_ERR: return Status::bind_error;
        case MLX5_CQE_SYNDROME_BAD_RESP_ERR: return Status::bad_response;
        case MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR: return Status::local_access_error;
        case MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR: return Status::remote_invalid_request;
        case MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR: return Status::remote_access_error;
        case MLX5_CQE_SYNDROME_REMOTE_OP_ERR: return Status::remote_operation_error;
        case MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR: return Status::retries_exceeded;
        case MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR: return Status::rnr_retries_exceeded;
        case MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR: return Status::remote_abort;
        default: return Status::general_error;
    }
}

std::size_t CompletionQueue::poll(std::span<Completion> into) {
    auto& ring = node_of<CompletionRing>(*this);
    ring.check_ours("triggered::CompletionQueue::poll");
    std::size_t count = 0;
    while (count < into.size() && ring.take(inside(into[count]), false)) ++count;
    return count;
}

std::optional<Completion> CompletionQueue::try_next(Timeout timeout) {
    Completion completion{};
    if (!ring::await(std::max(timeout, no_wait).count(), [&] { return poll({&completion, 1}) != 0; })) return {};
    return completion;
}

Completion CompletionQueue::next(Timeout timeout) {
    return or_timeout("triggered::CompletionQueue::next", try_next(timeout));
}

std::size_t CompletionQueue::retire(std::span<Completion> into) {
    auto& ring = node_of<CompletionRing>(*this);
    std::size_t count = 0;
    while (count < into.size() && ring.take(inside(into[count]), true)) ++count;
    return count;
}

std::size_t CompletionQueue::retire() {
    std::size_t count = 0;
    for (Completion completion{}; retire({&completion, 1}) != 0; ++count) completion.check();
    return count;
}

}  // namespace triggered
}  // namespace anyverbs
