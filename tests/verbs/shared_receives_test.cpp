// Shared receive queues.
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

constexpr Options shared{.shared_receives = true};

ibv_srq_attr attributes_of(ibv_srq* srq) {
    ibv_srq_attr attributes{};
    must(ibv_query_srq(srq, &attributes));
    return attributes;
}

// A second queue pair on an endpoint's shared receive queue and completion queues.
Owned<ibv_qp> sibling_of(const Endpoint& end) {
    auto description = describe_qp(end.options, end.device.pd.get(), end.send_cq.get(), end.receive_cq.get());
    description.srq = end.srq.get();
    return create_qp(end.device.context.get(), description);
}

TEST(SharedReceives, ServeSeveralProcesses) {
    static constexpr std::size_t each = 60;
    static constexpr std::size_t slot = 50UL * kib;
    static constexpr Options options{.bytes = 4 * slot, .shared_receives = true, .rnr_timer = 1};
    const auto size_of = [](std::size_t message) { return message % 5 == 0 ? slot : message; };
    const Part sender = connected(options, [&](Side& side) {
        for (std::size_t message = 0; message < each; ++message) {
            fill(side.bytes(0, size_of(message)), message);
            side.run(side.work(IBV_WR_SEND, size_of(message)));
        }
    });
    Child first(sender);
    Child second(Host::same, sender);
    const Device device;
    Endpoint end(device, options);
    const auto sibling = sibling_of(end);
    end.connect(first.channel());
    bring_up(sibling.get(), device, options, second.channel().exchange(Card{device.address(sibling->qp_num)}).address);
    second.channel().barrier();
    for (std::size_t id = 0; id < 4; ++id) {
        end.receive(slot, id * slot, id);
    }
    std::size_t from_first = 0;
    std::size_t from_second = 0;
    while (from_first + from_second < 2 * each) {
        const ibv_wc got = end.received();
        const std::size_t message = (got.qp_num == sibling->qp_num ? from_second : from_first)++;
        ASSERT_EQ(got.byte_len, size_of(message));
        ASSERT_TRUE(holds(end.bytes(got.wr_id * slot, got.byte_len), message));
        end.receive(slot, got.wr_id * slot, got.wr_id);
    }
    EXPECT_EQ(from_first, each);
    first.channel().barrier();
    second.channel().barrier();
}

TEST(SharedReceives, ServeDatagrams) {
    const Loopback pair({.type = IBV_QPT_UD, .shared_receives = true});
    pair.b.receive(kib, 0, 3);
    pair.a.run(pair.a.work(IBV_WR_SEND));
    EXPECT_EQ(pair.b.received().wr_id, 3U);
}

TEST(SharedReceives, EmptyQueueIsNotReady) {
    const Loopback pair({.shared_receives = true, .rnr_retries = 1});
    pair.a.run(pair.a.work(IBV_WR_SEND), IBV_WC_RNR_RETRY_EXC_ERR);
}

TEST(SharedReceives, HaveLimits) {
    const Loopback pair(shared);
    const auto attempt = [&](int depth, int pieces) {
        ibv_srq_init_attr description{.attr = {static_cast<std::uint32_t>(depth), static_cast<std::uint32_t>(pieces)}};
        return refusal(ibv_create_srq(pair.device.pd.get(), &description));
    };
    EXPECT_EQ(attempt(limits().max_srq_wr + 1, 1), EINVAL);
    EXPECT_EQ(attempt(1, 4 * limits().max_srq_sge), EINVAL);
    ibv_srq* const srq = pair.b.srq.get();
    const ibv_srq_attr granted = attributes_of(srq);
    EXPECT_GE(granted.max_wr, shared.depth);
    EXPECT_EQ(post_receive(srq, Pieces(granted.max_sge + 1, pair.b.memory.piece(0, 1))), EINVAL);
    for (std::uint32_t slot = 0; slot < granted.max_wr; ++slot) {
        pair.b.receive();
    }
    EXPECT_EQ(post_receive(srq, {}), ENOMEM);
    EXPECT_EQ(post_receive(pair.b.qp.get(), {}), EINVAL);
}

TEST(SharedReceives, WarnOnceWhenTheyFallBelowTheLimit) {
    across(
        shared,
        [](Side& side) {
            for (const int messages : {2, 1, 1}) {
                side.barrier();
                for (int i = 0; i < messages; ++i) {
                    side.run(side.work(IBV_WR_SEND));
                }
            }
        },
        [](Side& side) {
            for (std::uint64_t id = 0; id < 5; ++id) {
                side.receive(8, 0, id);
            }
            ibv_srq_attr limit{.srq_limit = 2 * attributes_of(side.srq.get()).max_wr};
            EXPECT_EQ(ibv_modify_srq(side.srq.get(), &limit, IBV_SRQ_LIMIT), EINVAL);
            limit.srq_limit = 3;
            must(ibv_modify_srq(side.srq.get(), &limit, IBV_SRQ_LIMIT));
            EXPECT_EQ(attributes_of(side.srq.get()).srq_limit, 3U);
            side.barrier();
            EXPECT_EQ(side.received().wr_id, 0U);
            EXPECT_EQ(side.received().wr_id, 1U);
            EXPECT_TRUE(side.device.stays_quiet());
            side.barrier();
            const ibv_async_event event = side.device.next_event();
            EXPECT_EQ(event.event_type, IBV_EVENT_SRQ_LIMIT_REACHED);
            EXPECT_EQ(event.element.srq, side.srq.get());
            EXPECT_EQ(attributes_of(side.srq.get()).srq_limit, 0U);
            side.barrier();
            side.received();
            side.received();
            EXPECT_TRUE(side.device.stays_quiet());
        });
}

TEST(SharedReceives, AreNotFlushedWithAQueuePair) {
    const Loopback pair(shared);
    const auto sibling = sibling_of(pair.b);
    bring_up(sibling.get(), pair.device, shared, pair.device.address(sibling->qp_num));
    pair.b.receive(8, 0, 4);
    must(move_to(sibling.get(), IBV_QPS_ERR));
    pair.a.run(pair.a.work(IBV_WR_SEND));
    EXPECT_EQ(pair.b.received().wr_id, 4U);
}

TEST(SharedReceives, QueuePairInErrorSaysThatItHasTakenItsLast) {
    const Loopback pair(shared);
    must(move_to(pair.b.qp.get(), IBV_QPS_ERR));
    const ibv_async_event event = pair.device.next_event();
    EXPECT_EQ(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
    EXPECT_EQ(event.element.qp, pair.b.qp.get());
}

TEST(SharedReceives, CanGrow) {
    SKIP_UNLESS(offers(IBV_DEVICE_SRQ_RESIZE));
    const Loopback pair({.depth = 4, .shared_receives = true});
    pair.b.receive(8, 0, 0);
    ibv_srq_attr larger{.max_wr = 40};
    must(ibv_modify_srq(pair.b.srq.get(), &larger, IBV_SRQ_MAX_WR));
    for (std::uint64_t id = 1; id < 40; ++id) {
        pair.b.receive(8, 0, id);
    }
    for (std::uint64_t id = 0; id < 40; ++id) {
        pair.a.run(pair.a.work(IBV_WR_SEND));
        EXPECT_EQ(pair.b.received().wr_id, id);
    }
}

}  // namespace
}  // namespace anyverbs::test
