// The ports of simulated hosts: who they are, whom they reach, and what a stopped process costs.
#include <chrono>
#include <set>
#include <thread>

#include "cm/ids.hpp"
#include "inspect/transcript.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

using namespace std::chrono_literals;

// Each side has one endpoint, on the device at that position.
void between_rails(int own_rail, int other_rail, const Options& options, const Role& first, const Role& second) {
    const auto on = [&](int rail, const Role& role) -> Part {
        return [&options, rail, &role](Channel& other) {
            const Device device(rail);
            Side side(device, options, other);
            side.connect(other);
            role(side);
            side.barrier();
        };
    };
    in_two_processes(on(own_rail, first), on(other_rail, second));
}

TEST(Ports, HaveAddressesOfTheirOwn) {
    const Part compare = [](Channel& other) {
        std::set<std::uint64_t> guids;
        std::set<std::uint64_t> gids;
        std::set<std::uint16_t> lids;
        for (const int rail : {0, 1}) {
            const Device device(rail);
            const __be64 guid = ibv_get_device_guid(device.context->device);
            guids.insert({guid, other.exchange(guid)});
            gids.insert({device.gid.global.interface_id, other.exchange(device.gid.global.interface_id)});
            lids.insert({device.port.lid, other.exchange(device.port.lid)});
        }
        EXPECT_EQ(guids.size(), 4U);
        EXPECT_EQ(gids.size(), 4U);
        EXPECT_EQ(lids.size(), Device().ethernet() ? 1U : 4U);
    };
    in_two_processes(compare, compare);
}

TEST(Ports, ReachEveryRailAndNameTheSender) {
    for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) {
        const Role talk = [type](Side& side) {
            side.receive(kib, kib);
            side.barrier();
            fill(side.bytes(0, 100), 1);
            side.run(side.work(IBV_WR_SEND, 100));
            const ibv_wc arrival = side.received();
            EXPECT_EQ(arrival.slid, side.peer.address.lid);
            EXPECT_EQ((arrival.wc_flags & IBV_WC_GRH) != 0, type == IBV_QPT_UD && side.device.ethernet());
            EXPECT_TRUE(holds(side.bytes(kib + (type == IBV_QPT_UD ? 40 : 0), 100), 1));
        };
        between_rails(0, 1, {.type = type}, talk, talk);
        between_rails(1, 1, {.type = type}, talk, talk);
    }
}

TEST(Ports, TakeNothingThatIsForAnotherRail) {
    across_unconnected(
        {.timeout = 12, .retries = 1},
        [](Side& side) {
            Card wrong = side.peer;
            wrong.address = side.other.hear<Address>();
            side.connect(wrong);
            fill(side.bytes(0, 8), 1);
            side.run(side.work(IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
            side.barrier();
        },
        [](Side& side) {
            side.connect(side.peer);
            side.other.tell(Device(1).address(side.qp->qp_num));
            side.barrier();
            EXPECT_TRUE(untouched(side.bytes()));
        });
}

TEST(Ports, OfOneHostReachEachOther) {
    in_a_process([] {
        const Device first(0);
        const Device second(1);
        Endpoint a(first);
        Endpoint b(second);
        a.connect(b.card());
        b.connect(a.card());
        b.receive();
        a.run(a.work(IBV_WR_SEND));
        EXPECT_EQ(b.received().slid, first.port.lid);
    });
}

TEST(StoppedPeer, CostsNoConnection) {
    constexpr std::size_t length = 3 << 20;
    const Options impatient{.bytes = length, .timeout = 15, .retries = 1};  // 270 ms in all.
    in_a_process([&] {
        Child peer(connected(impatient, [](Side& side) {
            side.receive();
            side.barrier();
            side.received();
            EXPECT_TRUE(holds(side.bytes(8, length - 8), 1, 8));
        }));
        connected(impatient, [&](Side& side) {
            side.barrier();
            peer.stop();
            fill(side.bytes(), 1);
            side.post(side.work(IBV_WR_RDMA_WRITE, length));
            side.post(side.work(IBV_WR_SEND));
            std::this_thread::sleep_for(600ms);
            peer.resume();
            side.sent();
            side.sent();
        })(peer.channel());
        peer.join();
    });
}

TEST(KilledPeer, FailsRequests) {
    const Options options{.timeout = 12, .retries = 1};
    in_a_process([&] {
        Child peer(connected(options, [](Side& side) { side.other.hear<int>(); }));
        const Device device;
        Endpoint end(device, options);
        end.connect(peer.channel());
        end.run(end.work(IBV_WR_RDMA_WRITE));
        peer.stop();
        end.post(end.work(IBV_WR_RDMA_WRITE));
        peer.kill();
        end.sent(IBV_WC_RETRY_EXC_ERR);
    });
}

TEST(Connections, HavePortsForEachHostAndFollowTheRail) {
    const auto listen_and_dial = [](Channel& other) {
        const Events events;
        const Id listener = events.listener({"0.0.0.0", 7471});
        EXPECT_EQ(failure(rdma_bind_addr(events.create().get(), Ip(other_address()).get())), EADDRNOTAVAIL);
        EXPECT_EQ(events.bound({"127.0.0.1"})->verbs, nullptr);
        std::string far = other_address();
        far.replace(far.find(".0."), 3, ".1.");
        other.barrier();
        const Events dialling;
        const Id active = dialling.routed({far, 7471});
        EXPECT_STREQ(ibv_get_device_name(active->verbs->device), "any_1");
        must(rdma_connect(active.get(), nominal_parameters()));
        const Id passive = events.request();
        EXPECT_STREQ(ibv_get_device_name(passive->verbs->device), "any_1");
        EXPECT_EQ(host_of(rdma_get_peer_addr(passive.get())), far);
        other.barrier();
    };
    in_two_processes(listen_and_dial, listen_and_dial);
}

}  // namespace
}  // namespace anyverbs::test
