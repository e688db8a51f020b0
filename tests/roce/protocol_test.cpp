// What each transport delivers over a network that loses, delays and repeats packets.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <set>
#include <span>
#include <thread>
#include <vector>

#include "nic/links/roce/packet.hpp"
#include "nic/links/roce/rx_connection.hpp"
#include "payloads.hpp"
#include "simulation.hpp"

namespace anyverbs::simulation {
namespace {

using namespace nic::roce;

class Reliable : public testing::TestWithParam<TransportType> {
protected:
    Network& network = Network::get();
    const bool ordered = GetParam() != TransportType::srd;
};

// Each request has a place of its own in both regions. Atomics all add to the last word.
TEST_P(Reliable, CarriesEveryOperationExactlyOnceInAnyWeather) {
    constexpr std::uint32_t count = 48;
    constexpr std::size_t place = 50'000;
    constexpr std::array weathers{Weather{}, Weather{.loss = 0.1}, Weather{.duplication = 0.3}, Weather{.delay = 0.05},
                                  Weather{0.2, 0.2, 0.2}};
    constexpr std::array opcodes{IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ,
                                 IBV_WR_ATOMIC_FETCH_AND_ADD};
    for (std::uint64_t seed = 0; seed < weathers.size(); ++seed) {
        SCOPED_TRACE(seed);
        std::minstd_rand random(seed + 1);
        Pair pair(GetParam(), {.mtu = seed % 2 == 0 ? IBV_MTU_1024 : IBV_MTU_4096, .psn = 0xffffff - 100});
        network.reset(weathers.at(seed), seed);
        std::vector<std::pair<ibv_wr_opcode, std::uint32_t>> plan;
        std::size_t receives = 0;
        for (std::uint32_t id = 0; id < count; ++id) {
            const ibv_wr_opcode opcode = opcodes.at(random() % (opcodes.size() - (ordered ? 0 : 1)));
            const std::uint32_t longest = opcode == IBV_WR_SEND_WITH_IMM ? 8900 : place;
            const std::uint32_t length = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8
                                         : random() % 4 == 0                   ? random() % 3 * 1024
                                                                               : random() % longest;
            plan.emplace_back(opcode, length);
            fill((opcode == IBV_WR_RDMA_READ ? pair.far() : std::span(pair.near)).subspan(id * place, length), id);
            if (opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
                pair.post_receive(receives, count * place + receives * 9000, 9000);
                ++receives;
            }
            pair.post(opcode, id, id * place, opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? Pair::size - 8 : id * place,
                      length);
        }
        ASSERT_TRUE(pair.await(count, receives));
        network.run(1000 * millisecond);  // For any duplicate that is still to come.
        pair.poll();
        ASSERT_EQ(pair.sent.size(), count);
        ASSERT_EQ(pair.received.size(), receives);

        std::uint64_t sum = 0;
        std::set<std::uint64_t> seen;
        for (const ibv_wc& wc : pair.sent) {
            const auto [opcode, length] = plan.at(wc.wr_id);
            const std::byte* near = &pair.near[wc.wr_id * place];
            ASSERT_EQ(wc.status, IBV_WC_SUCCESS);
            EXPECT_TRUE(!ordered || wc.wr_id == seen.size());
            EXPECT_TRUE(seen.insert(wc.wr_id).second);
            if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
                EXPECT_EQ(word_at(near), std::exchange(sum, sum + wc.wr_id));
            } else if (opcode != IBV_WR_SEND_WITH_IMM) {
                EXPECT_TRUE(same(near, &pair.far()[wc.wr_id * place], length)) << wc.wr_id;
            }
        }
        EXPECT_EQ(word_at(&pair.far()[Pair::size - 8]), sum);
        for (const ibv_wc& wc : pair.received) {
            const auto [opcode, length] = plan.at(wc.imm_data);
            EXPECT_EQ(wc.byte_len, length);
            EXPECT_TRUE(!ordered || wc.imm_data >= *seen.begin());
            EXPECT_EQ(seen.erase(wc.imm_data), 1U);
            if (ordered) seen.erase(seen.begin(), seen.lower_bound(wc.imm_data));
            EXPECT_TRUE(opcode != IBV_WR_SEND_WITH_IMM ||
                        same(&pair.near[wc.imm_data * place], &pair.far()[count * place + wc.wr_id * 9000], length));
        }
        EXPECT_TRUE(pair.guards_are_intact());
        if (weathers.at(seed).duplication + weathers.at(seed).delay == 0) {
            EXPECT_EQ(Network::counters().resent != 0, weathers.at(seed).loss != 0);
        }
    }
}

TEST_P(Reliable, CarriesMessagesOfSeveralSegments) {
    Pair pair(GetParam(), {.mtu = IBV_MTU_4096});
    network.reset({.loss = 0.02}, 1);
    constexpr std::uint32_t length = Pair::size - 3;
    std::size_t sent = 0;
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ, IBV_WR_SEND_WITH_IMM}) {
        if (opcode == IBV_WR_SEND_WITH_IMM && !ordered) continue;
        fill(opcode == IBV_WR_RDMA_READ ? pair.far().first(length) : std::span(pair.near).first(length), opcode);
        if (opcode != IBV_WR_RDMA_READ) pair.post_receive(0, 0, length);
        pair.post(opcode, 0, 0, 0, length);
        ASSERT_TRUE(pair.await(++sent));
        EXPECT_EQ(pair.sent.back().status, IBV_WC_SUCCESS);
        EXPECT_TRUE(same(pair.near.data(), pair.far().data(), length)) << opcode;
    }
}

// The wait between two tries is in real time.
TEST_P(Reliable, WaitsForAReceiveAndThenDeliversOnce) {
    Pair pair(GetParam());
    network.reset({0.1, 0.3, 0.3}, 2);
    const auto run_until = [&](const auto& done) {
        for (int turn = 0; turn < 50'000 && !done(); ++turn) {
            network.run(5 * millisecond, [&] {
                pair.poll();
                return done();
            });
            std::this_thread::sleep_for(std::chrono::microseconds(50));
        }
    };
    fill(pair.near, 3);
    pair.post(IBV_WR_SEND_WITH_IMM, 0, 0, 0, 5000);
    pair.post(IBV_WR_RDMA_WRITE_WITH_IMM, 1, 8000, 20000, 5000);
    for (std::size_t posted = 0; posted < 2; ++posted) {
        const std::uint64_t before = Network::counters().sent;
        run_until([&] { return Network::counters().sent > before + 100; });
        EXPECT_EQ(pair.sent.size(), posted);
        pair.post_receive(posted, posted * 8000, 8000);
        run_until([&] { return pair.sent.size() > posted; });
    }
    pair.post_receive(2, 0, 8000);
    pair.await(3, 3, 100 * millisecond);
    ASSERT_EQ(pair.sent.size(), 2U);
    ASSERT_EQ(pair.received.size(), 2U);
    EXPECT_EQ(pair.sent[0].status | pair.sent[1].status, IBV_WC_SUCCESS);
    EXPECT_NE(pair.received[0].imm_data, pair.received[1].imm_data);
    EXPECT_TRUE(same(&pair.near[8000], &pair.far()[20000], 5000));
}

TEST_P(Reliable, ReportsAWriteOutsideTheRegionAndMakesNoneOfIt) {
    Pair pair(GetParam());
    network.reset({}, 0);
    fill(pair.near, 1);
    pair.post(IBV_WR_RDMA_WRITE, 0, 0, Pair::size - 4000, 4001);
    pair.post(IBV_WR_RDMA_WRITE, 1, 0, 0, 100);
    ASSERT_TRUE(pair.await(2));
    EXPECT_EQ(pair.sent[0].status, IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(pair.sent[1].status, ordered ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS);
    EXPECT_EQ(std::ranges::count(pair.far().last(4000), std::byte{}), 4000);
    EXPECT_EQ(same(pair.near.data(), pair.far().data(), 100), !ordered);
    EXPECT_TRUE(pair.guards_are_intact());
}

TEST_P(Reliable, GivesUpOnAPartitionOnTimeAndOutlivesAShorterOne) {
    constexpr std::uint64_t by_attributes = 4 * (4096ULL << 14);
    const std::uint64_t allowed = ordered ? by_attributes : 5000 * millisecond;
    Pair pair(GetParam(), {.timeout = 14, .retries = 3});
    pair.post_receive(0, 0, 100);
    network.reset({.loss = 1}, 0);
    pair.post(IBV_WR_SEND_WITH_IMM, 0, 0, 0, 100);
    EXPECT_FALSE(pair.await(1, 0, allowed * 7 / 10));
    network.reset({}, 0);
    ASSERT_TRUE(pair.await(1, 1));
    EXPECT_EQ(pair.sent[0].status, IBV_WC_SUCCESS);

    network.reset({.loss = 1}, 0);
    const std::uint64_t start = network.now();
    pair.post(IBV_WR_RDMA_READ, 1, 0, 0, 100);
    ASSERT_TRUE(pair.await(2));
    EXPECT_EQ(pair.sent[1].status, ordered ? IBV_WC_RETRY_EXC_ERR : IBV_WC_RESP_TIMEOUT_ERR);
    EXPECT_NEAR(network.now() - start, allowed, millisecond);
}

TEST_P(Reliable, GoesOnAfterItsSessionHasExpired) {
    Pair pair(GetParam());
    network.reset({}, 0);
    for (std::size_t count = 1; count <= 3; ++count) {
        pair.post_receive(count, 0, 100);
        pair.post(IBV_WR_SEND_WITH_IMM, count, 0, 0, 100);
        ASSERT_TRUE(pair.await(count, count));
        EXPECT_EQ(pair.sent.back().status, IBV_WC_SUCCESS);
        network.run(count * 40'000 * millisecond);
    }
}

TEST_P(Reliable, ManyConnectionsShareTheRoomOfOneSocket) {
    constexpr std::uint32_t length = 100'000;
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
        std::deque<Pair> pairs;
        while (pairs.size() < 40) pairs.emplace_back(GetParam(), PairOptions{.timeout = 12, .retries = 0}, length);
        network.reset({}, 0);
        std::size_t asked = 0;
        network.set_tap([&](std::span<const std::byte> bytes) {
            const Packet packet = *parse(bytes);
            asked += packet.kind == Kind::read ? packet.total : packet.length;
            return true;
        });
        for (Pair& pair : pairs) pair.post(opcode, 0, 0, 0, length);
        EXPECT_LT(asked, socket_room + length);
        for (Pair& pair : pairs) {
            ASSERT_TRUE(pair.await(1));
            EXPECT_EQ(pair.sent[0].status, IBV_WC_SUCCESS);
        }
        EXPECT_EQ(Network::counters().resent, 0U);
        network.reset({}, 0);
    }
}

TEST(Wire, ConnectionsThatGetNoAnswerStarveNoOther) {
    Network& network = Network::get();
    constexpr std::uint32_t length = 100'000;
    std::deque<Pair> dead;
    while (dead.size() < 40) dead.emplace_back(TransportType::rc, PairOptions{.timeout = 0}, length);
    Pair live(TransportType::rc, {.timeout = 12, .retries = 3});
    network.reset({}, 0);
    for (Pair& pair : dead) {
        ibv_qp_attr reset{.qp_state = IBV_QPS_RESET};
        ASSERT_EQ(ibv_modify_qp(pair.receiver, &reset, IBV_QP_STATE), 0);
        pair.post(IBV_WR_RDMA_READ, 0, 0, 0, length);
    }
    live.post(IBV_WR_RDMA_WRITE, 0, 0, 0, length);
    ASSERT_TRUE(live.await(1));
    EXPECT_EQ(live.sent[0].status, IBV_WC_SUCCESS);
}

TEST(Wire, SrdGoesOnAfterItsPeerIsReset) {
    Pair pair(TransportType::srd);
    Network::get().reset({}, 0);
    for (std::size_t count = 1; count <= 2; ++count) {
        pair.post_receive(count, 0, 100);
        pair.post(IBV_WR_SEND_WITH_IMM, count, 0, 0, 100);
        ASSERT_TRUE(pair.await(count, count));
        EXPECT_EQ(pair.sent.back().status, IBV_WC_SUCCESS);
        pair.restart_receiver();
    }
}

TEST(Wire, SrdRefusalFromADestroyedPeerAcknowledgesNothing) {
    Pair pair(TransportType::srd);
    Network::get().reset({.loss = 1}, 0);
    pair.post(IBV_WR_RDMA_WRITE, 0, 0, 0, 100);
    Network::get().reset({}, 0);
    pair.post(IBV_WR_RDMA_WRITE, 1, 0, 0, 100);
    ASSERT_EQ(ibv_destroy_qp(std::exchange(pair.receiver, nullptr)), 0);
    ASSERT_TRUE(pair.await(2));
    for (const ibv_wc& completion : pair.sent) EXPECT_EQ(completion.status, IBV_WC_REM_INV_RD_REQ_ERR);
}

TEST(Wire, ADeepQueueGivesUpOnASilentPeerAsSoonAsAShallowOne) {
    constexpr std::uint32_t count = 1000;
    for (const TransportType transport : {TransportType::rc, TransportType::dc, TransportType::srd}) {
        Pair pair(transport, {.timeout = 17, .more_sends = count});  // 4.3 s, and SRD waits for 5.
        Network::get().reset({.loss = 1}, 0);
        for (std::uint32_t id = 0; id < count; ++id) pair.post(IBV_WR_RDMA_WRITE, id, 0, 0, 8);
        ASSERT_TRUE(pair.await(count, 0, 6000 * millisecond)) << pair.sent.size();
        std::set<std::uint64_t> failed;
        for (const ibv_wc& completion : pair.sent) {
            if (completion.status != IBV_WC_SUCCESS) failed.insert(completion.wr_id);
        }
        EXPECT_EQ(failed.size(), count);
    }
}

INSTANTIATE_TEST_SUITE_P(Wire, Reliable,
                         testing::Values(TransportType::rc, TransportType::xrc, TransportType::dc, TransportType::srd));

TEST(Wire, AWriteOfSeveralSegmentsReportsItsWholeLength) {
    constexpr std::uint32_t length = 2'500'000;
    for (const TransportType transport : {TransportType::rc, TransportType::dc, TransportType::srd}) {
        Pair pair(transport);
        Network::get().reset({}, 0);
        fill(pair.near, 1);
        pair.post_receive(0, 0, 8);
        pair.post(IBV_WR_RDMA_WRITE_WITH_IMM, 0, 0, 0, length);
        ASSERT_TRUE(pair.await(1, 1));
        EXPECT_EQ(pair.received[0].byte_len, length);
        EXPECT_TRUE(same(pair.near.data(), pair.far().data(), length));
    }
}

TEST(Wire, TheWindowBacksOffUnderLoss) {
    Network& network = Network::get();
    Pair pair(TransportType::rc);
    network.reset({.loss = 0.05}, 4);
    pair.post(IBV_WR_RDMA_WRITE, 0, 0, 0, Pair::size);
    ASSERT_TRUE(pair.await(1));
    // Going back over a window of 1,024 packets for each loss would send each packet some fifty times.
    EXPECT_LT(Network::counters().resent, Pair::size / 1024);
}

TEST(Wire, UcLosesWholeMessagesAndDamagesNone) {
    Network& network = Network::get();
    Pair pair(TransportType::uc, {.psn = 0xffffff - 20});
    network.reset({.loss = 0.1}, 5);
    fill(pair.near, 5);
    for (std::uint32_t id = 0; id < Pair::depth; ++id) {
        pair.post_receive(id, id * 4000, 4000);
        pair.post(IBV_WR_SEND_WITH_IMM, id, id * 4000, 0, 3500);
    }
    pair.await(SIZE_MAX, 0, millisecond);
    EXPECT_EQ(pair.sent.size(), Pair::depth);
    EXPECT_GT(pair.received.size(), 20U);
    EXPECT_LT(pair.received.size(), Pair::depth);
    for (const ibv_wc& wc : pair.received) {
        EXPECT_EQ(wc.byte_len, 3500U);
        EXPECT_TRUE(same(&pair.near[wc.imm_data * 4000], &pair.far()[wc.wr_id * 4000], 3500));
    }
}

// The responder is then ahead of all that the requester sends at first, and says so.
TEST(Wire, GoesOnAfterAStaleNotReady) {
    Network& network = Network::get();
    Pair pair(TransportType::rc);
    network.reset({}, 0);
    network.set_tap([](std::span<const std::byte> bytes) { return parse(bytes)->is_request(); });
    pair.post(IBV_WR_RDMA_WRITE, 0, 0, 0, 30 * 1024);
    network.run(10 * millisecond);  // The window shrinks.
    network.reset({}, 0);
    network.inject({.transport = TransportType::rc,
                    .kind = Kind::acknowledge,
                    .syndrome = syndrome::of({nic::Syndrome::rnr_nak, 1}),
                    .destination = pair.sender->qp_num});
    while (Network::counters().sent == 0) std::this_thread::yield();  // The wait is in real time.
    ASSERT_TRUE(pair.await(1));
    EXPECT_EQ(pair.sent[0].status, IBV_WC_SUCCESS);
}

TEST(Wire, LongEfaDatagramsArriveWholeOrNotAtAll) {
    constexpr std::uint32_t length = 8888;
    constexpr std::size_t place = 9000;
    Network& network = Network::get();
    Pair pair(TransportType::ud, {.on_efa = true});
    network.reset({.loss = 0.1, .duplication = 0.1, .delay = 0.05}, 6);
    fill(pair.near, 6);
    for (std::uint32_t id = 0; id < Pair::depth; ++id) {
        pair.post_receive(id, id * place, place);
        pair.post(IBV_WR_SEND_WITH_IMM, id, id * place, 0, length);
    }
    pair.await(SIZE_MAX, 0, millisecond);
    EXPECT_GT(pair.received.size(), 20U);
    EXPECT_LT(pair.received.size(), Pair::depth);
    for (const ibv_wc& wc : pair.received) {
        EXPECT_EQ(wc.byte_len, sizeof(ibv_grh) + length);
        EXPECT_TRUE(same(&pair.near[wc.imm_data * place], &pair.far()[wc.wr_id * place + sizeof(ibv_grh)], length));
    }
}

TEST(Wire, UnfinishedEfaDatagramsAreBounded) {
    Network& network = Network::get();
    const Pair pair(TransportType::ud, {.on_efa = true});
    network.reset({}, 0);
    const Bytes payload(4096);
    Packet part = pair.request(Kind::send, 0);
    part.transport = TransportType::srd;
    part.is_datagram_part = true;
    part.length = payload.size();
    part.payload = payload.data();
    part.last = false;
    for (part.source = 1; part.source <= 256; ++part.source) network.inject(part);
    network.reset({}, 0);
    network.inject(part);
    EXPECT_EQ(Network::counters().overload, 1U);
    part.first = false;
    for (part.psn = 1; part.psn <= 2; ++part.psn) network.inject(part);
    EXPECT_EQ(Network::counters().malformed, 1U);
}

}  // namespace
}  // namespace anyverbs::simulation
