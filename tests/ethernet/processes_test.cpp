// Frames between processes, which may be on two simulated hosts, and may stop or die.
#include <anyverbs/fault.hpp>

#include "ethernet/station.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

Packet numbered(const Mac& to, std::uint32_t number) {
    return {.to = to, .protocol = tcp, .sequence = number, .payload = filler(10 + number % 1400)};
}

// Holds a rule until it is told to end.
Part holding(std::uint16_t priority) {
    return [priority](Channel& parent) {
        Station station;
        station.steer(Rule(priority).port(2000));
        parent.tell(station.mac);
        parent.barrier();
    };
}

TEST(Processes, ExchangeFramesInOrder) {
    const Part side = [](Channel& peer) {
        Station station;
        station.steer(Rule(0, 0, IBV_FLOW_ATTR_ALL_DEFAULT));
        const Mac other = peer.exchange(station.mac);
        EXPECT_EQ(other != station.mac, has_two_hosts());
        for (std::uint32_t first = 0; first != 4096; first += 32) {
            for (std::uint32_t i = first; i != first + 32; ++i) station.send(numbered(other, i));
            for (std::uint32_t i = first; i != first + 32; ++i) {
                ASSERT_EQ(station.inbox.take(), numbered(station.mac, i).frame());
                station.post(station.inbox.last.wr_id);
            }
        }
        peer.barrier();
    };
    in_two_processes(side, side);
}

TEST(Processes, WakeAReceiverThatSleeps) {
    in_two_processes(
        [](Channel& peer) {
            const Station sender;
            sender.send({.to = peer.hear<Mac>()});
            peer.barrier();
        },
        [](Channel& peer) {
            Station receiver;
            receiver.steer(Rule().to(receiver.mac));
            peer.tell(receiver.mac);
            wait_until([&] { return !untouched(receiver.inbox.region.bytes(0, 8)); });
            peer.barrier();
        });
}

TEST(Processes, ShareThePortsRulesWhichEndWithTheirOwner) {
    in_a_process([] {
        Child trapper(Host::same, holding(0));
        const Mac mac = trapper.channel().hear<Mac>();
        const Station sender;
        Station receiver;
        receiver.steer(Rule(1).port(2000));
        EXPECT_FALSE(passes(sender, receiver, {.to = mac}));
        trapper.kill();
        wait_until([&] { return passes(sender, receiver, {.to = mac}); });
    });
}

TEST(Processes, GoOnSendingPastAReceiverThatHasStopped) {
    in_a_process([] {
        Child stopped(holding(0));
        const Mac mac = stopped.channel().hear<Mac>();
        stopped.stop();
        const Station sender;
        const Frame frame = Packet{.to = mac, .payload = filler(1400)}.frame();
        for (int i = 0; i != 5000; ++i) sender.send(frame);
        Station receiver;
        receiver.steer(Rule().port(1));
        EXPECT_TRUE(passes(sender, receiver, {.to = receiver.mac, .port = 1}));
        stopped.resume();
        stopped.channel().barrier();
    });
}

TEST(Processes, ReachAStoppedReceiverAfterTheFirstProcessHasGone) {
    in_a_process([] {
        Child first(holding(0));
        first.channel().hear<Mac>();
        Child stopped([](Channel& parent) {
            Station receiver;
            receiver.steer(Rule().port(1));
            parent.tell(receiver.mac);
            parent.barrier();
            receiver.inbox.take();
        });
        const Mac mac = stopped.channel().hear<Mac>();
        first.kill();
        stopped.stop();
        const Station sender;
        sender.send({.to = mac, .port = 1});
        stopped.resume();
        stopped.channel().barrier();
    });
}

TEST(Processes, LoseFramesToFaults) {
    in_two_processes(
        [](Channel& peer) {
            const Station sender;
            const Mac mac = peer.hear<Mac>();
            std::uint32_t number = 0;
            for (const char* text : {"drop", "duplicate", has_two_hosts() ? "partition host=1" : "drop op=send"}) {
                const Fault fault(text);
                sender.send(numbered(mac, number++));
            }
            sender.send(numbered(mac, number));
            peer.barrier();
        },
        [](Channel& peer) {
            Station receiver;
            receiver.steer(Rule().to(receiver.mac));
            peer.tell(receiver.mac);
            for (const std::uint32_t number : {1, 1, 3})
                EXPECT_EQ(receiver.inbox.take(), numbered(receiver.mac, number).frame());
            peer.barrier();
        });
}

}  // namespace
}  // namespace anyverbs::test
