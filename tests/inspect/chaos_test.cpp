// --chaos takes each of its liberties, and no other.
#include <random>
#include <thread>

#include "efa/station.hpp"
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

class Chaos : public testing::Test {
    Settings settings_{{"CHAOS", "1"}};
};

// Whether some try shows the liberty. Each try must also check that the rules are kept.
bool sometimes(const std::function<bool(std::uint64_t)>& shows) {
    std::uint64_t seed = 0;
    return happens_within(patience(), [&] { return shows(++seed); });
}

TEST_F(Chaos, ReadsASendBufferLate) {
    in_a_process([] {
        const Loopback pair;
        EXPECT_TRUE(sometimes([&](std::uint64_t seed) {
            clear(pair.a.bytes(0, 8));
            pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE));
            fill(pair.a.bytes(0, 8), seed);
            pair.a.sent();
            return holds(pair.b.bytes(0, 8), seed);
        }));
    });
}

TEST_F(Chaos, ShowsACompletionLate) {
    in_a_process([] {
        const Loopback pair;
        EXPECT_TRUE(sometimes([&](std::uint64_t) {
            pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE));
            std::this_thread::sleep_for(std::chrono::milliseconds(3));
            ibv_wc completion{};
            const bool hidden = ibv_poll_cq(pair.a.send_cq.get(), 1, &completion) == 0;
            if (hidden) pair.a.sent();
            return hidden;
        }));
    });
}

TEST_F(Chaos, NeverHidesWhatAnEventHasAnnounced) {
    in_a_process([] {
        const Loopback pair;
        for (int i = 0; i < 200; ++i) {
            must(ibv_req_notify_cq(pair.a.send_cq.get(), 0));
            pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE));
            ibv_wc completion{};
            ASSERT_EQ(ibv_poll_cq(next_notified(pair.a.channel.get()), 1, &completion), 1);
        }
    });
}

TEST_F(Chaos, LetsQueuePairsOvertakeEachOther) {
    in_a_process([] {
        const Loopback pair;
        Endpoint c(pair.device);
        Endpoint d(pair.device);
        c.connect(d.card());
        d.connect(c.card());
        EXPECT_TRUE(sometimes([&](std::uint64_t seed) {
            fill(pair.a.bytes(0, 8), seed);
            clear(c.bytes(0, 8));
            pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE));
            c.run(c.work(IBV_WR_RDMA_WRITE).to(pair.a.peer.memory));
            pair.a.sent();
            return holds(pair.b.bytes(0, 8), seed);
        }));
    });
}

TEST_F(Chaos, PlacesTheEndOfAWriteFirst) {
    in_a_process([] {
        const Loopback pair;
        EXPECT_TRUE(sometimes([&](std::uint64_t seed) {
            fill(pair.a.bytes(0, 4096), seed);
            pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE, 4096));
            bool seen = false;
            for (ibv_wc completion{}; ibv_poll_cq(pair.a.send_cq.get(), 1, &completion) == 0;)
                seen |= holds(pair.b.bytes(4088, 8), seed, 4088) && !holds(pair.b.bytes(0, 8), seed);
            EXPECT_TRUE(holds(pair.b.bytes(0, 4096), seed));
            return seen;
        }));
    });
}

TEST_F(Chaos, PlacesNoPartOfAWriteThatIsRefused) {
    in_a_process([] {
        for (int i = 0; i < 20; ++i) {
            const Loopback pair;
            pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
            fill(pair.a.bytes(0, 1000), 1);
            pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, 1000).to(pair.a.peer.memory + -8ULL), IBV_WC_REM_ACCESS_ERR);
            EXPECT_TRUE(untouched(pair.b.bytes(0, 1000)));
        }
    });
}

// Of every length and alignment, from two entries or inline, by every route.
TEST_F(Chaos, KeepsWritesWholeAndInOrder) {
    for (const char* direct_copy : {"on", "off"}) {
        const Settings route{{"DIRECT_COPY", direct_copy}};
        across(
            {.bytes = 4 * mib},
            [](Side& side) {
                std::mt19937 random(1);
                fill(side.bytes(0, 2 * mib), 1);
                for (int i = 0; i < 300; ++i) {
                    const std::size_t length = 1 + random() % (i % 30 == 0 ? mib + 999 : i % 2 == 0 ? 5000 : 64);
                    const std::size_t from = random() % 1000;
                    const Remote to = side.peer.memory + random() % 16;
                    const Pieces halves{side.memory.piece(from, length / 2),
                                        side.memory.piece(from + length / 2, length - length / 2)};
                    side.post(side.work(IBV_WR_RDMA_WRITE, length, 7).to(to).unsignalled());
                    side.post(side.work(IBV_WR_RDMA_WRITE)
                                  .from(halves)
                                  .to(to)
                                  .flag(length <= 64 ? IBV_SEND_INLINE : 0)
                                  .unsignalled());
                    side.run(side.work(IBV_WR_RDMA_READ, length, 2 * mib).to(to));
                    ASSERT_TRUE(holds(side.bytes(2 * mib, length), 1, from)) << i;
                }
            },
            [](Side&) {});
    }
}

TEST_F(Chaos, ReordersSrdAndKeepsEachWriteWhole) {
    const Settings efa{{"NIC", "efa"}};
    alone({}, [](Station& station) {
        EXPECT_TRUE(sometimes([&](std::uint64_t seed) {
            fill(station.bytes(0, 8000), seed);
            for (std::size_t i = 0; i < 8; ++i)
                station.post(
                    station.work(IBV_WR_RDMA_WRITE, 1000, i * 1000).to(station.peer.memory + (8000 + i * 1000)).id(i));
            bool reordered = false;
            for (std::size_t i = 0; i < 8; ++i) reordered |= station.sent().wr_id != i;
            EXPECT_TRUE(holds(station.bytes(8000, 8000), seed));
            return reordered && seed > 10;
        }));
    });
}

}  // namespace
}  // namespace anyverbs::test
