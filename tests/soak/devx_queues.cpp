#include "soak/devx_queues.hpp"

#include <arpa/inet.h>

#include <bit>

#include "soak/model.hpp"

namespace anyverbs::soak {
namespace {

using test::Field;
namespace at = test::at;

constexpr Field ack_timeout = at::path + Field{0x40, 5};
constexpr Field send_psn = at::qpc + Field{0x3c8, 24};
constexpr Field rnr_timer = at::qpc + Field{0x4a3, 5};
constexpr Field receive_psn = at::qpc + Field{0x4a8, 24};
constexpr unsigned to_error = 0x507;
constexpr unsigned to_reset = 0x50a;

unsigned log_to_hold(std::uint32_t count) { return std::bit_width(count - 1); }

std::uint8_t ring_opcode(ibv_wr_opcode opcode) {
    switch (opcode) {
        case IBV_WR_SEND: return MLX5_OPCODE_SEND;
        case IBV_WR_SEND_WITH_IMM: return MLX5_OPCODE_SEND_IMM;
        case IBV_WR_RDMA_WRITE: return MLX5_OPCODE_RDMA_WRITE;
        case IBV_WR_RDMA_WRITE_WITH_IMM: return MLX5_OPCODE_RDMA_WRITE_IMM;
        case IBV_WR_RDMA_READ: return MLX5_OPCODE_RDMA_READ;
        case IBV_WR_ATOMIC_CMP_AND_SWP: return MLX5_OPCODE_ATOMIC_CS;
        default: return MLX5_OPCODE_ATOMIC_FA;
    }
}

ibv_wc_opcode completed_opcode(unsigned opcode) {
    switch (opcode) {
        case MLX5_OPCODE_SEND:
        case MLX5_OPCODE_SEND_IMM: return IBV_WC_SEND;
        case MLX5_OPCODE_RDMA_WRITE:
        case MLX5_OPCODE_RDMA_WRITE_IMM: return IBV_WC_RDMA_WRITE;
        case MLX5_OPCODE_RDMA_READ: return IBV_WC_RDMA_READ;
        case MLX5_OPCODE_ATOMIC_CS: return IBV_WC_COMP_SWAP;
        case MLX5_OPCODE_ATOMIC_FA: return IBV_WC_FETCH_ADD;
        default: violation("a CQE completes a WQE with opcode " + std::to_string(opcode));
    }
}

ibv_wc_status status_of(unsigned syndrome) {
    switch (syndrome) {
        case MLX5_CQE_SYNDROME_WR_FLUSH_ERR: return IBV_WC_WR_FLUSH_ERR;
        case MLX5_CQE_SYNDROME_LOCAL_PROT_ERR: return IBV_WC_LOC_PROT_ERR;
        case MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR: return IBV_WC_REM_ACCESS_ERR;
        case MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR: return IBV_WC_RETRY_EXC_ERR;
        default: return IBV_WC_GENERAL_ERR;
    }
}

}  // namespace

// A WQE with inline data may take two blocks.
DevxQueues::DevxQueues(const test::Device& device, const Plan& plan)
    : device_(device),
      plan_(plan),
      uar_(test::allocate_uar(device)),
      cq_(device, *uar_, {.log_size = log_to_hold(plan.depth + plan.receives)}),
      operations_(std::size_t{1} << log_to_hold(2 * plan.depth)),
      qp_(std::in_place, device, *uar_, cq_.created.number(),
          test::QpShape{.log_send_blocks = log_to_hold(2 * plan.depth)}) {}

void DevxQueues::describe(Card& card) const { card.sender = card.receiver = device_.address(qp_->number()); }

bool DevxQueues::connect(const Card& peer) {
    const auto toward = [&](ibv_qp_state state) { return qp_->transition(state, peer.receiver); };
    const auto apply = [&](const test::Mailbox& command) { test::must(qp_->created.modify(command).error); };
    apply(toward(IBV_QPS_INIT));
    apply(toward(IBV_QPS_RTR).set(at::mtu, plan_.mtu).set(receive_psn, plan_.psn()).set(rnr_timer, Plan::rnr_timer));
    apply(toward(IBV_QPS_RTS).set(send_psn, plan_.psn()).set(ack_timeout, plan_.timeout()));
    return true;
}

void DevxQueues::post(const Operation& operation, test::Pieces pieces, test::Remote remote, bool fenced) {
    const std::uint8_t flags = (operation.signalled ? test::signal_bit : 0) | (fenced ? MLX5_WQE_CTRL_FENCE : 0);
    test::Wqe wqe(qp_->number(), ring_opcode(operation.opcode), flags, operation.has_immediate() ? operation.index : 0);
    if (!operation.is_send()) wqe.remote(remote);
    if (operation.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) wqe.operands(operation.swap, operation.operand);
    if (operation.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) wqe.operands(operation.operand);
    if (operation.is_inline) {
        wqe.inline_data(test::bytes_at(reinterpret_cast<void*>(pieces.front().addr), operation.length));
    } else {
        for (const ibv_sge& piece : pieces) wqe.pointer(piece);
    }
    operations_[qp_->sends.write(std::move(wqe)) % operations_.size()] = operation.index;
    qp_->sends.ring();
}

void DevxQueues::post_receive(ibv_sge place, std::uint32_t slot) {
    slots_.at(qp_->receives % slots_.size()) = slot;
    qp_->receive(place);
}

std::size_t DevxQueues::poll(std::span<ibv_wc> completions) {
    std::size_t count = 0;
    while (count != completions.size() && cq_.ring.ready()) completions[count++] = translate(cq_.ring.take());
    return count;
}

ibv_wc DevxQueues::translate(const test::Cqe& cqe) const {
    if (cqe.qp_number() != qp_->number()) violation("a CQE names queue pair " + std::to_string(cqe.qp_number()));
    const std::uint64_t sent = operations_[cqe.counter() % operations_.size()];
    ibv_wc received{.wr_id = first_receive_id + slots_.at(cqe.counter() % slots_.size()),
                    .opcode = cqe.opcode() == MLX5_CQE_RESP_WR_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
                    .byte_len = cqe.length()};
    switch (cqe.opcode()) {
        case MLX5_CQE_REQ: return {.wr_id = sent, .opcode = completed_opcode(cqe.send_opcode())};
        case MLX5_CQE_REQ_ERR: return {.wr_id = sent, .status = status_of(cqe.syndrome())};
        case MLX5_CQE_RESP_ERR: return {.wr_id = received.wr_id, .status = status_of(cqe.syndrome())};
        case MLX5_CQE_RESP_SEND: return received;
        case MLX5_CQE_RESP_SEND_IMM:
        case MLX5_CQE_RESP_WR_IMM:
            received.imm_data = htonl(cqe.immediate());
            received.wc_flags = IBV_WC_WITH_IMM;
            return received;
        default: violation("a CQE has opcode " + std::to_string(cqe.opcode()));
    }
}

void DevxQueues::move_to(ibv_qp_state state) {
    test::must(qp_->created.modify(test::Mailbox(16, state == IBV_QPS_ERR ? to_error : to_reset)).error);
}

}  // namespace anyverbs::soak
