// An unreliable message is judged when it arrives, however long it has waited on the way.
#include <thread>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

// Datagrams that wait half a second for room are dropped. That time must not run on when they have gone.
TEST(Congestion, EndsWithTheQueuePairThatWaited) {
    in_a_process([] {
        must(setenv("ANYVERBS_DIRECT_COPY", "off", 1));
        static constexpr std::size_t count = 300;
        const Options options{.type = IBV_QPT_UD, .depth = 2 * count};
        Child target(connected(options, [](Side& side) {
            side.barrier();
            side.barrier();
            for (std::size_t i = 0; i < count; ++i) side.receive(64);
            side.barrier();
            for (std::size_t i = 0; i < count; ++i) side.received();
        }));
        connected(options, [&](Side& side) {
            const auto send_while_stopped = [&] {
                side.barrier();
                target.stop();
                for (std::size_t i = 0; i < count; ++i) side.post(side.work(IBV_WR_SEND).unsignalled());
            };
            send_while_stopped();
            must(move_to(side.qp.get(), IBV_QPS_RESET));
            side.connect(side.peer);
            target.resume();
            std::this_thread::sleep_for(std::chrono::milliseconds(600));
            side.barrier();
            send_while_stopped();
            target.resume();
        })(target.channel());
    });
}

// The receiver has been polling, so its NIC thread leaves the channel alone for a while.
TEST(LateReceive, DoesNotGetAMessageThatHasAlreadyArrived) {
    for (const ibv_qp_type type : {IBV_QPT_UD, IBV_QPT_UC}) {
        across(
            {.type = type},
            [](Side& side) {
                side.barrier();
                side.run(side.work(IBV_WR_SEND));  // The two have then met.
                for (int round = 0; round < 20; ++round) {
                    side.barrier();
                    side.post(side.work(IBV_WR_SEND));
                    side.barrier();
                    side.sent();
                    side.barrier();
                    side.run(side.work(IBV_WR_SEND, 16));
                }
            },
            [&](Side& side) {
                side.receive(64);
                side.barrier();
                side.received();
                for (int round = 0; round < 20; ++round) {
                    EXPECT_TRUE(stays_empty(side.receive_cq.get()));
                    side.barrier();
                    side.barrier();
                    side.receive(64);
                    side.barrier();
                    ASSERT_EQ(side.received().byte_len, type == IBV_QPT_UD ? 56U : 16U);
                }
            });
    }
}

}  // namespace
}  // namespace anyverbs::test
