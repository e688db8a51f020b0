// A completion tells the truth: work that has been flushed or destroyed does not land later.
#include <unistd.h>

#include <thread>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

enum class Ending : std::uint8_t { flush, reset, destroy };

void end_with(Ending ending, Endpoint& end) {
    if (ending == Ending::destroy) return end.qp.reset();
    must(move_to(end.qp.get(), ending == Ending::flush ? IBV_QPS_ERR : IBV_QPS_RESET));
    if (ending == Ending::flush) end.sent(IBV_WC_WR_FLUSH_ERR);
}

void expect_nothing_to_land(ibv_qp_type type, ibv_wr_opcode opcode, std::uint32_t size, Ending ending) {
    const Options options{.type = type, .bytes = mib};
    Child target(connected(options, [](Side& side) {
        side.receive(mib);
        side.barrier();
        side.barrier();
        EXPECT_TRUE(stays_empty(side.receive_cq.get()));
        EXPECT_TRUE(untouched(side.bytes()));
    }));
    connected(options, [&](Side& side) {
        side.barrier();
        fill(side.bytes(), 1);
        std::this_thread::sleep_for(a_while);
        target.stop();
        Work work = side.work(opcode, size);
        side.post(opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? work.operands(1) : work);
        end_with(ending, side);
        target.resume();
        side.barrier();
    })(target.channel());
}

TEST(Recall, WorkForAPausedPeerDoesNotLandAfterItsEnd) {
    for (const Ending ending : {Ending::flush, Ending::reset, Ending::destroy}) {
        SCOPED_TRACE(static_cast<int>(ending));
        const auto attempt = [&](ibv_qp_type type, ibv_wr_opcode opcode, std::uint32_t size) {
            in_a_process([&] {
                setenv("ANYVERBS_DIRECT_COPY", "off", 1);  // So that the work has to wait for the peer.
                expect_nothing_to_land(type, opcode, size, ending);
            });
        };
        for (const std::uint32_t size : {8U, 5000U, mib}) attempt(IBV_QPT_RC, IBV_WR_SEND, size);
        attempt(IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM, 8);
        attempt(IBV_QPT_RC, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
        attempt(IBV_QPT_UC, IBV_WR_SEND, 8);
    }
}

TEST(Recall, LastMessageWithinOneProcessArrivesThoughItsSenderIsDestroyedAtOnce) {
    in_a_process([] {
        for (int round = 0; round < 20; ++round) {
            Loopback pair;
            pair.b.receive();
            fill(pair.a.bytes(0, 8), 1);
            pair.a.post(pair.a.work(IBV_WR_SEND));
            pair.a.qp.reset();
            pair.b.received();
        }
    });
}

// The peer is in the middle of the stream when it ends.
TEST(Recall, NothingLandsOnceAStreamHasBeenFlushed) {
    for (int round = 0; round < 20; ++round) {
        across(
            {},
            [](Side& side) {
                for (int count = 0; count < 60; ++count) side.post(side.work(IBV_WR_ATOMIC_FETCH_AND_ADD).operands(1));
                must(move_to(side.qp.get(), IBV_QPS_ERR));
                side.barrier();
            },
            [](Side& side) {
                side.barrier();
                const std::uint64_t sum = load_word(side.bytes());
                std::this_thread::sleep_for(std::chrono::milliseconds(2));
                EXPECT_EQ(load_word(side.bytes()), sum);
            });
    }
}

// Each fails while it serves the other, with work of its own to take back.
TEST(Recall, TwoEndsThatRefuseEachOtherDoNotWaitForEachOther) {
    const auto role = [](Side& side) {
        side.receive(8);
        side.barrier();
        for (int count = 0; count < 32; ++count) side.post(side.work(IBV_WR_SEND, kib));
        for (int count = 0; count < 32; ++count) EXPECT_NE(next(side.send_cq.get()).status, IBV_WC_SUCCESS);
    };
    for (int round = 0; round < 20; ++round) across({.timeout = 10}, role, role);
}

}  // namespace
}  // namespace anyverbs::test
