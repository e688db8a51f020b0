// --check on memory that the NIC is going to write, and on the fences that reads and atomics need behind them.
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

// The findings that the tests provoke must not fail the run.
class CheckFetches : public testing::Test {
    Settings settings_{{"RUN_RECORD", ""}};
};
using CheckReceives = CheckFetches;
using CheckFences = CheckFetches;

// The findings on a pair whose first end has a delay on its reads, so that no test races with the NIC thread.
std::string findings_on(const std::function<void(const Loopback&)>& part, const Options& options = {}) {
    const Settings slow{{"FAULT", "delay=100ms op=read|atomic nth=1"}, {"QUIET", "1"}};
    return stderr_of([&] { part(Loopback(options)); });
}

TEST_F(CheckFetches, AChangeIsAnErrorOnlyWhereNoPeerCanWrite) {
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
        const auto changed_with = [opcode](unsigned access) {
            return findings_on([&](const Loopback& pair) {
                const Region own(pair.device.pd.get(), kib, access);
                pair.a.post(pair.a.work(opcode).from({own.piece(0, 8)}));
                fill(own.bytes(0, 8), 1);
                pair.a.sent();
            });
        };
        EXPECT_TRUE(says(changed_with(IBV_ACCESS_LOCAL_WRITE), "error [buffer-changed]"));
        EXPECT_TRUE(says(changed_with(full_access), "advice [buffer-changed]"));
    }
}

TEST_F(CheckFetches, MayShareABufferWithOtherWorkOfTheNic) {
    EXPECT_EQ(findings_on([](const Loopback& pair) {
                  const Region own(pair.device.pd.get(), kib, IBV_ACCESS_LOCAL_WRITE);
                  fill(pair.b.bytes(0, kib), 1);
                  must(post_receive(pair.a.qp.get(), {own.piece(0, 16)}));
                  for (const std::size_t offset : {0, 200, 100, 0})
                      pair.a.post(pair.a.work(IBV_WR_RDMA_READ, 150, offset).from({own.piece(offset, 150)}));
                  pair.b.run(pair.b.work(IBV_WR_SEND, 16, 500));
                  pair.a.received();
                  for (int i = 0; i < 4; ++i) pair.a.sent();
              }),
              "");
}

TEST_F(CheckFetches, MayHaveTheirBufferWrittenByThePeer) {
    EXPECT_EQ(findings_on([](const Loopback& pair) {
                  fill(pair.b.bytes(0, 8), 1);
                  pair.a.post(pair.a.work(IBV_WR_RDMA_READ));
                  pair.b.run(pair.b.work(IBV_WR_RDMA_WRITE));
                  pair.a.sent();
              }),
              "");
}

TEST_F(CheckFetches, AreWatchedAgainOnceTheirBufferIsNoLongerShared) {
    const Settings slow{{"FAULT", "delay=100ms op=read nth=3"}};
    EXPECT_TRUE(says(stderr_of([] {
                         const Loopback pair;
                         pair.a.post(pair.a.work(IBV_WR_RDMA_READ).unsignalled());
                         pair.a.run(pair.a.work(IBV_WR_RDMA_READ));
                         pair.a.post(pair.a.work(IBV_WR_RDMA_READ));
                         fill(pair.a.bytes(0, 8), 1);
                         pair.a.sent();
                     }),
                     "changed before the NIC had filled it"));
}

TEST_F(CheckReceives, AChangeIsAdviceIfTheMessageGetsThatFar) {
    constexpr std::size_t room = std::size_t{60} * kib;
    const auto after_change = [](ibv_qp_type type, std::size_t offset, std::size_t message) {
        return stderr_of([=] {
            const Loopback pair({.type = type});
            for (const bool spoils : {false, true}) {
                pair.b.receive(room, 0, spoils ? 7 : 6);
                if (spoils) fill(pair.b.bytes(offset, 8), 1);
                pair.a.run(pair.a.work(IBV_WR_SEND, message));
                pair.b.received();
            }
        });
    };
    const std::string words = "of the receive with wr_id 7 changed while it was posted";
    EXPECT_TRUE(says(after_change(IBV_QPT_RC, 0, 8), words));
    EXPECT_TRUE(says(after_change(IBV_QPT_UD, 40, 8), words));
    EXPECT_TRUE(says(after_change(IBV_QPT_RC, room - 8, room), words));
    EXPECT_EQ(after_change(IBV_QPT_RC, room - 8, 8), "");
}

TEST_F(CheckReceives, MayBeFilledWhileTheirProcessIsStopped) {
    EXPECT_EQ(stderr_of([] {
                  Child receiver(connected({}, [](Side& side) {
                      side.receive();
                      side.barrier();
                      side.received();
                  }));
                  connected({}, [&](Side& side) {
                      side.barrier();
                      receiver.stop();
                      fill(side.bytes(0, 8), 1);
                      side.post(side.work(IBV_WR_SEND));
                      side.sent();
                      receiver.resume();
                  })(receiver.channel());
                  receiver.join();
              }),
              "");
}

TEST_F(CheckReceives, MayBeWrittenByTheNicAndByThePeer) {
    for (const char* nic : {"generic", "mlx5"}) {
        const Settings kind{{"NIC", nic}, {"IGNORE", "overlapping-receives"}};
        EXPECT_EQ(stderr_of([] {
                      const Loopback pair;
                      std::uint64_t seed = 0;
                      const auto deliver = [&](ibv_wr_opcode opcode) {
                          fill(pair.a.bytes(0, 8), ++seed);
                          pair.a.run(pair.a.work(opcode));
                      };
                      pair.b.receive();
                      deliver(IBV_WR_RDMA_WRITE);
                      deliver(IBV_WR_SEND);
                      pair.b.received();
                      // ConnectX brings the bytes of the second only in the poll, after the third has been posted.
                      for (int i = 0; i < 2; ++i) pair.b.receive();
                      for (int i = 0; i < 2; ++i) deliver(IBV_WR_SEND);
                      pair.b.received();
                      pair.b.receive();
                      pair.b.received();
                      deliver(IBV_WR_SEND);
                      pair.b.received();
                  }),
                  "");
    }
}

TEST_F(CheckReceives, LeaveTheRoomForADatagramsHeaderToTheProgram) {
    EXPECT_EQ(stderr_of([] {
                  const Loopback pair({.type = IBV_QPT_UD});
                  must(post_receive(pair.b.qp.get(), {pair.b.memory.piece(0, 40), pair.b.memory.piece(100, 8)}));
                  fill(pair.b.bytes(0, 40), 1);
                  pair.a.run(pair.a.work(IBV_WR_SEND));
                  pair.b.received();
              }),
              "");
}

// A read of the peer's first 64 bytes into ours, and then other work.
std::string after_a_read(const std::function<Work(const Endpoint&)>& later, unsigned flags = 0, bool new_bytes = true) {
    return findings_on([&](const Loopback& pair) {
        if (new_bytes) fill(pair.b.bytes(0, 64), 1);
        pair.b.receive(64, kib);
        pair.a.post(pair.a.work(IBV_WR_RDMA_READ, 64));
        pair.a.post(later(pair.a).flag(flags));
        pair.a.sent();
        next(pair.a.send_cq.get());
    });
}

TEST_F(CheckFences, AreAdvisedBeforeAChangeToTheRemoteBytesOfARead) {
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
        const auto at = [opcode](std::size_t offset) {
            return [=](const Endpoint& end) { return end.work(opcode, 8, 200).to(end.peer.memory + offset); };
        };
        EXPECT_TRUE(says(after_a_read(at(56)), "advice [missing-fence]"));
        EXPECT_EQ(after_a_read(at(56), IBV_SEND_FENCE), "");
        EXPECT_EQ(after_a_read(at(64)), "");
    }
}

TEST_F(CheckFences, AreDemandedBeforeASendOfWhatAReadBrings) {
    const auto send = [](const Endpoint& end) { return end.work(IBV_WR_SEND, 8, 60); };
    const std::string text = after_a_read(send);
    EXPECT_TRUE(says(text, "error [missing-fence]"));
    EXPECT_FALSE(says(text, "buffer-changed"));
    EXPECT_TRUE(says(after_a_read(send, 0, false), "advice [missing-fence]"));
    EXPECT_EQ(after_a_read(send, IBV_SEND_FENCE), "");
}

TEST_F(CheckFences, AreDemandedBeforeTheKeyOfAReadIsInvalidated) {
    const auto invalidate = [](const Endpoint& end) {
        return end.work(IBV_WR_SEND_WITH_INV, 8, 200).invalidating(end.peer.memory.key);
    };
    EXPECT_TRUE(says(after_a_read(invalidate), "error [missing-fence]"));
    EXPECT_EQ(after_a_read(invalidate, IBV_SEND_FENCE), "");
}

TEST_F(CheckFences, CoverAllLaterWorkAndAreNotNeededAfterACompletion) {
    EXPECT_EQ(findings_on([](const Loopback& pair) {
                  fill(pair.b.bytes(0, 8), 1);
                  pair.a.post(pair.a.work(IBV_WR_RDMA_READ).unsignalled());
                  pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE, 8, 100).flag(IBV_SEND_FENCE).unsignalled());
                  pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
                  pair.a.run(pair.a.work(IBV_WR_RDMA_READ));
                  pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
                  pair.a.post(pair.a.work(IBV_WR_ATOMIC_FETCH_AND_ADD).unsignalled());
                  pair.a.run(pair.a.work(IBV_WR_ATOMIC_FETCH_AND_ADD));
              }),
              "");
}

}  // namespace
}  // namespace anyverbs::test
