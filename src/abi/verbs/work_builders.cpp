// The ibv_wr_* calls.

#include <infiniband/verbs.h>

#include <cstring>

#include "abi/verbs/newer.hpp"
#include "abi/verbs/operations.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/profiles/efa/profile.hpp"
#include "nic/profiles/mlx5/profile.hpp"

namespace anyverbs::abi {
namespace {

using std::uint32_t;
using std::uint64_t;

nic::WorkBatch& batch_of(ibv_qp_ex* qp) noexcept { return *nic::QueuePair::from(qp).batch(); }

ibv_send_wr& add(ibv_qp_ex* qp, ibv_wr_opcode opcode) noexcept { return batch_of(qp).add(opcode); }

ibv_send_wr& add_rdma(ibv_qp_ex* qp, ibv_wr_opcode opcode, uint32_t rkey, uint64_t address) noexcept {
    ibv_send_wr& wr = add(qp, opcode);
    wr.wr.rdma = {address, rkey};
    return wr;
}

void set_inline_data(ibv_qp_ex* qp, void* address, std::size_t length) {
    const ibv_data_buf piece{address, length};
    batch_of(qp).set_inline({&piece, 1});
}

void unsupported(ibv_qp_ex* qp) { batch_of(qp).mistake(EOPNOTSUPP, "flush is not supported"); }

}  // namespace

void install_work_builders(nic::QueuePair& queue_pair) noexcept {
    if (nic::mlx5::is_mlx5(queue_pair.device())) install_mlx5_builders(queue_pair);
    if (nic::efa::is_efa(queue_pair.device())) install_efa_setters(queue_pair);
    ibv_qp_ex& slots = queue_pair.handle.extended;
    slots.wr_start = [](ibv_qp_ex* qp) { batch_of(qp).start(); };
    slots.wr_complete = [](ibv_qp_ex* qp) { return batch_of(qp).post(); };
    slots.wr_abort = [](ibv_qp_ex* qp) { batch_of(qp).abort(); };

    slots.wr_send = [](ibv_qp_ex* qp) { add(qp, IBV_WR_SEND); };
    slots.wr_send_imm = [](ibv_qp_ex* qp, __be32 immediate) { add(qp, IBV_WR_SEND_WITH_IMM).imm_data = immediate; };
    slots.wr_send_inv = [](ibv_qp_ex* qp, uint32_t rkey) { add(qp, IBV_WR_SEND_WITH_INV).invalidate_rkey = rkey; };
    slots.wr_local_inv = [](ibv_qp_ex* qp, uint32_t rkey) { add(qp, IBV_WR_LOCAL_INV).invalidate_rkey = rkey; };
    slots.wr_rdma_read = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
        add_rdma(qp, IBV_WR_RDMA_READ, rkey, address);
    };
    slots.wr_rdma_write = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
        add_rdma(qp, IBV_WR_RDMA_WRITE, rkey, address);
    };
    slots.wr_rdma_write_imm = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, __be32 immediate) {
        add_rdma(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address).imm_data = immediate;
    };
    slots.wr_atomic_write = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, const void* word) {
        add_rdma(qp, IBV_WR_ATOMIC_WRITE, rkey, address);
        set_inline_data(qp, const_cast<void*>(word), sizeof(uint64_t));
    };
    slots.wr_atomic_cmp_swp = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t compare, uint64_t swap) {
        add(qp, IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = {address, compare, swap, rkey};
    };
    slots.wr_atomic_fetch_add = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t addend) {
        add(qp, IBV_WR_ATOMIC_FETCH_AND_ADD).wr.atomic = {address, addend, 0, rkey};
    };
    slots.wr_bind_mw = [](ibv_qp_ex* qp, ibv_mw* mw, uint32_t rkey, const ibv_mw_bind_info* info) {
        add(qp, IBV_WR_BIND_MW).bind_mw = {mw, rkey, *info};
    };
    slots.wr_send_tso = [](ibv_qp_ex* qp, void* header, std::uint16_t length, std::uint16_t mss) {
        batch_of(qp).add_tso(header, length, mss);
    };
    void (*const wr_flush)(ibv_qp_ex*, uint32_t, uint64_t, std::size_t, std::uint8_t,
                           std::uint8_t) = [](ibv_qp_ex* qp, auto...) { unsupported(qp); };
    std::memcpy(reinterpret_cast<std::byte*>(&queue_pair.handle) + newer::wr_flush_offset, &wr_flush, sizeof wr_flush);

    slots.wr_set_ud_addr = [](ibv_qp_ex* qp, ibv_ah* ah, uint32_t qpn, uint32_t qkey) {
        batch_of(qp).addressed(nic::TransportType::ud).destination = {ah, qpn, 0, qkey};
    };
    slots.wr_set_xrc_srqn = [](ibv_qp_ex* qp, uint32_t number) {
        batch_of(qp).addressed(nic::TransportType::xrc).qp_type.xrc.remote_srqn = number;
    };
    slots.wr_set_inline_data = set_inline_data;
    slots.wr_set_inline_data_list = [](ibv_qp_ex* qp, std::size_t count, const ibv_data_buf* iov) {
        batch_of(qp).set_inline({iov, count});
    };
    slots.wr_set_sge = [](ibv_qp_ex* qp, uint32_t lkey, uint64_t address, uint32_t length) {
        batch_of(qp).set_sge({address, length, lkey});
    };
    slots.wr_set_sge_list = [](ibv_qp_ex* qp, std::size_t count, const ibv_sge* sges) {
        batch_of(qp).set_sges({sges, count});
    };
    install_checks(slots);
}

}  // namespace anyverbs::abi
