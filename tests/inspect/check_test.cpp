// The edges of --check: what it must let pass, and the less usual ways to a finding. examples/bugs has the usual ones.
#include <thread>

#include "efa/station.hpp"
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

// The findings that the tests provoke must not fail the run.
class Check : public testing::Test {
    Settings settings_{{"RUN_RECORD", ""}};
};

std::string stderr_across(const Options& options, const Role& first, const Role& second) {
    return stderr_of([&] { across(options, first, second); });
}

TEST_F(Check, LetsABufferBeReusedOnceThePeerHasAnswered) {
    const auto ping_pong = [](bool starts) {
        return [starts](Side& side) {
            for (std::uint64_t i = 1; i <= 40; ++i) {
                side.receive(8, 64 + i * 8);
            }
            side.barrier();
            for (std::uint64_t i = 1; i <= 40; ++i) {
                if (!starts) side.received();
                fill(side.bytes(0, 8), i);
                side.post(i % 8 == 0 ? side.work(IBV_WR_SEND) : side.work(IBV_WR_SEND).unsignalled());
                if (starts) side.received();
            }
            for (int i = 0; i < 5; ++i) side.sent();
        };
    };
    EXPECT_EQ(stderr_across({}, ping_pong(true), ping_pong(false)), "");
}

TEST_F(Check, TakesAWriteForAnAnswer) {
    EXPECT_EQ(stderr_across(
                  {},
                  [](Side& side) {
                      fill(side.bytes(0, 8), 1);
                      side.post(side.work(IBV_WR_RDMA_WRITE));
                      wait_until([&] { return holds(side.bytes(64, 8), 2); });
                      side.barrier();
                      clear(side.bytes(0, 8));
                      side.sent();
                  },
                  [](Side& side) {
                      wait_until([&] { return holds(side.bytes(0, 8), 1); });
                      fill(side.bytes(64, 8), 2);
                      side.run(side.work(IBV_WR_RDMA_WRITE, 8, 64));
                      side.barrier();
                  }),
              "");
}

TEST_F(Check, FindsWhatHappensToABufferWhileItsReceiverIsNotReady) {
    const auto while_waiting = [](const std::function<void(const Endpoint&)>& spoil) {
        return stderr_of([&] {
            const Loopback pair;
            fill(pair.a.bytes(0, 8), 1);
            pair.a.post(pair.a.work(IBV_WR_SEND));
            EXPECT_TRUE(stays_empty(pair.a.send_cq.get()));
            spoil(pair.a);
            pair.b.receive();
            pair.a.sent();
        });
    };
    EXPECT_TRUE(says(while_waiting([](const Endpoint& end) { clear(end.bytes(0, 8)); }), "error [buffer-changed]"));
    EXPECT_TRUE(
        says(while_waiting([](const Endpoint& end) { madvise(end.memory.data(), 8, MADV_DONTNEED); }), "madvise"));
}

TEST_F(Check, LetsReadsAndWritesShareABufferInGoodOrder) {
    EXPECT_EQ(stderr_of([] {
                  const Loopback pair;
                  fill(pair.b.bytes(0, 200), 1);
                  pair.a.post(pair.a.work(IBV_WR_RDMA_READ));
                  pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE).flag(IBV_SEND_FENCE));
                  pair.a.post(pair.a.work(IBV_WR_RDMA_READ).to(pair.a.peer.memory + 100));
                  pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE, 8, 300).flag(IBV_SEND_INLINE));
                  fill(pair.a.bytes(300, 8), 2);
                  for (int i = 0; i < 4; ++i) pair.a.sent();
              }),
              "");
}

TEST_F(Check, StartsWorkForAProgramThatNeverPolls) {
    EXPECT_EQ(stderr_across(
                  {},
                  [](Side& side) {
                      fill(side.bytes(0, 8), 1);
                      side.post(side.work(IBV_WR_RDMA_WRITE));
                      side.barrier();
                  },
                  [](Side& side) {
                      wait_until([&] { return holds(side.bytes(0, 8), 1); });
                      side.barrier();
                  }),
              "");
}

TEST_F(Check, FindsAChangeAfterTheDataHasLeftAndCountsRepeats) {
    const std::string text = stderr_of([] {
        const Loopback pair({.builders = true});
        for (std::uint64_t seed = 1; seed < 10; seed += 2) {
            fill(pair.a.bytes(0, 100), seed);
            pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE, 100).id(5));
            wait_until([&] { return holds(pair.b.bytes(0, 100), seed); });
            fill(pair.a.bytes(99, 1), seed + 1);
            pair.a.sent();
        }
    });
    EXPECT_EQ(count_in(text, "error [buffer-changed]"), 1U) << text;
    EXPECT_TRUE(says(text, "RDMA write with wr_id 5 changed before its completion"));
}

TEST_F(Check, FindsAChangedBufferOnSrd) {
    const Settings efa{{"NIC", "efa"}};
    EXPECT_TRUE(says(stderr_of([] {
                         alone({}, [](Station& station) {
                             station.post(station.work(IBV_WR_RDMA_WRITE).to(station.peer.memory + 64));
                             fill(station.bytes(0, 8), 1);
                             station.sent();
                         });
                     }),
                     "error [buffer-changed]"));
}

[[gnu::noinline]] void post_and_spoil(const Endpoint& end, std::uint64_t seed) {
    end.post(end.work(IBV_WR_RDMA_WRITE));
    if (seed != 0) fill(end.bytes(0, 8), seed);
    end.sent();
}
[[gnu::noinline]] void innocent_caller(const Endpoint& end) { post_and_spoil(end, 0); }
[[gnu::noinline]] void guilty_caller(const Endpoint& end) { post_and_spoil(end, 1); }

TEST_F(Check, TellsApartCallersAtTheSameDepth) {
    const std::string text = stderr_of([] {
        const Loopback pair;
        innocent_caller(pair.a);
        guilty_caller(pair.a);
    });
    EXPECT_TRUE(says(text, "guilty_caller"));
    EXPECT_FALSE(says(text, "innocent_caller"));
}

TEST_F(Check, FindsAPeersWriteToReplacedMemoryAndOnlyThere) {
    const auto write_at = [](std::size_t offset) {
        return stderr_across(
            {},
            [&](Side& side) {
                side.run(side.work(IBV_WR_RDMA_WRITE));
                side.barrier();
                side.barrier();
                side.run(side.work(IBV_WR_RDMA_WRITE, 8, offset));
            },
            [](Side& side) {
                side.barrier();
                must(madvise(side.memory.data(), page_size(), MADV_DONTNEED));
                state_of(side.qp.get());
                side.barrier();
            });
    };
    EXPECT_TRUE(says(write_at(0), "error [stale-region]: a peer's request uses 8 bytes"));
    EXPECT_EQ(write_at(page_size()), "");
}

TEST_F(Check, LetsMemoryBeReplacedAndRegisteredAgain) {
    EXPECT_EQ(stderr_of([] {
                  const Loopback pair;
                  must(madvise(pair.a.memory.data(), page_size(), MADV_DONTNEED));
                  const auto fresh = pair.device.enrol(pair.a.bytes());
                  pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).from({piece_of(fresh.get(), 0, 8)}));
              }),
              "");
}

TEST_F(Check, RefusesEveryUseOfADestroyedHandle) {
    const std::string text = stderr_of([] {
        Loopback pair({.builders = true});
        ibv_qp* qp = pair.a.qp.get();
        ibv_qp_ex* extended = ibv_qp_to_qp_ex(qp);
        ibv_cq* cq = pair.a.send_cq.get();
        pair.a.qp.reset();
        pair.a.send_cq.reset();
        EXPECT_EQ(pair.a.work(IBV_WR_SEND).post(qp), EINVAL);
        EXPECT_EQ(post_receive(qp, {}), EINVAL);
        ibv_wr_start(extended);
        ibv_wr_send(extended);
        EXPECT_EQ(ibv_wr_complete(extended), EINVAL);
        EXPECT_EQ(ibv_destroy_qp(qp), EINVAL);
        ibv_wc completion{};
        EXPECT_LT(ibv_poll_cq(cq, 1, &completion), 0);
        ibv_qp_init_attr_ex wanted = describe_qp({}, pair.device.pd.get(), cq, cq);
        EXPECT_EQ(refusal(ibv_create_qp_ex(pair.device.context.get(), &wanted)), EINVAL);
    });
    EXPECT_EQ(count_in(text, "error [bad-handle]"), 8U) << text;
}

TEST_F(Check, WaitsForAnAcknowledgementThatIsOnItsWay) {
    EXPECT_EQ(stderr_of([] {
                  Loopback pair;
                  must(ibv_req_notify_cq(pair.a.send_cq.get(), 0));
                  pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE));
                  ibv_cq* cq = nullptr;
                  void* context = nullptr;
                  must(ibv_get_cq_event(pair.a.channel.get(), &cq, &context));
                  const std::jthread acknowledger([cq] {
                      std::this_thread::sleep_for(a_while);
                      ibv_ack_cq_events(cq, 1);
                  });
                  pair.a.qp.reset();
                  pair.a.send_cq.reset();
              }),
              "");
}

TEST_F(Check, BlamesNoChildForWhatItInherits) {
    const std::string said = stderr_of([] {
        const Loopback pair;
        pair.a.receive(100);
        in_a_process([&] {
            {
                Endpoint own(pair.device);
                own.connect(own.card());
                must(post_receive(own.qp.get(), {pair.a.memory.piece(50, 100)}));
            }
            std::exit(0);
        });
    });
    EXPECT_EQ(said.find("anyverbs"), std::string::npos) << said;  // A leak checker may remark on the fork.
}

TEST_F(Check, LeavesOutWhatIsIgnored) {
    const Settings ignoring{{"IGNORE", "leak,Buffer_Changed"}};
    EXPECT_EQ(stderr_of([] {
                  const Loopback pair;
                  guilty_caller(pair.a);
                  std::exit(0);
              }),
              "");
}

}  // namespace
}  // namespace anyverbs::test
