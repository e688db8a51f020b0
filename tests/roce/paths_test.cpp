// The protocol on real paths: long ones, routed ones, and those whose sender is paused.
#include <gtest/gtest.h>

#include <span>

#include "nic/links/roce/packet.hpp"
#include "nic/protocol/request.hpp"
#include "simulation.hpp"

namespace anyverbs::simulation {
namespace {

constexpr PairOptions usual{.timeout = 14};  // 67 ms, as most programs have it.

class Path : public testing::TestWithParam<TransportType> {
protected:
    Network& network = Network::get();
};

TEST_P(Path, CarriesMegabytesInAFewRoundTripsAndSendsThemOnce) {
    for (const std::uint64_t trip : {1 * millisecond, 20 * millisecond, 200 * millisecond}) {
        for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
            SCOPED_TRACE(testing::Message() << trip / millisecond << " ms, opcode " << opcode);
            network.run(30'000 * millisecond);  // Until the link has forgotten how far the host was.
            Pair pair(GetParam(), usual);
            network.reset({.distance_ns = trip / 2}, 0);
            const std::uint64_t start = network.now();
            pair.post(opcode, 0, 0, 0, Pair::size);
            ASSERT_TRUE(pair.await(1));
            EXPECT_EQ(pair.sent[0].status, IBV_WC_SUCCESS);
            EXPECT_LT((network.now() - start) / trip, 25U);
            EXPECT_LT(Network::counters().resent, Pair::size / 1024 / 10);
        }
    }
}

TEST_P(Path, PauseOfTheSenderIsNoSilenceOfItsPeer) {
    for (const std::uint64_t pause : {700 * millisecond, 100'000 * millisecond}) {
        Pair pair(GetParam(), usual);
        network.reset({.loss = 1}, 0);  // As if it had been stopped before the packets left.
        pair.post(IBV_WR_RDMA_WRITE, 0, 0, 0, 100'000);
        network.pause(pause);
        network.reset({}, 0);
        ASSERT_TRUE(pair.await(1));
        EXPECT_EQ(pair.sent[0].status, IBV_WC_SUCCESS);
    }
}

INSTANTIATE_TEST_SUITE_P(Wire, Path,
                         testing::Values(TransportType::rc, TransportType::xrc, TransportType::dc, TransportType::srd));

TEST(Wire, ConnectionsLeaveTheHopLimitToTheRoute) {
    Network& network = Network::get();
    for (const TransportType transport :
         {TransportType::rc, TransportType::uc, TransportType::xrc, TransportType::srd}) {
        Pair pair(transport);
        network.reset({}, 0);
        pair.post(IBV_WR_RDMA_WRITE, 0, 0, 0, 8);
        EXPECT_EQ(network.last_hop_limit(), 0);
        ASSERT_TRUE(pair.await(1));
        EXPECT_EQ(network.last_hop_limit(), 0);
    }
}

TEST(Wire, RepeatedXrcReadIsHeldToTheDomainOfItsOwnQueue) {
    Network& network = Network::get();
    Pair pair(TransportType::xrc, usual);
    network.reset({}, 0);
    network.set_tap([lost = false](std::span<const std::byte> bytes) mutable {
        return nic::roce::parse(bytes)->kind != nic::roce::Kind::read_response || std::exchange(lost, true);
    });
    pair.post(IBV_WR_RDMA_READ, 0, 0, 0, 8);
    pair.post_foreign_read(1);
    ASSERT_TRUE(pair.await(2));
    for (const ibv_wc& wc : pair.sent) EXPECT_EQ(wc.status, IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace anyverbs::simulation
