// Peers that are not ready, not there or no longer there.
#include <chrono>
#include <functional>
#include <thread>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

using std::chrono::milliseconds;

// Gives up after two timeouts of 17 ms.
constexpr Options impatient{.timeout = 12, .retries = 1};

TEST(NotReady, LateReceiveLetsEverythingThroughInOrder) {
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM}) {
        across(
            {},
            [&](Side& side) {
                fill(side.bytes(), 1);
                side.post(side.work(opcode, 100).id(1));
                side.post(side.work(IBV_WR_RDMA_WRITE, 100, 100).id(2));
                EXPECT_TRUE(stays_empty(side.send_cq.get()));
                side.barrier();
                EXPECT_EQ(side.sent().wr_id, 1U);
                EXPECT_EQ(side.sent().wr_id, 2U);
                side.barrier();
            },
            [](Side& side) {
                side.barrier();
                EXPECT_TRUE(untouched(side.bytes(100)));
                side.receive(100);
                side.received();
                side.barrier();
                EXPECT_TRUE(holds(side.bytes(0, 200), 1));
            });
    }
}

TEST(NotReady, WaitingDoesNotSpendTransportRetries) {
    across(
        {.timeout = 15, .retries = 1}, [](Side& side) { side.run(side.work(IBV_WR_SEND)); },
        [](Side& side) {
            std::this_thread::sleep_for(milliseconds(400));  // Three timeouts.
            side.receive();
            EXPECT_EQ(side.received().byte_len, 8U);
        });
}

TEST(NotReady, WithoutRetriesTheSendFailsAndIsNeverDelivered) {
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM}) {
        across(
            {.rnr_retries = 0},
            [&](Side& side) {
                side.run(side.work(opcode), IBV_WC_RNR_RETRY_EXC_ERR);
                EXPECT_EQ(side.state(), IBV_QPS_ERR);
                side.barrier();
            },
            [](Side& side) {
                side.barrier();
                side.receive();
                EXPECT_TRUE(stays_empty(side.receive_cq.get()));
                EXPECT_EQ(side.state(), IBV_QPS_RTS);
            });
    }
}

TEST(NotReady, ReceivePostedInTimeNeedsNoRetries) {
    across(
        {.rnr_retries = 0},
        [](Side& side) {
            for (int round = 0; round < 300; ++round) {
                side.barrier();
                side.run(side.work(IBV_WR_SEND));
            }
        },
        [](Side& side) {
            for (std::uint64_t round = 0; round < 300; ++round) {
                side.receive(8, 0, round);
                side.barrier();
                EXPECT_EQ(side.received().wr_id, round);
            }
        });
}

TEST(NotReady, RetriesWaitAsLongAsTheResponderAsks) {
    const auto requester = [](Side& side) {
        const auto start = Clock::now();
        side.run(side.work(IBV_WR_SEND), IBV_WC_RNR_RETRY_EXC_ERR);
        EXPECT_GE(Clock::now() - start, milliseconds(3 * 20));
    };
    in_two_processes(connected({.rnr_retries = 3, .rnr_timer = 1}, requester),
                     connected({.rnr_timer = 22}, [](Side&) {}));  // 20.48 ms.
}

TEST(NotReady, ReceiveBetweenRetriesRescuesTheSend) {
    across(
        {.rnr_retries = 6, .rnr_timer = 29},  // 246 ms.
        [](Side& side) {
            side.post(side.work(IBV_WR_SEND));
            EXPECT_TRUE(stays_empty(side.send_cq.get()));
            side.barrier();
            side.sent();
        },
        [](Side& side) {
            side.barrier();
            side.receive();
            side.received();
        });
}

// Connects with one attribute of the requester changed, and expects a write and a send to get nowhere.
void expect_no_answer(const std::function<void(ibv_qp_attr&)>& change) {
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE}) {
        across_unconnected(
            impatient,
            [&](Side& side) {
                for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
                    Transition step = transition_to(state, side.device, side.options, side.peer.address);
                    change(step.attributes);
                    must(step.apply(side.qp.get()));
                }
                fill(side.bytes(0, 8), 1);
                side.barrier();
                side.run(side.work(opcode), IBV_WC_RETRY_EXC_ERR);
                EXPECT_EQ(side.state(), IBV_QPS_ERR);
                side.barrier();
            },
            [](Side& side) {
                side.connect(side.peer);
                side.receive();
                side.barrier();
                side.barrier();
                EXPECT_TRUE(untouched(side.bytes()));
                EXPECT_EQ(side.state(), IBV_QPS_RTS);
            });
    }
}

TEST(NoAnswer, WrongQueuePairNumber) {
    expect_no_answer([](ibv_qp_attr& attributes) { attributes.dest_qp_num ^= 0x800; });
}

TEST(NoAnswer, SequenceNumberAhead) {
    expect_no_answer([](ibv_qp_attr& attributes) { attributes.sq_psn = 1000; });
}

// Ethernet has no counterpart: a GID that nobody owns would have to be looked for on the real network.
TEST(NoAnswer, WrongLid) {
    SKIP_UNLESS(!Device().ethernet());
    expect_no_answer([](ibv_qp_attr& attributes) { attributes.ah_attr.dlid = 0xbffe; });
}

TEST(NoAnswer, FailsNoSoonerThanTheTimersAllow) {
    across_unconnected(
        {.timeout = 14, .retries = 2},
        [](Side& side) {
            side.connect(side.peer);
            const auto start = Clock::now();
            side.post(side.work(IBV_WR_RDMA_READ).id(1));
            side.post(side.work(IBV_WR_SEND).id(2));
            EXPECT_EQ(side.sent(IBV_WC_RETRY_EXC_ERR).wr_id, 1U);
            EXPECT_GE(Clock::now() - start, milliseconds(3 * 60));  // 67 ms each, less a coarse clock's tick.
            EXPECT_EQ(side.sent(IBV_WC_WR_FLUSH_ERR).wr_id, 2U);
        },
        [](Side&) {});
}

TEST(NoAnswer, TimeoutZeroWaitsForEver) {
    across_unconnected(
        {.timeout = 0, .retries = 0},
        [](Side& side) {
            side.connect(side.peer);
            side.post(side.work(IBV_WR_SEND));
            EXPECT_TRUE(stays_empty(side.send_cq.get()));
        },
        [](Side&) {});
}

TEST(NoAnswer, RetriesReachAResponderThatConnectsLate) {
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM}) {
        across_unconnected(
            {.timeout = 16},
            [&](Side& side) {
                side.connect(side.peer);
                fill(side.bytes(0, 8), 1);
                side.post(side.work(opcode));
                EXPECT_TRUE(stays_empty(side.send_cq.get()));
                side.barrier();
                side.barrier();  // The retry is the NIC's job, not the poll's.
                side.sent();
            },
            [](Side& side) {
                side.connect(side.peer, IBV_QPS_INIT);
                side.receive();
                side.barrier();
                EXPECT_TRUE(untouched(side.bytes()));
                side.connect(side.peer);
                side.received();
                EXPECT_TRUE(holds(side.bytes(0, 8), 1));
                side.barrier();
            });
    }
}

class Departure : public testing::TestWithParam<Memory> {
protected:
    static void expect_unreachable(const std::function<void(Side&)>& leave, ibv_wr_opcode opcode) {
        across(
            {.memory = GetParam(), .timeout = 13, .retries = 5},
            [&](Side& side) {
                side.run(side.work(IBV_WR_RDMA_WRITE));
                side.barrier();
                fill(side.bytes(0, 8), 1);
                side.barrier();
                side.run(side.work(opcode), IBV_WC_RETRY_EXC_ERR);
                side.barrier();
            },
            [&](Side& side) {
                side.receive();
                side.barrier();
                leave(side);
                side.barrier();
                side.barrier();
                EXPECT_TRUE(untouched(side.bytes()));
            });
    }
};

TEST_P(Departure, DestroyedQueuePair) {
    expect_unreachable([](Side& side) { side.qp.reset(); }, IBV_WR_SEND);
    expect_unreachable([](Side& side) { side.qp.reset(); }, IBV_WR_RDMA_WRITE);
}

TEST_P(Departure, QueuePairInError) {
    expect_unreachable([](Side& side) { must(move_to(side.qp.get(), IBV_QPS_ERR)); }, IBV_WR_RDMA_WRITE);
}

TEST_P(Departure, KilledProcess) {
    const Options options{.memory = GetParam(), .timeout = 13, .retries = 5};
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE}) {
        in_a_process([&] {
            Child victim(connected(options, [](Side& side) {
                side.receive();
                side.receive();
                side.barrier();
            }));
            const Device device;
            Endpoint end(device, options);
            end.connect(victim.channel());
            end.run(end.work(opcode));
            victim.kill();
            end.run(end.work(opcode), IBV_WC_RETRY_EXC_ERR);
            EXPECT_EQ(end.state(), IBV_QPS_ERR);
        });
    }
}

TEST_P(Departure, KilledInMidTransfer) {
    const Options options{.bytes = mib, .memory = GetParam(), .timeout = 14, .retries = 3};
    Child victim(connected(options, [](Side& side) { side.barrier(); }));
    const Device device;
    Endpoint end(device, options);
    end.connect(victim.channel());
    end.post(end.work(IBV_WR_RDMA_WRITE, mib / 4));
    end.post(end.work(IBV_WR_SEND, mib));  // The victim has no receive, so this cannot finish.
    end.sent();
    victim.kill();
    end.sent(IBV_WC_RETRY_EXC_ERR);
}

// Shared memory without a name, so that a killed process leaves no file.
INSTANTIATE_TEST_SUITE_P(NoAnswer, Departure, testing::Values(Memory::ordinary, Memory::memfd),
                         [](const auto& memory) { return name_of(memory.param); });

}  // namespace
}  // namespace anyverbs::test
