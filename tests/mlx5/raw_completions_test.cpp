// The completion queues that mlx5dv_init_obj exposes.
#include <bit>

#include "mlx5/raw_queues.hpp"

namespace anyverbs::test {
namespace {

TEST(RawCq, IsLargerThanAskedForAndStartsInvalid) {
    in_a_process([] {
        const Device device;
        for (const std::uint16_t size : {64, 128}) {
            for (const std::uint32_t depth : {1U, 63U, 64U}) {
                const auto cq = create_direct_cq(device.context.get(), depth, size);
                const CompletionRing ring(cq.get());
                EXPECT_EQ(ring.view.cqe_size, size);
                EXPECT_EQ(ring.view.cqe_cnt, std::bit_ceil(depth + 1));
                EXPECT_EQ(ring.view.cqe_cnt, cq->cqe + 1U);
                for (std::uint32_t i = 0; i < ring.view.cqe_cnt; ++i) EXPECT_EQ(ring.entry(i).back(), 0xf0);
            }
        }
    });
}

TEST(RawCq, ExportingOnlyItShowsTheLibrarysWork) {
    in_loopback({}, [](Party& party, Party& peer) {
        CompletionRing ring(peer.receive_cq.get());
        std::uint64_t last_time = 0;
        for (unsigned i = 0; i < 3; ++i) {
            peer.receive(100);
            party.run(party.work(IBV_WR_SEND, 100));
            const Cqe cqe = ring.take(MLX5_CQE_RESP_SEND);
            EXPECT_EQ(cqe.counter(), i);
            EXPECT_GT(cqe.field(48, 8), std::exchange(last_time, cqe.field(48, 8)));
        }
    });
}

TEST(RawCq, IsNotPurgedWhenAQueuePairIsResetOrDestroyed) {
    in_loopback({}, [](Party& party, Party&) {
        Rings rings(party);
        const std::uint32_t number = party.qp->qp_num;
        rings.sends.post(one_sided(party, MLX5_OPCODE_RDMA_WRITE, 8));
        rings.sent.peek();
        must(move_to(party.qp.get(), IBV_QPS_RESET));
        party.qp.reset();
        EXPECT_EQ(load_record(&rings.sent.view.dbrec[0]), 0U);
        EXPECT_EQ(rings.sent.take(MLX5_CQE_REQ).qp_number(), number);
    });
}

TEST(RawCq, KeepsThePayloadOfAQueuePairThatIsReset) {
    in_loopback({}, [](Party& party, Party& peer) {
        const CompletionRing ring(peer.receive_cq.get());
        must(post_receive(peer.qp.get(), {peer.memory.piece(0, 8)}));
        fill(party.bytes(0, 8), 1);
        party.run(party.work(IBV_WR_SEND, 8));
        ring.peek();
        must(move_to(peer.qp.get(), IBV_QPS_RESET));
        peer.received();
        EXPECT_TRUE(holds(peer.bytes(0, 8), 1));
    });
}

TEST(RawCq, OverrunIsAnError) {
    in_loopback({}, [](Party& party, Party&) {
        Rings rings(party);
        const auto failed = [&] { return readable_within({}, party.device.context->async_fd); };
        // The entries are read, but the record never says so.
        for (; !failed(); ++rings.sent.consumed) {
            ASSERT_LE(rings.sent.consumed, rings.sent.view.cqe_cnt);
            rings.sends.post(Wqe(party, MLX5_OPCODE_NOP));
            wait_until([&] { return rings.sent.ready() || failed(); });
        }
        EXPECT_GE(rings.sent.consumed, rings.sent.view.cqe_cnt - 1);
        const ibv_async_event event = party.device.next_event();
        EXPECT_EQ(event.event_type, IBV_EVENT_CQ_ERR);
        EXPECT_EQ(event.element.cq, party.send_cq.get());
    });
}

TEST(RawCq, IsArmedByStores) {
    in_loopback({}, [](Party& party, Party& peer) {
        Rings ours(party);
        Rings theirs(peer);
        const auto send = [&](std::uint8_t flags) {
            theirs.receives.post({peer.memory.piece(0, 100)});
            ours.sends.post(send_of(party, 100, flags));
            theirs.received.peek();
        };
        const auto quiet = [&] { return !readable_within(a_while, peer.channel->fd); };
        const auto notified = [&] {
            EXPECT_EQ(next_notified(peer.channel.get()), peer.receive_cq.get());
            ++theirs.received.events;
            theirs.received.take(MLX5_CQE_RESP_SEND);
        };
        for (int round = 0; round < 5; ++round) {
            theirs.received.arm();
            EXPECT_TRUE(quiet());
            send(0);
            notified();
        }
        send(0);
        EXPECT_TRUE(quiet()) << "one event for each request";
        theirs.received.arm();  // Behind an entry that is there already.
        notified();

        theirs.received.arm(true);
        send(0);
        EXPECT_TRUE(quiet());
        theirs.received.take(MLX5_CQE_RESP_SEND);
        send(solicit_bit);
        notified();
    });
}

TEST(RawCq, TwoThatShareARegisterAreBothArmed) {
    in_loopback({}, [](Party& party, Party& peer) {
        Rings rings(party);
        rings.receives.post({});
        rings.sent.arm();
        rings.received.arm();
        rings.sends.post(Wqe(party, MLX5_OPCODE_NOP));
        EXPECT_EQ(next_notified(party.channel.get()), party.send_cq.get());
        peer.run(peer.work(IBV_WR_SEND, 0));
        EXPECT_EQ(next_notified(party.channel.get()), party.receive_cq.get());
    });
}

}  // namespace
}  // namespace anyverbs::test
