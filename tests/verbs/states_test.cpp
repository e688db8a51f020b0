// The queue pair state machine: InfiniBand Architecture volume 1, sections 10.3.1 and 11.2.5.2.
#include <cstring>
#include <functional>
#include <string>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

// A queue pair addressed to itself.
struct Subject {
    explicit Subject(ibv_qp_type type = IBV_QPT_RC) : end(device, {.type = type, .bytes = kib}) {}

    [[nodiscard]] ibv_qp* qp() const { return end.qp.get(); }
    [[nodiscard]] Transition towards(ibv_qp_state state) const {
        return transition_to(state, device, end.options, end.card().address);
    }
    void put_in(ibv_qp_state state) {
        must(move_to(qp(), IBV_QPS_RESET));
        end.connect(end.card(), state);
        if (state == IBV_QPS_ERR) {
            must(move_to(qp(), state));
        }
    }

    Device device;
    Endpoint end;
};

int optional_mask(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
    const int admission = type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    switch (to) {
        case IBV_QPS_INIT: return from == to ? IBV_QP_PKEY_INDEX | IBV_QP_PORT | admission : 0;
        case IBV_QPS_RTR: return IBV_QP_PKEY_INDEX | admission | (type == IBV_QPT_UD ? 0 : IBV_QP_ALT_PATH);
        case IBV_QPS_RTS:
            return IBV_QP_CUR_STATE | admission | (type == IBV_QPT_UD ? 0 : IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE) |
                   (type == IBV_QPT_RC ? IBV_QP_MIN_RNR_TIMER : 0);
        default: return 0;
    }
}

class Masks : public testing::TestWithParam<ibv_qp_type> {};

TEST_P(Masks, EveryMissingOrSurplusBitIsRefused) {
    Subject subject(GetParam());
    const std::initializer_list<std::pair<ibv_qp_state, ibv_qp_state>> steps{
        {IBV_QPS_RESET, IBV_QPS_INIT}, {IBV_QPS_INIT, IBV_QPS_INIT}, {IBV_QPS_INIT, IBV_QPS_RTR},
        {IBV_QPS_RTR, IBV_QPS_RTS},    {IBV_QPS_RTS, IBV_QPS_RTS},   {IBV_QPS_RTS, IBV_QPS_ERR},
        {IBV_QPS_RTS, IBV_QPS_RESET},  {IBV_QPS_ERR, IBV_QPS_RESET}};
    for (const auto& [from, to] : steps) {
        for (int bit = IBV_QP_CUR_STATE; bit <= IBV_QP_DEST_QPN; bit *= 2) {
            const bool optional = (optional_mask(GetParam(), from, to) & bit) != 0;
            if (optional && (bit == IBV_QP_ALT_PATH || bit == IBV_QP_PATH_MIG_STATE)) {
                continue;  // Legal, but path migration is a capability.
            }
            SCOPED_TRACE(testing::Message() << "state " << from << " to " << to << ", mask bit " << bit);
            subject.put_in(from);
            Transition step = subject.towards(to);
            step.attributes.cur_qp_state = from;
            step.attributes.alt_ah_attr = step.attributes.ah_attr;
            step.attributes.alt_port_num = port_number;
            step.mask = (from == to ? IBV_QP_STATE : step.mask) ^ bit;
            EXPECT_EQ(step.apply(subject.qp()), optional ? 0 : EINVAL);
            EXPECT_EQ(subject.end.state(), optional ? to : from);
        }
    }
}

TEST_P(Masks, OnlyTheLegalTransitionsExist) {
    Subject subject(GetParam());
    for (const ibv_qp_state from : {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_ERR}) {
        for (const ibv_qp_state to : {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_SQE,
                                      IBV_QPS_ERR, IBV_QPS_UNKNOWN}) {
            const bool legal = to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET) ||
                               (to == from + 1 && to <= IBV_QPS_SQD) || (to == from && to != IBV_QPS_RTR);
            subject.put_in(from);
            Transition step = subject.towards(to);
            step.mask = from == to ? IBV_QP_STATE : step.mask;
            EXPECT_EQ(step.apply(subject.qp()), legal ? 0 : EINVAL) << from << " to " << to;
            EXPECT_EQ(subject.qp()->state, legal ? to : from) << from << " to " << to;
        }
    }
}

INSTANTIATE_TEST_SUITE_P(States, Masks, testing::Values(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD), [](const auto& type) {
    return type.param == IBV_QPT_RC ? "RC" : type.param == IBV_QPT_UC ? "UC" : "UD";
});

// The result of the step into `state` with one attribute changed. A refusal must leave the queue pair usable.
int with_attribute(ibv_qp_state state, const std::function<void(ibv_qp_attr&, const ibv_port_attr&)>& change) {
    Subject subject;
    subject.put_in(static_cast<ibv_qp_state>(state - 1));
    Transition step = subject.towards(state);
    change(step.attributes, subject.device.port);
    const int result = step.apply(subject.qp());
    if (result != 0) {
        EXPECT_EQ(subject.end.state(), state - 1);
        EXPECT_EQ(subject.towards(state).apply(subject.qp()), 0);
    }
    return result;
}

TEST(Attributes, PortMustExist) {
    EXPECT_EQ(with_attribute(IBV_QPS_INIT, [](auto& a, auto&) { a.port_num = 0; }), EINVAL);
    EXPECT_EQ(with_attribute(IBV_QPS_INIT, [](auto& a, auto&) { a.port_num = 200; }), EINVAL);
    EXPECT_EQ(with_attribute(IBV_QPS_RTR, [](auto& a, auto&) { a.ah_attr.port_num = 0; }), EINVAL);
}

TEST(Attributes, PartitionKeyIndexMustExist) {
    EXPECT_EQ(with_attribute(IBV_QPS_INIT, [](auto& a, auto& port) { a.pkey_index = port.pkey_tbl_len; }), EINVAL);
}

TEST(Attributes, MtuMustBeKnown) {
    EXPECT_EQ(with_attribute(IBV_QPS_RTR, [](auto& a, auto&) { a.path_mtu = static_cast<ibv_mtu>(6); }), EINVAL);
    EXPECT_EQ(with_attribute(IBV_QPS_RTR, [](auto& a, auto&) { a.path_mtu = IBV_MTU_256; }), 0);
}

TEST(Attributes, SourceGidMustExist) {
    const auto absent = [](auto& a, auto&) {
        a.ah_attr.is_global = 1;
        a.ah_attr.grh.sgid_index = 255;
    };
    EXPECT_NE(with_attribute(IBV_QPS_RTR, absent), 0);
}

TEST(Attributes, OnlyEthernetNeedsAGlobalRoute) {
    const int expected = Device().ethernet() ? EINVAL : 0;
    EXPECT_EQ(with_attribute(IBV_QPS_RTR, [](auto& a, auto&) { a.ah_attr.is_global = 0; }), expected);
}

TEST(Attributes, OutstandingReadsAreLimited) {
    const auto incoming = static_cast<std::uint8_t>(limits().max_qp_rd_atom);
    const auto outgoing = static_cast<std::uint8_t>(limits().max_qp_init_rd_atom);
    EXPECT_EQ(with_attribute(IBV_QPS_RTR, [=](auto& a, auto&) { a.max_dest_rd_atomic = incoming; }), 0);
    EXPECT_EQ(with_attribute(IBV_QPS_RTS, [=](auto& a, auto&) { a.max_rd_atomic = outgoing; }), 0);
    EXPECT_EQ(with_attribute(IBV_QPS_RTS, [=](auto& a, auto&) { a.max_rd_atomic = outgoing + 1; }), EINVAL);
}

TEST(Attributes, IncomingReadsAreLimited) {
    const auto too_many = static_cast<std::uint8_t>(limits().max_qp_rd_atom + 1);
    EXPECT_EQ(with_attribute(IBV_QPS_RTR, [=](auto& a, auto&) { a.max_dest_rd_atomic = too_many; }), EINVAL);
}

TEST(Attributes, QueryReturnsWhatWasSet) {
    const Device device;
    Endpoint end(device, {.signal_all = true, .timeout = 15, .retries = 5, .rnr_retries = 3, .rnr_timer = 9});
    EXPECT_EQ(end.state(), IBV_QPS_RESET);
    EXPECT_GT(end.qp->qp_num, 1U);
    EXPECT_LT(end.qp->qp_num, 0xffffffU);
    end.connect(end.card());
    ibv_qp_attr got{};
    ibv_qp_init_attr made{};
    ASSERT_EQ(ibv_query_qp(end.qp.get(), &got, 2 * IBV_QP_DEST_QPN - 1, &made), 0);
    EXPECT_EQ(got.qp_state, IBV_QPS_RTS);
    EXPECT_EQ(got.path_mtu, device.port.active_mtu);
    EXPECT_EQ(got.dest_qp_num, end.qp->qp_num);
    EXPECT_EQ(got.rq_psn, first_psn);
    EXPECT_EQ(got.sq_psn, first_psn);
    EXPECT_EQ(got.qp_access_flags & remote_access, remote_access);
    EXPECT_EQ(got.port_num, port_number);
    EXPECT_EQ(got.timeout, 15);
    EXPECT_EQ(got.retry_cnt, 5);
    EXPECT_EQ(got.rnr_retry, 3);
    EXPECT_EQ(got.min_rnr_timer, 9);
    EXPECT_EQ(got.max_rd_atomic, 8);
    EXPECT_EQ(got.max_dest_rd_atomic, 8);
    EXPECT_EQ(got.ah_attr.dlid, device.port.lid);
    EXPECT_EQ(got.ah_attr.is_global != 0, device.ethernet());
    EXPECT_GE(made.cap.max_send_wr, end.options.depth);
    EXPECT_GE(made.cap.max_recv_sge, end.options.pieces);
    EXPECT_GE(made.cap.max_inline_data, end.options.inline_bytes);
    EXPECT_EQ(made.send_cq, end.send_cq.get());
    EXPECT_EQ(made.recv_cq, end.receive_cq.get());
    EXPECT_EQ(made.qp_type, IBV_QPT_RC);
    EXPECT_EQ(made.sq_sig_all, 1);
}

TEST(States, SendsAreRefusedBeforeReadyToSend) {
    Subject subject;
    for (const ibv_qp_state state : {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR}) {
        subject.put_in(state);
        EXPECT_EQ(subject.end.try_post(subject.end.work(IBV_WR_RDMA_WRITE)), EINVAL) << state;
    }
}

TEST(States, ReceivesAreRefusedInReset) {
    const Subject subject;
    EXPECT_EQ(post_receive(subject.qp(), {}), EINVAL);
}

TEST(States, ReceivesPostedInInitServeAResponderThatNeverSends) {
    across_unconnected(
        {},
        [](Side& side) {
            side.connect(side.peer);
            side.barrier();
            side.run(side.work(IBV_WR_SEND));
            side.run(side.work(IBV_WR_RDMA_READ));
        },
        [](Side& side) {
            side.connect(side.peer, IBV_QPS_INIT);
            side.receive(8, 0, 5);
            side.connect(side.peer, IBV_QPS_RTR);
            side.barrier();
            EXPECT_EQ(side.received().wr_id, 5U);
        });
}

TEST(States, FirstRequestInReadyToReceiveEstablishesCommunication) {
    across_unconnected(
        {},
        [](Side& side) {
            side.connect(side.peer);
            side.barrier();
            side.run(side.work(IBV_WR_RDMA_WRITE));
            side.run(side.work(IBV_WR_RDMA_WRITE));
        },
        [](Side& side) {
            side.connect(side.peer, IBV_QPS_RTR);
            side.barrier();
            const ibv_async_event event = side.device.next_event();
            EXPECT_EQ(event.event_type, IBV_EVENT_COMM_EST);
            EXPECT_EQ(event.element.qp, side.qp.get());
            EXPECT_TRUE(side.device.stays_quiet());
        });
}

TEST(States, ErrorFlushesBothQueuesInOrder) {
    across(
        {},
        [](Side& side) {
            for (std::uint64_t id = 0; id < 5; ++id) {
                side.receive(8, 0, id);
                side.post(side.work(IBV_WR_SEND).id(id).unsignalled());  // The peer has no receive.
            }
            must(move_to(side.qp.get(), IBV_QPS_ERR));
            for (std::uint64_t id = 0; id < 5; ++id) {
                EXPECT_EQ(side.sent(IBV_WC_WR_FLUSH_ERR).wr_id, id);
                const ibv_wc flushed = side.received(IBV_WC_WR_FLUSH_ERR);
                EXPECT_EQ(flushed.wr_id, id);
                EXPECT_EQ(flushed.qp_num, side.qp->qp_num);
            }
            EXPECT_TRUE(side.device.stays_quiet());
        },
        [](Side&) {});
}

TEST(States, SendsPostedInErrorAreFlushed) {
    Subject subject;
    subject.put_in(IBV_QPS_ERR);
    EXPECT_EQ(subject.end.run(subject.end.work(IBV_WR_SEND).id(4).unsignalled(), IBV_WC_WR_FLUSH_ERR).wr_id, 4U);
}

TEST(States, ReceivesPostedInErrorAreFlushed) {
    Subject subject;
    subject.put_in(IBV_QPS_ERR);
    subject.end.receive(8, 0, 4);
    EXPECT_EQ(subject.end.received(IBV_WC_WR_FLUSH_ERR).wr_id, 4U);
}

TEST(States, ResetDiscardsQueuedWorkWithoutCompletions) {
    const auto restart = [](Side& side) {
        side.barrier();
        must(move_to(side.qp.get(), IBV_QPS_RESET));
        side.barrier();
        EXPECT_TRUE(stays_empty(side.send_cq.get()) && stays_empty(side.receive_cq.get()));
        side.connect(side.other);
    };
    across(
        {},
        [&](Side& side) {
            side.receive(8, 0, 1);
            side.post(side.work(IBV_WR_SEND, 100).id(1));  // The peer has no receive.
            restart(side);
            side.receive(8, 0, 2);
            EXPECT_EQ(side.run(side.work(IBV_WR_SEND, 50).id(2)).wr_id, 2U);
            EXPECT_EQ(side.received().wr_id, 2U);
        },
        [&](Side& side) {
            restart(side);
            side.receive(kib);
            EXPECT_EQ(side.received().byte_len, 50U);
            side.run(side.work(IBV_WR_SEND));
        });
}

TEST(States, ResetRevivesAFailedConnectionAgainAndAgain) {
    const auto role = [](bool breaks) {
        return [=](Side& side) {
            for (std::uint64_t round = 0; round < 5; ++round) {
                fill(side.bytes(0, kib), round);
                side.receive(kib, kib);
                side.run(side.work(IBV_WR_SEND, kib));
                side.received();
                EXPECT_TRUE(holds(side.bytes(kib, kib), round));
                side.barrier();
                if (breaks) {
                    side.run(side.work(IBV_WR_RDMA_READ).to(side.peer.memory + mib), IBV_WC_REM_ACCESS_ERR);
                }
                side.barrier();
                must(move_to(side.qp.get(), IBV_QPS_RESET));
                side.connect(side.other);
            }
        };
    };
    across({}, role(true), role(false));
}

TEST(States, ResetAllowsANewPeer) {
    Loopback pair;
    Endpoint third(pair.device);
    fill(pair.a.bytes(0, 16), 1);
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, 8));
    must(move_to(pair.a.qp.get(), IBV_QPS_RESET));
    pair.a.connect(third.card());
    third.connect(pair.a.card());
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, 16));
    EXPECT_TRUE(holds(third.bytes(0, 16), 1));
    EXPECT_TRUE(untouched(pair.b.bytes(8)));
}

TEST(States, DrainedSendQueueHoldsNewWorkButStillReceives) {
    across(
        {},
        [](Side& side) {
            side.run(side.work(IBV_WR_RDMA_WRITE));
            must(move_to(side.qp.get(), IBV_QPS_SQD));
            EXPECT_EQ(side.state(), IBV_QPS_SQD);
            fill(side.bytes(0, 8), 1);
            side.post(side.work(IBV_WR_RDMA_WRITE).id(7));
            side.receive(8, 8);
            side.received();
            EXPECT_TRUE(stays_empty(side.send_cq.get()));
            side.barrier();
            side.barrier();
            must(move_to(side.qp.get(), IBV_QPS_RTS));
            EXPECT_EQ(side.sent().wr_id, 7U);
            side.barrier();
        },
        [](Side& side) {
            side.run(side.work(IBV_WR_SEND));
            side.barrier();
            EXPECT_TRUE(untouched(side.bytes()));
            side.barrier();
            side.barrier();
            EXPECT_TRUE(holds(side.bytes(0, 8), 1));
        });
}

TEST(States, DrainingIsAnnouncedOnRequest) {
    const Loopback pair;
    pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
    Transition drain{{.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1}, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY};
    ASSERT_EQ(drain.apply(pair.a.qp.get()), 0);
    const ibv_async_event event = pair.device.next_event();
    EXPECT_EQ(event.event_type, IBV_EVENT_SQ_DRAINED);
    EXPECT_EQ(event.element.qp, pair.a.qp.get());
}

}  // namespace
}  // namespace anyverbs::test
