// What EFA's driver and library do with ordinary verbs, where other devices differ.
#include <cerrno>
#include <cstdint>
#include <vector>

#include "efa/station.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

int query(ibv_qp* qp, int mask) {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr creation{};
    return ibv_query_qp(qp, &attributes, mask, &creation);
}

TEST(EfaDriver, HasTheCountsOfTheCardOnEachDevice) {
    in_a_process([] {
        must(setenv("ANYVERBS_NIC", "efa,efa", 1));
        EXPECT_EQ(limits().max_cq, 512);
        EXPECT_EQ(limits().max_pd, 256);
        EXPECT_EQ(limits().max_cqe, 32768);
        const Device full(0);
        const Device other(1);
        std::vector<Owned<ibv_cq>> queues(512);
        for (auto& queue : queues) queue = full.create_cq(1);
        EXPECT_EQ(refusal(ibv_create_cq(full.context.get(), 1, nullptr, nullptr, 0)), ENOMEM);
        EXPECT_EQ(other.create_cq(12288)->cqe, 16384);
    });
}

TEST(EfaDriver, AnswersOnlyForTheAttributesThatItHas) {
    alone({}, [](Station& station) {
        EXPECT_EQ(query(station.qp.get(), IBV_QP_STATE | IBV_QP_CAP | IBV_QP_QKEY), 0);
        for (const int lacked : {IBV_QP_CUR_STATE, IBV_QP_ACCESS_FLAGS, IBV_QP_PATH_MTU})
            EXPECT_EQ(query(station.qp.get(), lacked), EOPNOTSUPP) << lacked;
    });
}

TEST(EfaDriver, RefusesSendsOnceAQueryHasShownThatTheQueueHasStopped) {
    alone({}, [](Station& station) {
        EXPECT_TRUE(failed_with(station.attempt(station.work(IBV_WR_SEND).from({{8, 8, 1}})), Fault::bad_local_key));
        EXPECT_TRUE(failed_with(station.attempt(station.work(IBV_WR_SEND)), Fault::flushed));
        EXPECT_EQ(state_of(station.qp.get()), IBV_QPS_SQE);
        EXPECT_EQ(station.try_post({station.work(IBV_WR_SEND)}), EINVAL);
    });
}

TEST(EfaDriver, FreesTheSlotOfAnExtendedPollOnlyOnLeavingItsCompletion) {
    alone({}, [](Station& station) {
        for (std::uint32_t i = 0; i < station.capacity.max_recv_wr; ++i) station.receive();
        station.run(station.work(IBV_WR_SEND));
        ibv_poll_cq_attr plain{};
        wait_until([&] { return ibv_start_poll(station.arrivals.get(), &plain) == 0; });
        EXPECT_EQ(post_receive(station.qp.get(), {station.memory.piece(0, 8)}), ENOMEM);
        ibv_end_poll(station.arrivals.get());
        EXPECT_EQ(post_receive(station.qp.get(), {station.memory.piece(0, 8)}), 0);
    });
}

TEST(EfaDriver, CountsOnlyTheEntriesThatGoToTheCard) {
    alone({}, [](Station& station) {
        SrdBlueprint plan({}, station.device.pd.get(), station.send_cq.get(), station.receive_cq());
        plan.common.cap.max_send_sge = 0;
        plan.common.cap.max_inline_data = 32;
        station.qp = own(plan.create());
        station.bring_up();
        station.receive(16);
        Work send = station.work(IBV_WR_SEND).to(station.ah.get(), station.qp->qp_num, test_qkey);
        EXPECT_EQ(send.post(station.qp.get()), EINVAL);
        send.from({station.memory.piece(0, 8), station.memory.piece(8, 8)}).flag(IBV_SEND_INLINE);
        EXPECT_EQ(send.post(station.qp.get()), 0);
        EXPECT_EQ(station.received().byte_len, 16U);
        station.sent();
    });
}

TEST(EfaDriver, RaisesNoEventForAnOverrun) {
    alone({}, [](Station& station) {
        const auto tiny = station.device.create_cq(1);
        const auto qp = own(SrdBlueprint({}, station.device.pd.get(), tiny.get(), tiny.get()).create());
        must(transition_to(IBV_QPS_INIT, station.device, {.type = IBV_QPT_UD}, {}).apply(qp.get()));
        for (int i = 0; i < 4; ++i) must(post_receive(qp.get(), {station.memory.piece(0, 8)}));
        must(move_to(qp.get(), IBV_QPS_ERR));
        EXPECT_TRUE(station.device.stays_quiet());
    });
}

TEST(EfaDriver, RefusesAnAddressThatNobodyHas) {
    if (has_two_hosts()) GTEST_SKIP() << "only the network could tell";
    alone({}, [](Station& station) {
        ibv_ah_attr nowhere = station.device.route_to(station.peer.address);
        nowhere.grh.dgid.raw[12] ^= 0x40U;
        EXPECT_EQ(refusal(ibv_create_ah(station.device.pd.get(), &nowhere)), EINVAL);
    });
}

// libfabric asks for them on every queue pair, and does not try again without.
TEST(EfaDriver, TakesProcessingHints) {
    struct Setters {
        std::uint64_t comp_mask;
        void (*set_hints)(Setters*, std::uint32_t);
    };
    alone({}, [](Station& station) {
        SrdBlueprint plan({}, station.device.pd.get(), station.send_cq.get(), station.receive_cq());
        plan.direct.wr_flags = 1;
        station.qp = own(plan.create());
        station.bring_up();
        station.receive();
        ibv_qp_ex* const builder = ibv_qp_to_qp_ex(station.qp.get());
        auto* const setters = reinterpret_cast<Setters* (*)(ibv_qp_ex*)>(
            dlvsym(RTLD_DEFAULT, "efadv_qp_from_ibv_qp_ex", "EFA_1.6"))(builder);
        ibv_wr_start(builder);
        station.work(IBV_WR_SEND).build(builder);
        ibv_wr_set_ud_addr(builder, station.ah.get(), station.qp->qp_num, test_qkey);
        setters->set_hints(setters, 1);
        must(ibv_wr_complete(builder));
        station.sent();
        station.received();
    });
}

}  // namespace
}  // namespace anyverbs::test
