// Small messages between programs that poll without rest, for which the link takes its shortest ways.
#include <unistd.h>

#include <thread>

#include "support/endpoint.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

ibv_wc spin_for(ibv_cq* cq) {
    const auto deadline = Clock::now() + patience();
    ibv_wc wc{};
    while (ibv_poll_cq(cq, 1, &wc) == 0) {
        if (Clock::now() > deadline) give_up("nothing completed");
    }
    EXPECT_EQ(wc.status, IBV_WC_SUCCESS);
    return wc;
}

void echo_until_empty(Side& side) {
    side.receive(kib);
    side.barrier();
    while (const std::uint32_t length = spin_for(side.receive_cq.get()).byte_len) {
        side.receive(kib);
        side.post(side.work(IBV_WR_SEND, length));
        spin_for(side.send_cq.get());
    }
}

void expect_echo(Side& side, std::uint32_t length, std::uint64_t seed) {
    fill(side.bytes(0, length), seed);
    side.receive(kib, kib);
    side.post(side.work(IBV_WR_SEND, length));
    spin_for(side.send_cq.get());
    EXPECT_EQ(spin_for(side.receive_cq.get()).byte_len, length);
    EXPECT_TRUE(holds(side.bytes(kib, length), seed));
}

// After a run of like messages the link gets ready for one more. A UC message that it then mistakes is lost for good.
TEST(Dialogue, SurvivesChangesOfLengthAndPauses) {
    for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC}) {
        const auto talk = [](Side& side) {
            side.barrier();
            for (std::uint32_t round = 0; round < 400 && !HasFailure(); ++round) {
                if (round % 100 == 90) std::this_thread::sleep_for(std::chrono::milliseconds(40));
                expect_echo(side, 1 + round / 50 % 3 * 500, round);
            }
            side.run(side.work(IBV_WR_SEND, 0));
        };
        across({.type = type}, talk, echo_until_empty);
    }
}

// The other peer's address differs, so a datagram that was begun for the first would go astray.
TEST(Dialogue, DoesNotLeadAnotherPeersMessageAstray) {
    const auto talk = [](Side& side) {
        Card absent = side.peer;
        absent.address.gid.raw[15] = 100;
        Endpoint other(side.device, {.type = IBV_QPT_UC});
        const FormerNeighbour known(absent.address.gid);
        other.connect(absent);
        side.barrier();
        for (std::uint32_t round = 0; round < 200 && !HasFailure(); ++round) {
            expect_echo(side, 8, round);
            if (round % 10 == 9) other.run(other.work(IBV_WR_SEND));
        }
        side.run(side.work(IBV_WR_SEND, 0));
    };
    across({.type = IBV_QPT_UC}, talk, echo_until_empty);
}

TEST(Dialogue, LastMessageIsAcknowledgedBeforeItsReceiverCanVanish) {
    constexpr int count = 50;
    Child receiver(connected({}, [](Side& side) {
        for (int posted = 0; posted < count; ++posted) side.receive();
        side.barrier();
        for (int received = 0; received < count; ++received) spin_for(side.receive_cq.get());
        _exit(0);
    }));
    const Device device;
    Endpoint sender(device, {.timeout = 15});
    sender.connect(receiver.channel());
    receiver.channel().barrier();
    for (int sent = 0; sent < count; ++sent) {
        std::this_thread::sleep_for(std::chrono::microseconds(300));
        sender.run(sender.work(IBV_WR_SEND));
    }
}

TEST(Dialogue, LastMessageIsAcknowledgedThoughAllBeforeItHadReplies) {
    constexpr int count = 200;
    Child receiver(connected({}, [](Side& side) {
        side.receive(kib);
        side.barrier();
        while (spin_for(side.receive_cq.get()).byte_len != 0) {
            side.receive(kib);
            side.post(side.work(IBV_WR_SEND));
            spin_for(side.send_cq.get());
        }
        _exit(0);
    }));
    const Device device;
    Side sender(device, {.timeout = 15}, receiver.channel());
    sender.connect(receiver.channel());
    sender.barrier();
    for (int sent = 0; sent < count; ++sent) expect_echo(sender, 8, sent);
    sender.run(sender.work(IBV_WR_SEND, 0));
}

TEST(Pauses, WorkThatWasFlushedDoesNotLandWhenItsTargetGoesOn) {
    Child target(connected({}, [](Side& side) {
        side.barrier();
        EXPECT_TRUE(stays_empty(side.receive_cq.get()));
        EXPECT_TRUE(untouched(side.bytes()));
    }));
    connected({}, [&](Side& side) {
        fill(side.bytes(), 1);
        target.stop();
        side.post(side.work(IBV_WR_RDMA_WRITE));
        must(move_to(side.qp.get(), IBV_QPS_ERR));
        side.sent(IBV_WC_WR_FLUSH_ERR);
        std::this_thread::sleep_for(std::chrono::milliseconds(300));
        target.resume();
        side.barrier();
    })(target.channel());
}

TEST(VanishedMemory, UnderAReadFailsBothEndsAsOnOneHost) {
    across(
        {.memory = Memory::memfd},
        [](Side& side) {
            side.barrier();
            side.run(side.work(IBV_WR_RDMA_READ, kib), IBV_WC_REM_ACCESS_ERR);
        },
        [](Side& side) {
            must(ftruncate(side.memory.file(), 0));
            side.barrier();
            EXPECT_EQ(side.device.next_event().event_type, IBV_EVENT_QP_ACCESS_ERR);
            EXPECT_EQ(side.state(), IBV_QPS_ERR);
        });
}

// tests/interop/roce looks at the counters.
TEST(Flood, OverflowsAStoppedProcess) {
    constexpr std::size_t length = mib;
    Child receiver(connected({.type = IBV_QPT_UC, .bytes = length}, [](Side& side) {
        side.receive();
        side.barrier();
        side.received();
    }));
    const auto flood = [&](Side& side) {
        side.barrier();
        receiver.stop();
        for (int count = 0; count < 32; ++count) side.run(side.work(IBV_WR_RDMA_WRITE, length));
        receiver.resume();
        while (!side.other.has_news()) {
            side.run(side.work(IBV_WR_SEND));
            std::this_thread::sleep_for(std::chrono::milliseconds(5));
        }
    };
    connected({.type = IBV_QPT_UC, .bytes = length}, flood)(receiver.channel());
}

}  // namespace
}  // namespace anyverbs::test
