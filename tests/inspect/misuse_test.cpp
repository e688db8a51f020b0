// Calls on which a card's library would crash, hang or lose work: each fails here, and says so.
#include <cerrno>
#include <cstdint>
#include <string>

#include "efa/station.hpp"
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

class Misuse : public testing::TestWithParam<const char*> {
    Settings settings_{{"QUIET", "0"}, {"EXPLAIN", "all"}, {"NIC", GetParam()}};
};
INSTANTIATE_TEST_SUITE_P(On, Misuse, testing::Values("generic", "mlx5"),
                         [](const auto& nic) { return std::string(nic.param); });

// With `count` flushed receives to be polled.
struct Flushed {
    explicit Flushed(std::uint64_t wc_flags, int count = 2) {
        ibv_cq_init_attr_ex wanted{.cqe = 8, .wc_flags = wc_flags};
        cq = own(ibv_create_cq_ex(device.context.get(), &wanted));
        qp = create_qp(device.context.get(), describe_qp({}, device.pd.get(), plain(), plain()));
        bring_up(qp.get(), device, {}, {}, IBV_QPS_INIT);
        for (int i = 0; i < count; ++i) must(post_receive(qp.get(), {}));
        must(move_to(qp.get(), IBV_QPS_ERR));
    }
    [[nodiscard]] ibv_cq* plain() const { return ibv_cq_ex_to_cq(cq.get()); }
    [[nodiscard]] int start() const {
        ibv_poll_cq_attr attributes{};
        return ibv_start_poll(cq.get(), &attributes);
    }

    Device device;
    Owned<ibv_cq_ex> cq;
    Owned<ibv_qp> qp;
};

int batch(const Endpoint& end, const std::function<void(ibv_qp_ex*)>& build) {
    ibv_qp_ex* const builder = ibv_qp_to_qp_ex(end.qp.get());
    ibv_wr_start(builder);
    builder->wr_flags = IBV_SEND_SIGNALED;
    build(builder);
    return ibv_wr_complete(builder);
}

TEST_P(Misuse, ReaderThatWasNotAskedForEndsThePolling) {
    const std::string text = stderr_of([] {
        const Flushed flushed(IBV_WC_EX_WITH_QP_NUM);
        must(flushed.start());
        EXPECT_EQ(ibv_wc_read_qp_num(flushed.cq.get()), flushed.qp->qp_num);
        EXPECT_EQ(ibv_wc_read_byte_len(flushed.cq.get()), 0U);
        EXPECT_EQ(ibv_next_poll(flushed.cq.get()), EINVAL);
        ibv_end_poll(flushed.cq.get());
        EXPECT_EQ(flushed.start(), EINVAL);
    });
    EXPECT_TRUE(says(text, "ibv_wc_read_byte_len needs IBV_WC_EX_WITH_BYTE_LEN"));
    EXPECT_EQ(count_in(text, "QP_NUM"), 0U);
}

TEST_P(Misuse, NullArguments) {
    const std::string text = stderr_of([] {
        const Flushed flushed(0);
        ibv_wc completion{};
        ibv_ah_attr address{};
        EXPECT_EQ(ibv_start_poll(flushed.cq.get(), nullptr), EINVAL);
        EXPECT_EQ(ibv_dereg_mr(nullptr), EINVAL);
        EXPECT_EQ(ibv_init_ah_from_wc(flushed.device.context.get(), port_number, &completion, nullptr, &address), -1);
        ibv_free_device_list(nullptr);
    });
    EXPECT_EQ(count_in(text, "is null, and on hardware the call would crash"), 4U) << text;
}

TEST_P(Misuse, BuilderNeedsEachOfItsSettersOnce) {
    const std::string text = stderr_of([] {
        const Loopback pair({.builders = true});
        const ibv_sge piece = pair.a.memory.piece(0, 8);
        const auto set_data = [&](ibv_qp_ex* builder) {
            ibv_wr_set_sge(builder, piece.lkey, piece.addr, piece.length);
        };
        pair.b.receive();
        EXPECT_EQ(batch(pair.a, [](ibv_qp_ex* builder) { ibv_wr_send_imm(builder, 1); }), EINVAL);
        EXPECT_EQ(
            batch(pair.a, [&](ibv_qp_ex* builder) { ibv_wr_send(builder), ibv_wr_send(builder), set_data(builder); }),
            EINVAL);
        EXPECT_EQ(
            batch(pair.a, [&](ibv_qp_ex* builder) { ibv_wr_send(builder), set_data(builder), set_data(builder); }),
            EINVAL);
        EXPECT_EQ(batch(pair.a,
                        [&](ibv_qp_ex* builder) {
                            ibv_wr_send(builder), set_data(builder), ibv_wr_set_xrc_srqn(builder, 1);
                        }),
                  EINVAL);
        EXPECT_TRUE(stays_empty(pair.b.receive_cq.get()));
        EXPECT_EQ(
            batch(pair.a, [](ibv_qp_ex* builder) { ibv_wr_send(builder), ibv_wr_set_sge_list(builder, 0, nullptr); }),
            0);
        EXPECT_EQ(pair.b.received().byte_len, 0U);
    });
    EXPECT_TRUE(says(text, "has no data setter"));
    EXPECT_TRUE(says(text, "set twice"));
    EXPECT_TRUE(says(text, "the address setter of another type"));
}

TEST_P(Misuse, AcknowledgementOfOneKindDoesNotServeForTheOther) {
    const Settings check{{"CHECK", "1"}, {"IGNORE", "cq-overrun"}};
    const std::string text = stderr_of([] {
        const Flushed flushed(0, 40);
        ibv_async_event event{};
        must(ibv_get_async_event(flushed.device.context.get(), &event));
        ASSERT_EQ(event.event_type, IBV_EVENT_CQ_ERR);
        ibv_ack_cq_events(flushed.plain(), 1);
    });
    EXPECT_TRUE(says(text, "error [unacknowledged-events]"));
}

TEST_P(Misuse, CheckFindsACallThatWouldWaitForAnOpenPoll) {
    const Settings check{{"CHECK", "1"}};
    const std::string text = stderr_of([] {
        const Flushed flushed(0);
        ibv_wc completion{};
        must(flushed.start());
        ibv_end_poll(flushed.cq.get());
        must(flushed.start());
        EXPECT_EQ(ibv_poll_cq(flushed.plain(), 1, &completion), 0);
        ibv_end_poll(flushed.cq.get());
        EXPECT_EQ(ibv_poll_cq(flushed.plain(), 1, &completion), 0);
    });
    EXPECT_EQ(count_in(text, "error [misuse]: ibv_poll_cq comes between ibv_start_poll and ibv_end_poll"), 1U) << text;
}

TEST_P(Misuse, CheckAdvisesAChildToLeaveItsParentsObjectsAlone) {
    const Settings check{{"CHECK", "1"}};
    const std::string text = stderr_of([] {
        const Device device;
        auto inherited = device.create_cq(1);
        in_a_process([&] {
            device.create_cq(1).reset();
            inherited.reset();
        });
    });
    EXPECT_EQ(count_in(text, "advice [misuse]: a forked child destroys a completion queue"), 1U) << text;
}

TEST(MisuseOfEfa, QueuePairWithNoReceiveEntries) {
    const Settings efa{{"QUIET", "0"}, {"EXPLAIN", "all"}, {"NIC", "efa"}};
    EXPECT_TRUE(says(stderr_of([] {
                         const Device device;
                         const auto cq = device.create_cq(1);
                         SrdBlueprint plan({}, device.pd.get(), cq.get(), cq.get());
                         plan.common.cap.max_recv_wr = plan.common.cap.max_recv_sge = 0;
                         EXPECT_EQ(refusal(plan.create()), EINVAL);
                     }),
                     "would crash by dividing by it"));
}

}  // namespace
}  // namespace anyverbs::test
