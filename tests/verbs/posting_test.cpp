// What the posting calls accept, and when a slot in a queue is free again.
#include <array>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

TEST(Posting, OnlySignalledWorkCompletes) {
    const Loopback pair;
    fill(pair.a.bytes(0, 80), 1);
    for (std::uint64_t id = 0; id < 10; ++id) {
        Work write = pair.a.work(IBV_WR_RDMA_WRITE, 8, 8 * id).id(id);
        pair.a.post(id % 5 == 4 ? write : write.unsignalled());
    }
    EXPECT_EQ(pair.a.sent().wr_id, 4U);
    EXPECT_EQ(pair.a.sent().wr_id, 9U);
    EXPECT_TRUE(holds(pair.b.bytes(0, 80), 1));
    EXPECT_TRUE(stays_empty(pair.a.send_cq.get()));
}

TEST(Posting, SignalAllOverridesTheFlag) {
    const Loopback pair({.signal_all = true});
    EXPECT_EQ(pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).id(6).unsignalled()).wr_id, 6U);
}

TEST(Posting, SendSlotsAreFreedOnlyByPolling) {
    for (const bool builders : {false, true}) {
        const Loopback pair({.builders = builders, .depth = 8});
        const Endpoint& a = pair.a;
        for (std::uint64_t lap = 1; lap <= 3; ++lap) {
            for (std::uint32_t slot = 1; slot < a.capacity.max_send_wr; ++slot) {
                a.post(a.work(IBV_WR_RDMA_WRITE).unsignalled());
            }
            store_word(a.bytes(8), lap);
            a.post(a.work(IBV_WR_RDMA_WRITE, 8, 8));
            wait_until([&] { return load_word(pair.b.bytes(8)) == lap; });
            EXPECT_TRUE(pair.device.stays_quiet());
            ASSERT_EQ(a.try_post(a.work(IBV_WR_RDMA_WRITE)), ENOMEM);
            a.sent();
        }
    }
}

TEST(Posting, UnsignalledWorkAloneFillsTheQueueForGood) {
    const Loopback pair({.depth = 8});
    for (std::uint32_t slot = 0; slot < pair.a.capacity.max_send_wr; ++slot) {
        pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE).unsignalled());
    }
    EXPECT_TRUE(stays_empty(pair.a.send_cq.get()));
    EXPECT_EQ(pair.a.try_post(pair.a.work(IBV_WR_RDMA_WRITE)), ENOMEM);
}

TEST(Posting, FullReceiveQueueRefusesUntilOneIsConsumed) {
    const Loopback pair({.depth = 8});
    for (std::uint32_t slot = 0; slot < pair.b.capacity.max_recv_wr; ++slot) {
        pair.b.receive();
    }
    EXPECT_EQ(post_receive(pair.b.qp.get(), {}), ENOMEM);
    pair.a.run(pair.a.work(IBV_WR_SEND));
    pair.b.received();
    EXPECT_EQ(post_receive(pair.b.qp.get(), {}), 0);
    EXPECT_EQ(post_receive(pair.b.qp.get(), {}), ENOMEM);
}

TEST(Posting, TooMuchForOneSendIsRefused) {
    const Loopback pair;
    const Endpoint& a = pair.a;
    EXPECT_EQ(a.try_post(a.work(IBV_WR_RDMA_WRITE).from(Pieces(a.capacity.max_send_sge + 1, a.memory.piece(0, 1)))),
              ENOMEM);
    EXPECT_EQ(a.try_post(a.work(IBV_WR_RDMA_WRITE, a.capacity.max_inline_data + 1).flag(IBV_SEND_INLINE)), ENOMEM);
    a.run(a.work(IBV_WR_RDMA_WRITE).from(Pieces(a.capacity.max_send_sge, a.memory.piece(0, 1))));
    a.run(a.work(IBV_WR_RDMA_WRITE, a.capacity.max_inline_data).flag(IBV_SEND_INLINE));
}

TEST(Posting, UnknownOpcodeIsRefused) {
    const Loopback pair;
    EXPECT_EQ(pair.a.try_post(pair.a.work(IBV_WR_TSO)), EINVAL);
}

TEST(Posting, SendChainStopsAtTheFirstBadRequest) {
    const Loopback pair;
    const Endpoint& a = pair.a;
    std::array chain{a.work(IBV_WR_RDMA_WRITE).id(0), a.work(IBV_WR_RDMA_READ).id(1),
                     a.work(IBV_WR_RDMA_WRITE, 8UL * kib).flag(IBV_SEND_INLINE), a.work(IBV_WR_RDMA_WRITE).id(3)};
    for (std::size_t i = 1; i < chain.size(); ++i) {
        chain.at(i - 1).request().next = &chain.at(i).request();
    }
    ibv_send_wr* bad = nullptr;
    EXPECT_NE(ibv_post_send(a.qp.get(), &chain[0].request(), &bad), 0);
    EXPECT_EQ(bad, &chain[2].request());
    EXPECT_EQ(a.sent().wr_id, 0U);
    EXPECT_EQ(a.sent().wr_id, 1U);
    EXPECT_EQ(a.run(a.work(IBV_WR_RDMA_WRITE).id(4)).wr_id, 4U);
}

TEST(Posting, ReceiveChainStopsAtTheFirstBadRequest) {
    const Loopback pair;
    Pieces pieces(pair.b.capacity.max_recv_sge + 1, pair.b.memory.piece(0, 8));
    ibv_recv_wr third{3, nullptr, pieces.data(), 1};
    ibv_recv_wr second{2, &third, pieces.data(), static_cast<int>(pieces.size())};
    ibv_recv_wr first{1, &second, pieces.data(), 1};
    ibv_recv_wr* bad = nullptr;
    EXPECT_EQ(ibv_post_recv(pair.b.qp.get(), &first, &bad), EINVAL);
    EXPECT_EQ(bad, &second);
    pair.b.receive(8, 0, 4);
    for (const std::uint64_t id : {1U, 4U}) {
        pair.a.run(pair.a.work(IBV_WR_SEND));
        EXPECT_EQ(pair.b.received().wr_id, id);
    }
}

// A batch that has been opened and given three writes of a filled buffer.
struct Batch : Loopback {
    Batch() : Loopback({.builders = true}), qp(ibv_qp_to_qp_ex(a.qp.get())) {
        fill(a.bytes(0, 24), 1);
        ibv_wr_start(qp);
        for (std::uint64_t id = 0; id < 3; ++id) {
            a.work(IBV_WR_RDMA_WRITE, 8, 8 * id).id(id).build(qp);
        }
    }
    void expect_nothing_posted() const {
        EXPECT_EQ(a.run(a.work(IBV_WR_RDMA_WRITE, 0).id(99)).wr_id, 99U);
        EXPECT_TRUE(untouched(b.bytes()));
    }
    ibv_qp_ex* qp;
};

TEST(Builders, NothingHappensBeforeComplete) {
    const Batch batch;
    EXPECT_TRUE(batch.device.stays_quiet());
    EXPECT_TRUE(untouched(batch.b.bytes()));
    ASSERT_EQ(ibv_wr_complete(batch.qp), 0);
    for (std::uint64_t id = 0; id < 3; ++id) {
        EXPECT_EQ(batch.a.sent().wr_id, id);
    }
    EXPECT_TRUE(holds(batch.b.bytes(0, 24), 1));
}

TEST(Builders, AbortPostsNothing) {
    const Batch batch;
    ibv_wr_abort(batch.qp);
    batch.expect_nothing_posted();
}

TEST(Builders, OneBadRequestCancelsTheBatch) {
    const Batch batch;
    batch.a.work(IBV_WR_RDMA_WRITE, 8UL * kib).flag(IBV_SEND_INLINE).build(batch.qp);
    batch.a.work(IBV_WR_RDMA_WRITE).build(batch.qp);
    EXPECT_NE(ibv_wr_complete(batch.qp), 0);
    batch.expect_nothing_posted();
}

TEST(Builders, OverflowCancelsTheBatch) {
    const Batch batch;
    for (std::uint32_t slot = 0; slot < batch.a.capacity.max_send_wr; ++slot) {
        batch.a.work(IBV_WR_RDMA_WRITE).build(batch.qp);
    }
    EXPECT_NE(ibv_wr_complete(batch.qp), 0);
    batch.expect_nothing_posted();
}

TEST(Builders, ShareTheQueueWithPostSend) {
    const Batch batch;
    ASSERT_EQ(ibv_wr_complete(batch.qp), 0);
    ASSERT_EQ(batch.a.work(IBV_WR_RDMA_READ).id(3).post(batch.a.qp.get()), 0);
    batch.a.post(batch.a.work(IBV_WR_RDMA_READ).id(4));
    for (std::uint64_t id = 0; id < 5; ++id) {
        EXPECT_EQ(batch.a.sent().wr_id, id);
    }
}

TEST(Builders, ExistOnlyWhereAskedForAndPossible) {
    const Device device;
    const Endpoint plain(device);
    EXPECT_EQ(ibv_qp_to_qp_ex(plain.qp.get()), nullptr);
    auto description = describe_qp({.type = IBV_QPT_UD, .builders = true, .more_builders = IBV_QP_EX_WITH_RDMA_READ},
                                   device.pd.get(), plain.send_cq.get(), plain.receive_cq.get());
    EXPECT_EQ(refusal(ibv_create_qp_ex(device.context.get(), &description)), EOPNOTSUPP);
}

}  // namespace
}  // namespace anyverbs::test
