#include "support/endpoint.hpp"

#include <algorithm>

namespace anyverbs::test {
namespace {

constexpr std::uint8_t outstanding_reads = 8;

std::uint64_t builders_of(ibv_qp_type type) {
    constexpr std::uint64_t sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    constexpr std::uint64_t writes = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    constexpr std::uint64_t reads =
        IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    switch (type) {
        case IBV_QPT_UD: return sends;
        case IBV_QPT_UC: return sends | writes;
        default: return sends | writes | reads;
    }
}

int required_mask(ibv_qp_state state, ibv_qp_type type) {
    const bool datagram = type == IBV_QPT_UD;
    int mask = IBV_QP_STATE;
    if (state == IBV_QPS_INIT) {
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    } else if (state == IBV_QPS_RTR && !datagram) {
        mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        if (type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV) {
            mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        }
    } else if (state == IBV_QPS_RTS) {
        mask |= IBV_QP_SQ_PSN;
        if (type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND) {
            mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
        } else if (type == IBV_QPT_XRC_RECV) {
            mask |= IBV_QP_TIMEOUT;
        }
    }
    return mask;
}

Part unconnected(const Options& options, const Role& role) {
    return [=](Channel& other) {
        const Device device;
        Side side(device, options, other);
        side.peer = other.exchange(side.card());
        role(side);
        other.barrier();
    };
}

}  // namespace

Transition transition_to(ibv_qp_state state, const Device& device, const Options& options, const Address& peer) {
    const ibv_qp_attr attributes{
        .qp_state = state,
        .path_mtu = device.port.active_mtu,
        .qkey = test_qkey,
        .rq_psn = first_psn,
        .sq_psn = first_psn,
        .dest_qp_num = peer.qp_number,
        .qp_access_flags = options.type == IBV_QPT_UC ? options.qp_access & IBV_ACCESS_REMOTE_WRITE : options.qp_access,
        .ah_attr = device.route_to(peer),
        .max_rd_atomic = outstanding_reads,
        .max_dest_rd_atomic = outstanding_reads,
        .min_rnr_timer = options.rnr_timer,
        .port_num = port_number,
        .timeout = options.timeout,
        .retry_cnt = options.retries,
        .rnr_retry = options.rnr_retries,
    };
    return {attributes, required_mask(state, options.type)};
}

void bring_up(ibv_qp* qp, const Device& device, const Options& options, const Address& peer, ibv_qp_state last,
              Here here) {
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        if (state > qp->state && state <= last) {
            must(transition_to(state, device, options, peer).apply(qp), here);
        }
    }
}

int move_to(ibv_qp* qp, ibv_qp_state state) { return Transition{{.qp_state = state}, IBV_QP_STATE}.apply(qp); }

ibv_qp_state state_of(ibv_qp* qp) {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr description{};
    must(ibv_query_qp(qp, &attributes, IBV_QP_STATE, &description));
    return attributes.qp_state;
}

ibv_qp_init_attr_ex describe_qp(const Options& options, ibv_pd* pd, ibv_cq* send_cq, ibv_cq* receive_cq) {
    ibv_qp_init_attr_ex description{
        .send_cq = send_cq,
        .recv_cq = receive_cq,
        .cap = {options.depth, options.depth, options.pieces, options.pieces, options.inline_bytes},
        .qp_type = options.type,
        .sq_sig_all = options.signal_all ? 1 : 0,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = pd,
    };
    if (options.builders) {
        description.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        description.send_ops_flags = builders_of(options.type) | options.more_builders;
    }
    if (options.type == IBV_QPT_XRC_SEND) {
        description.recv_cq = nullptr;
        description.cap.max_recv_wr = description.cap.max_recv_sge = 0;
    }
    return description;
}

Owned<ibv_qp> create_qp(ibv_context* context, ibv_qp_init_attr_ex description, Here here) {
    return own(ibv_create_qp_ex(context, &description), here);
}

Owned<ibv_srq> create_srq(ibv_pd* pd, std::uint32_t depth, std::uint32_t pieces) {
    ibv_srq_init_attr description{.attr = {.max_wr = depth, .max_sge = pieces}};
    return own(ibv_create_srq(pd, &description));
}

Endpoint::Endpoint(const Device& on, const Options& with)
    : device(on),
      options(with),
      memory(on.pd.get(), with.bytes, with.mr_access, with.memory),
      channel(own(ibv_create_comp_channel(on.context.get()))),
      // A device may round the queues up, and every entry can complete.
      send_cq(on.create_cq(static_cast<int>(std::max(2 * with.depth, 128U)), channel.get())),
      receive_cq(on.create_cq(send_cq->cqe, channel.get())),
      srq(with.shared_receives ? create_srq(on.pd.get(), with.depth, with.pieces) : nullptr) {
    ibv_qp_init_attr_ex description = describe_qp(options, device.pd.get(), send_cq.get(), receive_cq.get());
    description.srq = srq.get();
    qp = own(ibv_create_qp_ex(device.context.get(), &description));
    capacity = description.cap;
}

void Endpoint::connect(const Card& to, ibv_qp_state last, Here here) {
    peer = to;
    bring_up(qp.get(), device, options, peer.address, last, here);
    if (options.type == IBV_QPT_UD) {
        ibv_ah_attr route = device.route_to(peer.address);
        ah = own(ibv_create_ah(device.pd.get(), &route), here);
    }
}

void Endpoint::connect(Channel& other, Here here) {
    connect(other.exchange(card(), here), IBV_QPS_RTS, here);
    other.barrier(here);
}

Work Endpoint::work(ibv_wr_opcode opcode, std::size_t length, std::size_t offset) const {
    Work made(opcode, length == 0 ? Pieces{} : Pieces{memory.piece(offset, length)});
    return ah ? made.to(ah.get(), peer.address.qp_number, test_qkey) : made.to(peer.memory + offset);
}

int Endpoint::try_post(Work work) const {
    if (!options.builders) {
        return work.post(qp.get());
    }
    ibv_qp_ex* const extended = ibv_qp_to_qp_ex(qp.get());
    ibv_wr_start(extended);
    work.build(extended);
    return ibv_wr_complete(extended);
}

void Endpoint::receive(std::size_t length, std::size_t offset, std::uint64_t id, Here here) const {
    const Pieces pieces = length == 0 ? Pieces{} : Pieces{memory.piece(offset, length)};
    must(srq ? post_receive(srq.get(), pieces, id) : post_receive(qp.get(), pieces, id), here);
}

Part connected(const Options& options, const Role& role) {
    return [=](Channel& other) {
        const Device device;
        Side side(device, options, other);
        side.connect(other);
        role(side);
        other.barrier();
    };
}

void across(const Options& options, const Role& first, const Role& second) {
    in_two_processes(connected(options, first), connected(options, second));
}

void across_unconnected(const Options& options, const Role& first, const Role& second) {
    in_two_processes(unconnected(options, first), unconnected(options, second));
}

Loopback::Loopback(const Options& options) : a(device, options), b(device, options) {
    a.connect(b.card());
    b.connect(a.card());
}

}  // namespace anyverbs::test
