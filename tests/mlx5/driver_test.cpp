// What ConnectX's driver and library do with ordinary verbs, where other devices differ.
#include <cerrno>
#include <cstdint>

#include "mlx5/party.hpp"
#include "mlx5/rings.hpp"

namespace anyverbs::test {
namespace {

ibv_qp_attr query(ibv_qp* qp, int mask = IBV_QP_STATE) {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr creation{};
    must(ibv_query_qp(qp, &attributes, mask, &creation));
    return attributes;
}

// Connects it to itself, with those attributes of the last step changed.
void connect_with(Endpoint& end, const std::function<void(ibv_qp_attr&)>& change) {
    end.connect(end.card(), IBV_QPS_RTR);
    Transition last = transition_to(IBV_QPS_RTS, end.device, end.options, end.card().address);
    change(last.attributes);
    must(last.apply(end.qp.get()));
}

TEST(Driver, GivesEachErrorTheCardsOwnCode) {
    in_a_process([] {
        const auto code = [](ibv_wc_status status, const std::function<Work(const Endpoint&)>& work) {
            const Loopback pair({.rnr_retries = 0});
            const std::uint32_t first = pair.a.run(work(pair.a), status).vendor_err;
            EXPECT_EQ(pair.a.run(pair.a.work(IBV_WR_SEND), IBV_WC_WR_FLUSH_ERR).vendor_err, 0xf9U);
            return first;
        };
        EXPECT_EQ(code(IBV_WC_RNR_RETRY_EXC_ERR, [](auto& end) { return end.work(IBV_WR_SEND); }), 0x87U);
        EXPECT_EQ(code(IBV_WC_REM_ACCESS_ERR, [](auto& end) { return end.work(IBV_WR_RDMA_WRITE).to({8, 1}); }), 0x88U);
        EXPECT_EQ(code(IBV_WC_REM_INV_REQ_ERR,
                       [](auto& end) { return end.work(IBV_WR_ATOMIC_FETCH_AND_ADD).to(end.peer.memory + 1); }),
                  0x8aU);
        EXPECT_EQ(code(IBV_WC_LOC_PROT_ERR, [](auto& end) { return end.work(IBV_WR_SEND).from({{8, 8, 1}}); }), 0x52U);
        EXPECT_EQ(code(IBV_WC_LOC_PROT_ERR,
                       [](auto& end) {
                           return end.work(IBV_WR_SEND).from({{8, 8, end.memory.mr->lkey}});
                       }),
                  0x53U);
    });
}

TEST(Driver, LeavesTheUndefinedFieldsOfAnErrorCompletionAsTheyWere) {
    in_a_process([] {
        const Loopback pair;
        pair.a.receive(8, 0, 7);
        must(move_to(pair.a.qp.get(), IBV_QPS_ERR));
        ibv_wc completion{.opcode = IBV_WC_RDMA_READ, .byte_len = 99};
        wait_until([&] { return ibv_poll_cq(pair.a.receive_cq.get(), 1, &completion) == 1; });
        EXPECT_EQ(completion.wr_id, 7U);
        EXPECT_EQ(completion.qp_num, pair.a.qp->qp_num);
        EXPECT_EQ(completion.opcode, IBV_WC_RDMA_READ);
        EXPECT_EQ(completion.byte_len, 99U);
    });
}

TEST(Driver, GivesASenderTheImmediateFlagAndNoLength) {
    in_a_process([] {
        const Loopback pair;
        pair.b.receive();
        const ibv_wc sent = pair.a.run(pair.a.work(IBV_WR_SEND_WITH_IMM));
        EXPECT_EQ(sent.wc_flags, IBV_WC_WITH_IMM);
        EXPECT_EQ(sent.byte_len, 0U);
        EXPECT_EQ(pair.a.run(pair.a.work(IBV_WR_RDMA_READ, 100)).byte_len, 100U);
    });
}

TEST(Driver, KeepsTheLogarithmOfAReadDepth) {
    in_a_process([] {
        const Device device;
        for (const auto& [wanted, kept] : {std::pair<std::uint8_t, std::uint8_t>{0, 1}, {3, 4}}) {
            Endpoint end(device);
            connect_with(end, [depth = wanted](ibv_qp_attr& attributes) { attributes.max_rd_atomic = depth; });
            EXPECT_EQ(query(end.qp.get()).max_rd_atomic, kept);
            end.run(end.work(IBV_WR_RDMA_READ));
        }
    });
}

TEST(Driver, CutsValuesToTheirFields) {
    in_a_process([] {
        const Device device;
        Endpoint end(device);
        connect_with(end, [](ibv_qp_attr& attributes) {
            attributes.retry_cnt = 10;
            attributes.rnr_retry = 8;
        });
        EXPECT_EQ(query(end.qp.get()).retry_cnt, 2);
        end.run(end.work(IBV_WR_SEND), IBV_WC_RNR_RETRY_EXC_ERR);
    });
}

TEST(Driver, HasNoStepToSqdAndChecksTheRate) {
    in_a_process([] {
        const Loopback pair;
        EXPECT_EQ(move_to(pair.a.qp.get(), IBV_QPS_SQD), EINVAL);
        Endpoint end(pair.device);
        end.connect(end.card(), IBV_QPS_INIT);
        Transition step = transition_to(IBV_QPS_RTR, pair.device, end.options, end.card().address);
        step.attributes.ah_attr.static_rate = 0xcc;
        EXPECT_EQ(step.apply(end.qp.get()), EINVAL);
    });
}

TEST(Driver, TakesNoSendUntilTheQueuePairHasBeenInRts) {
    in_a_process([] {
        const Device device;
        Endpoint end(device);
        end.connect(end.card(), IBV_QPS_RTR);
        must(move_to(end.qp.get(), IBV_QPS_ERR));
        EXPECT_NE(end.try_post(end.work(IBV_WR_SEND)), 0);
    });
}

TEST(Driver, PostsWhatTheTransportLacksAndTheCardFailsIt) {
    in_a_process([] {
        for (const ibv_qp_type type : {IBV_QPT_UD, IBV_QPT_UC}) {
            const Loopback pair({.type = type});
            Work read = pair.a.work(IBV_WR_SEND).id(5);
            read.request().opcode = IBV_WR_RDMA_READ;
            EXPECT_EQ(pair.a.run(read, IBV_WC_LOC_QP_OP_ERR).wr_id, 5U);
        }
        const Loopback pair;
        pair.a.run(pair.a.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(1).from({pair.a.memory.piece(0, 4)}));
        EXPECT_EQ(load_word(pair.b.bytes()), 1U);
        pair.a.run(pair.a.work(IBV_WR_RDMA_READ).from({}).flag(IBV_SEND_INLINE));
    });
}

TEST(Driver, ShowsTheLongestInlineWriteInAnExportedRing) {
    in_a_process([] {
        const Device device;
        const Owned<ibv_cq> cq = own(ibv_create_cq(device.context.get(), 4, nullptr, nullptr, 0));
        ibv_qp_init_attr_ex wanted =
            describe_qp({.depth = 4, .inline_bytes = 988}, device.pd.get(), cq.get(), cq.get());
        wanted.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        wanted.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE;
        const Owned<ibv_qp> qp = own(ibv_create_qp_ex(device.context.get(), &wanted));
        const Endpoint peer(device);
        bring_up(qp.get(), device, {}, peer.card().address);
        const mlx5dv_qp view = view_of(qp.get());
        must(Work(IBV_WR_RDMA_WRITE, {peer.memory.piece(0, 988)})
                 .to(peer.memory.remote())
                 .flag(IBV_SEND_INLINE)
                 .post(qp.get()));
        EXPECT_EQ(load_record(&view.dbrec[1]), 16U);
    });
}

TEST(Driver, GrantsNoSendEntryUnlessOneIsAskedFor) {
    in_a_process([] {
        const Loopback pair({.pieces = 0});
        EXPECT_EQ(pair.a.capacity.max_send_sge, 0U);
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).from({}));
        EXPECT_EQ(pair.a.try_post(pair.a.work(IBV_WR_RDMA_WRITE)), ENOMEM);
        EXPECT_EQ(pair.a.try_post(pair.a.work(IBV_WR_SEND)), ENOMEM);
    });
}

TEST(Driver, MakesAQueuePairAsDeepAsItReports) {
    in_a_process([] {
        const Device device;
        const auto cq = device.create_cq(1);
        auto description = describe_qp({.depth = static_cast<std::uint32_t>(limits().max_qp_wr), .inline_bytes = 0},
                                       device.pd.get(), cq.get(), cq.get());
        EXPECT_EQ(refusal(ibv_create_qp_ex(device.context.get(), &description)), 0);
        description.cap = {16, 16, 1, 32, 828};
        EXPECT_EQ(refusal(ibv_create_qp_ex(device.context.get(), &description)), 0);
    });
}

TEST(Driver, ReportsTheReserveOfASharedQueue) {
    in_a_process([] {
        const Device device;
        ibv_srq_init_attr wanted{.attr = {.max_wr = 100, .max_sge = 31}};
        const auto srq = own(ibv_create_srq(device.pd.get(), &wanted));
        ibv_srq_attr queried{};
        must(ibv_query_srq(srq.get(), &queried));
        EXPECT_EQ(wanted.attr.max_wr, 127U);
        EXPECT_EQ(queried.max_wr, 255U);
        EXPECT_EQ(ibv_modify_srq(srq.get(), &queried, IBV_SRQ_MAX_WR), EINVAL);
    });
}

TEST(Driver, AnswersForADcTargetOnlyWhatItHasAndOnlyInRtr) {
    in_a_process([] {
        const Device device;
        const Party party(device, {.kind = Kind::dc});
        const auto fresh = own(describe_target(device.pd.get(), party.receive_cq.get(), party.srq.get()).create());
        ibv_qp_attr attributes{};
        ibv_qp_init_attr creation{};
        EXPECT_EQ(ibv_query_qp(fresh.get(), &attributes, IBV_QP_STATE, &creation), EINVAL);
        bring_up_dc(fresh.get(), MLX5DV_DCTYPE_DCT, device, {}, IBV_QPS_RTR);
        EXPECT_EQ(ibv_query_qp(fresh.get(), &attributes, IBV_QP_STATE | IBV_QP_CAP, &creation), EINVAL);
        EXPECT_EQ(query(fresh.get(), IBV_QP_PORT).port_num, port_number);
        EXPECT_EQ(query(fresh.get(), IBV_QP_STATE).port_num, 0);
    });
}

TEST(Driver, GivesADcInitiatorNoReceiveQueueAndKeepsItsCompletionQueueBusy) {
    in_a_process([] {
        const Device device;
        const auto sends = device.create_cq(8);
        const auto idle = device.create_cq(8);
        Blueprint plan = describe_sender({.kind = Kind::dc}, device.pd.get(), sends.get(), idle.get());
        const auto qp = own(Blueprint(plan).create());
        ASSERT_EQ(ibv_destroy_cq(idle.get()), EBUSY);
        plan.common.cap.max_recv_sge = 1;
        EXPECT_EQ(refusal(plan.create()), EINVAL);
    });
}

}  // namespace
}  // namespace anyverbs::test
