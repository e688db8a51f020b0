#include "support/work.hpp"

#include <arpa/inet.h>

#include <string>
#include <utility>

namespace anyverbs::test {

Work::Work(ibv_wr_opcode opcode, Pieces pieces) : pieces_(std::move(pieces)) {
    request_.opcode = opcode;
    request_.send_flags = IBV_SEND_SIGNALED;
}

Work& Work::id(std::uint64_t id) {
    request_.wr_id = id;
    return *this;
}

Work& Work::flag(unsigned flags) {
    request_.send_flags |= flags;
    return *this;
}

Work& Work::unsignalled() {
    request_.send_flags &= ~unsigned{IBV_SEND_SIGNALED};
    return *this;
}

Work& Work::from(Pieces pieces) {
    pieces_ = std::move(pieces);
    return *this;
}

Work& Work::to(Remote remote) {
    if (request_.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || request_.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        request_.wr.atomic.remote_addr = remote.address;
        request_.wr.atomic.rkey = remote.key;
    } else {
        request_.wr.rdma = {remote.address, remote.key};
    }
    return *this;
}

Work& Work::to(ibv_ah* ah, std::uint32_t qp_number, std::uint32_t qkey) {
    request_.wr.ud = {ah, qp_number, qkey};
    return *this;
}

Work& Work::to_srq(std::uint32_t srq_number) {
    request_.qp_type.xrc.remote_srqn = srq_number;
    return *this;
}

Work& Work::immediate(std::uint32_t value) {
    request_.imm_data = htonl(value);
    return *this;
}

Work& Work::operands(std::uint64_t compare_or_add, std::uint64_t swap) {
    request_.wr.atomic.compare_add = compare_or_add;
    request_.wr.atomic.swap = swap;
    return *this;
}

Work& Work::invalidating(std::uint32_t key) {
    request_.invalidate_rkey = key;
    return *this;
}

Work& Work::binding(ibv_mw* window, std::uint32_t key, const ibv_mw_bind_info& range) {
    request_.bind_mw = {window, key, range};
    return *this;
}

ibv_send_wr& Work::request() {
    request_.sg_list = pieces_.data();
    request_.num_sge = static_cast<int>(pieces_.size());
    return request_;
}

int Work::post(ibv_qp* qp) {
    ibv_send_wr* bad = nullptr;
    const int result = ibv_post_send(qp, &request(), &bad);
    if (result != 0) {
        EXPECT_EQ(bad, &request_) << "bad_wr should name the refused request";
    }
    return result;
}

void Work::build_operation(ibv_qp_ex* qp) const {
    const auto& rdma = request_.wr.rdma;
    const auto& atomic = request_.wr.atomic;
    switch (request_.opcode) {
        case IBV_WR_SEND: return ibv_wr_send(qp);
        case IBV_WR_SEND_WITH_IMM: return ibv_wr_send_imm(qp, request_.imm_data);
        case IBV_WR_SEND_WITH_INV: return ibv_wr_send_inv(qp, request_.invalidate_rkey);
        case IBV_WR_RDMA_WRITE: return ibv_wr_rdma_write(qp, rdma.rkey, rdma.remote_addr);
        case IBV_WR_RDMA_WRITE_WITH_IMM:
            return ibv_wr_rdma_write_imm(qp, rdma.rkey, rdma.remote_addr, request_.imm_data);
        case IBV_WR_RDMA_READ: return ibv_wr_rdma_read(qp, rdma.rkey, rdma.remote_addr);
        case IBV_WR_ATOMIC_CMP_AND_SWP:
            return ibv_wr_atomic_cmp_swp(qp, atomic.rkey, atomic.remote_addr, atomic.compare_add, atomic.swap);
        case IBV_WR_ATOMIC_FETCH_AND_ADD:
            return ibv_wr_atomic_fetch_add(qp, atomic.rkey, atomic.remote_addr, atomic.compare_add);
        case IBV_WR_LOCAL_INV: return ibv_wr_local_inv(qp, request_.invalidate_rkey);
        case IBV_WR_BIND_MW:
            return ibv_wr_bind_mw(qp, request_.bind_mw.mw, request_.bind_mw.rkey, &request_.bind_mw.bind_info);
        default: give_up("no builder for opcode " + std::to_string(request_.opcode));
    }
}

void Work::build(ibv_qp_ex* qp) {
    qp->wr_id = request_.wr_id;
    qp->wr_flags = request_.send_flags & ~unsigned{IBV_SEND_INLINE};
    build_operation(qp);
    if (request_.opcode == IBV_WR_LOCAL_INV || request_.opcode == IBV_WR_BIND_MW) {
        return;
    }
    if (qp->qp_base.qp_type == IBV_QPT_UD) {
        ibv_wr_set_ud_addr(qp, request_.wr.ud.ah, request_.wr.ud.remote_qpn, request_.wr.ud.remote_qkey);
    } else if (qp->qp_base.qp_type == IBV_QPT_XRC_SEND) {
        ibv_wr_set_xrc_srqn(qp, request_.qp_type.xrc.remote_srqn);
    }
    if ((request_.send_flags & IBV_SEND_INLINE) != 0) {
        std::vector<ibv_data_buf> buffers;
        for (const ibv_sge& piece : pieces_) {
            buffers.push_back({reinterpret_cast<void*>(piece.addr), piece.length});
        }
        if (buffers.size() == 1) {
            ibv_wr_set_inline_data(qp, buffers[0].addr, buffers[0].length);
        } else {
            ibv_wr_set_inline_data_list(qp, buffers.size(), buffers.data());
        }
    } else if (pieces_.size() == 1) {
        ibv_wr_set_sge(qp, pieces_[0].lkey, pieces_[0].addr, pieces_[0].length);
    } else {
        ibv_wr_set_sge_list(qp, pieces_.size(), pieces_.data());
    }
}

int post_receive(ibv_qp* qp, Pieces pieces, std::uint64_t id) {
    ibv_recv_wr request{id, nullptr, pieces.data(), static_cast<int>(pieces.size())};
    ibv_recv_wr* bad = nullptr;
    return ibv_post_recv(qp, &request, &bad);
}

int post_receive(ibv_srq* srq, Pieces pieces, std::uint64_t id) {
    ibv_recv_wr request{id, nullptr, pieces.data(), static_cast<int>(pieces.size())};
    ibv_recv_wr* bad = nullptr;
    return ibv_post_srq_recv(srq, &request, &bad);
}

ibv_wc next(ibv_cq* cq, Here here) {
    ibv_wc completion{};
    int polled = 0;
    if (!happens_within(patience(), [&] { return (polled = ibv_poll_cq(cq, 1, &completion)) != 0; })) {
        give_up("no completion came", here);
    }
    if (polled != 1) {
        give_up("ibv_poll_cq returned " + std::to_string(polled), here);
    }
    return completion;
}

ibv_wc next(ibv_cq* cq, ibv_wc_status status, Here here) {
    const ibv_wc completion = next(cq, here);
    if (completion.status != status) {
        give_up("request " + std::to_string(completion.wr_id) + " ended with \"" +
                    ibv_wc_status_str(completion.status) + "\", not \"" + ibv_wc_status_str(status) + "\"",
                here);
    }
    return completion;
}

bool stays_empty(ibv_cq* cq) {
    ibv_wc completion{};
    return !happens_within(a_while, [&] { return ibv_poll_cq(cq, 1, &completion) != 0; });
}

ibv_cq* next_notified(ibv_comp_channel* channel, Here here) {
    if (!readable_within(patience(), channel->fd)) {
        give_up("no completion event came", here);
    }
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    must(ibv_get_cq_event(channel, &cq, &context), here);
    ibv_ack_cq_events(cq, 1);
    return cq;
}

}  // namespace anyverbs::test
