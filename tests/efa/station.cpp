#include "efa/station.hpp"

namespace anyverbs::test {
namespace {

ibv_wc_status status_of(Fault fault) {
    switch (fault) {
        case Fault::flushed: return IBV_WC_WR_FLUSH_ERR;
        case Fault::bad_address_handle: return IBV_WC_LOC_QP_OP_ERR;
        case Fault::bad_local_key: return IBV_WC_LOC_PROT_ERR;
        case Fault::too_long: return IBV_WC_LOC_LEN_ERR;
        case Fault::bad_remote_memory: return IBV_WC_REM_ACCESS_ERR;
        case Fault::reset_by_peer: return IBV_WC_REM_ABORT_ERR;
        case Fault::no_such_qp: return IBV_WC_REM_INV_RD_REQ_ERR;
        case Fault::not_ready: return IBV_WC_RNR_RETRY_EXC_ERR;
        case Fault::bad_response: return IBV_WC_BAD_RESP_ERR;
        case Fault::feature_mismatch:
        case Fault::receive_too_short: return IBV_WC_REM_INV_REQ_ERR;
        case Fault::unknown_to_peer: return IBV_WC_REM_OP_ERR;
        case Fault::peer_stopped_answering:
        case Fault::peer_never_answered: return IBV_WC_RESP_TIMEOUT_ERR;
    }
    return IBV_WC_GENERAL_ERR;
}

Owned<ibv_cq_ex> create_arrivals(const Device& device, std::uint32_t entries) {
    ibv_cq_init_attr_ex common{.cqe = entries, .wc_flags = IBV_WC_STANDARD_FLAGS};
    efadv_cq_init_attr direct{.wc_flags = EFADV_WC_EX_WITH_SGID | newer::with_is_unsolicited};
    return own(efadv_create_cq(device.context.get(), &common, &direct, sizeof direct));
}

Part on_duty(const Plan& plan, const Duty& duty, bool knows_peer) {
    return [=](Channel& other) {
        const Device device;
        Station station(device, plan);
        station.other = &other;
        station.peer = other.exchange(station.card());
        if (knows_peer) station.learn(station.peer);
        other.barrier();
        duty(station);
        other.barrier();
    };
}

}  // namespace

testing::AssertionResult failed_with(const ibv_wc& completion, Fault fault) {
    if (completion.status == status_of(fault) && completion.vendor_err == static_cast<unsigned>(fault)) {
        return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "it ended with \"" << ibv_wc_status_str(completion.status)
                                       << "\" and device status " << completion.vendor_err;
}

SrdBlueprint::SrdBlueprint(const Plan& plan, ibv_pd* pd, ibv_cq* send_cq, ibv_cq* receive_cq)
    : context(pd->context),
      common(describe_qp({.type = IBV_QPT_UD,
                          .builders = true,
                          .depth = plan.depth,
                          .pieces = 2,
                          .inline_bytes = plan.wide ? 80U : 32U,
                          .signal_all = plan.signal_all},
                         pd, send_cq, receive_cq)) {
    if (!plan.srd) return;
    common.qp_type = IBV_QPT_DRIVER;
    common.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    if (plan.unsolicited) direct.flags = newer::unsolicited_write_receive;
    if (plan.wide) direct.flags |= newer::inline_write;
}

ibv_qp* SrdBlueprint::create() {
    return efadv_create_qp_ex(context, &common, reinterpret_cast<efadv_qp_init_attr*>(&direct), length);
}

efadv_device_attr efa_limits(const Device& device) {
    efadv_device_attr found{};
    must(efadv_query_device(device.context.get(), &found, sizeof found));
    return found;
}

Owned<ibv_ah> address_handle(const Device& device, const Address& peer, ibv_pd* pd) {
    ibv_ah_attr route = device.route_to(peer);
    return own(ibv_create_ah(pd != nullptr ? pd : device.pd.get(), &route));
}

std::uint16_t number_of(ibv_ah* ah) {
    efadv_ah_attr found{};
    must(efadv_query_ah(ah, &found, sizeof found));
    return found.ahn;
}

Station::Station(const Device& on, const Plan& with, ibv_qp_state state)
    : device(on),
      plan(with),
      memory(on.pd.get(), with.bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
             with.memory),
      send_cq(on.create_cq(static_cast<int>(2 * with.depth + 64))),
      arrivals(create_arrivals(on, send_cq->cqe)) {
    SrdBlueprint wanted(plan, device.pd.get(), send_cq.get(), receive_cq());
    qp = own(plan.srd ? wanted.create() : ibv_create_qp_ex(wanted.context, &wanted.common));
    capacity = wanted.common.cap;
    bring_up(state);
}

void Station::bring_up(ibv_qp_state last) const {
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        if (state <= qp->state || state > last) continue;
        Transition step = transition_to(state, device, {.type = IBV_QPT_UD}, {});
        if (state == IBV_QPS_RTS && plan.rnr_retries) {
            step.attributes.rnr_retry = *plan.rnr_retries;
            step.mask |= IBV_QP_RNR_RETRY;
        }
        must(step.apply(qp.get()));
    }
}

void Station::learn(const Card& of) {
    peer = of;
    ah = address_handle(device, peer.address);
}

Work Station::work(ibv_wr_opcode opcode, std::size_t length, std::size_t offset) const {
    return Work(opcode, {memory.piece(offset, length)}).to(peer.memory + offset);
}

int Station::try_post(std::vector<Work> batch, std::optional<Recipient> to) const {
    const Recipient whom = to.value_or(recipient());
    ibv_qp_ex* const builder = ibv_qp_to_qp_ex(qp.get());
    ibv_wr_start(builder);
    for (Work& work : batch) {
        if (!plan.srd) work.to(whom.ah, whom.qp_number, whom.qkey);
        work.build(builder);
        if (plan.srd) ibv_wr_set_ud_addr(builder, whom.ah, whom.qp_number, whom.qkey);
    }
    return ibv_wr_complete(builder);
}

Arrival Station::received(Here here) const {
    ibv_cq_ex* const cq = arrivals.get();
    ibv_poll_cq_attr nothing{};
    wait_until([&] { return ibv_start_poll(cq, &nothing) == 0; }, here);
    Arrival found{{.wr_id = cq->wr_id, .status = cq->status}};
    if (found.status == IBV_WC_SUCCESS) {
        found.opcode = ibv_wc_read_opcode(cq);
        found.byte_len = ibv_wc_read_byte_len(cq);
        found.wc_flags = ibv_wc_read_wc_flags(cq);
        found.imm_data = be32toh(ibv_wc_read_imm_data(cq));
        found.qp_num = ibv_wc_read_qp_num(cq);
        found.src_qp = ibv_wc_read_src_qp(cq);
        found.slid = ibv_wc_read_slid(cq);
        efadv_cq* const direct = efadv_cq_from_ibv_cq_ex(cq);
        ibv_gid gid{};
        const int result = efadv_wc_read_sgid(direct, &gid);
        EXPECT_TRUE(result == 0 || result == -ENOENT) << result;
        if (result == 0) found.source = gid;
        found.unsolicited = reinterpret_cast<newer::Cq*>(direct)->is_unsolicited(direct);
    }
    ibv_end_poll(cq);
    if (found.status != IBV_WC_SUCCESS) give_up(ibv_wc_status_str(found.status), here);
    return found;
}

void between_stations(const Plan& plan, const Duty& first, const Duty& second) {
    in_two_processes(on_duty(plan, first, true), on_duty(plan, second, plan.second_knows_first));
}

void alone(const Plan& plan, const Duty& duty) {
    in_a_process([&] {
        const Device device;
        Station station(device, plan);
        station.learn(station.card());
        duty(station);
    });
}

}  // namespace anyverbs::test
