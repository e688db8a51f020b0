// --chaos takes each of its liberties, and no other.
#include <sys/wait.h>

#include <random>
#include <set>
#include <thread>
#include <tuple>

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

// NCCL polls one word of such a block, and then reads the others.
TEST_F(Chaos, NeverTearsAnAlignedBlockOf64Bytes) {
    in_a_process([] {
        const Loopback pair;
        for (std::uint64_t seed = 1; seed <= 300; ++seed) {
            fill(pair.a.bytes(0, 256), seed);
            pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE, 256));
            for (ibv_wc completion{}; ibv_poll_cq(pair.a.send_cq.get(), 1, &completion) == 0;) {
                for (std::size_t block = 0; block < 256; block += 64) {
                    // A query waits for any copy that the NIC's thread is making.
                    if (!holds(pair.b.bytes(block + 56, 8), seed, block + 56) || pair.b.state() != IBV_QPS_RTS)
                        continue;
                    ASSERT_TRUE(holds(pair.b.bytes(block, 64), seed, block));
                }
            }
        }
    });
}

TEST_F(Chaos, LetsAWriteOvertakeAReadUnlessItIsFenced) {
    const auto reader = [](Side& side) {
        const auto overtakes = [&](std::uint64_t value, unsigned flags) {
            store_word(side.bytes(8), value);
            side.post(side.work(IBV_WR_RDMA_READ).id(1));
            side.post(side.work(IBV_WR_RDMA_WRITE, 8, 8).to(side.peer.memory).id(2).flag(flags));
            const ibv_wc read = side.sent();
            EXPECT_EQ(std::tuple(read.wr_id, read.opcode, read.byte_len), std::tuple(1U, IBV_WC_RDMA_READ, 8U));
            EXPECT_EQ(side.sent().wr_id, 2U);
            const bool overtaken = load_word(side.bytes()) == value;
            side.run(side.work(IBV_WR_RDMA_READ));
            EXPECT_EQ(load_word(side.bytes()), value);
            return overtaken;
        };
        for (std::uint64_t value = 1; value <= 200; ++value) ASSERT_FALSE(overtakes(value, IBV_SEND_FENCE));
        EXPECT_TRUE(
            sometimes([&](std::uint64_t seed) { return overtakes(1000 + seed, seed % 2 == 0 ? IBV_SEND_INLINE : 0); }));
    };
    across({}, reader, [](Side&) {});
    const Settings alone{{"CHAOS", "read-order"}};
    across({}, reader, [](Side&) {});
}

TEST_F(Chaos, AWriteThatHasOvertakenMayHaveItsBufferReused) {
    const Settings checked{{"CHAOS", "read-order"}, {"CHECK", "1"}};
    const std::string text = stderr_of([] {
        const Loopback pair;
        for (std::uint64_t value = 1; value <= 100; ++value) {
            store_word(pair.a.bytes(64), value);
            pair.a.post(pair.a.work(IBV_WR_RDMA_READ));
            pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE, 8, 64).to(pair.a.peer.memory + 64));
            pair.a.receive(8, 128);
            wait_until([&] {
                ibv_wc none{};
                ibv_poll_cq(pair.a.receive_cq.get(), 1, &none);
                return load_word(pair.b.bytes(64)) == value;
            });
            pair.b.post(pair.b.work(IBV_WR_SEND, 8, 256));  // The reply.
            pair.a.received();
            store_word(pair.a.bytes(64), 0);
            pair.a.sent();
            pair.a.sent();
            pair.b.sent();
        }
    });
    EXPECT_FALSE(says(text, "error ["));
}

TEST_F(Chaos, AWriteThatHasOvertakenIsNotTakenForAChangedBuffer) {
    const Settings checked{{"CHAOS", "read-order"}, {"CHECK", "1"}};
    const std::string text = stderr_of([] {
        const Loopback pair;
        fill(pair.a.bytes(64, 8), 1);
        for (int round = 0; round != 100; ++round) {
            pair.a.post(pair.a.work(IBV_WR_RDMA_READ));
            pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE, 8, 64));
            pair.a.sent();
            pair.a.sent();
        }
    });
    EXPECT_FALSE(says(text, "buffer-changed"));
}

TEST_F(Chaos, FillsTheUndefinedFieldsOfAnErrorCompletion) {
    in_a_process([] {
        const Loopback pair;
        for (std::uint64_t id = 0; id < 32; ++id) pair.a.receive(8, 0, id);
        must(move_to(pair.a.qp.get(), IBV_QPS_ERR));
        std::set<ibv_wc_opcode> opcodes;
        for (std::uint64_t id = 0; id < 32; ++id) {
            const ibv_wc flushed = pair.a.received(IBV_WC_WR_FLUSH_ERR);
            EXPECT_EQ(std::pair(flushed.wr_id, flushed.qp_num), std::pair(id, pair.a.qp->qp_num));
            EXPECT_NE(flushed.byte_len, 0U);
            opcodes.insert(flushed.opcode);
        }
        EXPECT_GT(opcodes.size(), 1U);
    });
}

TEST_F(Chaos, TakesOnlyTheLibertiesThatAreChosenAndAFailureNamesThem) {
    const Settings chosen{{"CHAOS", "error-fields,read-order"}, {"SEED", "7"}, {"RUN_RECORD", ""}};
    const Transcript transcript;
    const pid_t child = fork();
    if (child == 0) {
        transcript.take_stderr();
        const Loopback pair;
        for (int i = 0; i < 50; ++i) pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, 4096));
        pair.a.run(pair.a.work(IBV_WR_SEND).from({{0, 8, 1}}), IBV_WC_LOC_PROT_ERR);
        std::exit(1);  // NOLINT(concurrency-mt-unsafe)
    }
    waitpid(child, nullptr, 0);
    EXPECT_TRUE(says(transcript.text(), "--chaos=error-fields --seed 7"));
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
