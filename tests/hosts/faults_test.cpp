// Fault rules between simulated hosts. Of two sides, the first is on host0. A lone process is on host1.
#include <anyverbs/fault.hpp>
#include <chrono>
#include <tuple>

#include "cm/ids.hpp"
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

using namespace std::chrono_literals;
using Rule = anyverbs::Fault;

const Role idle = [](Side&) {};

std::chrono::nanoseconds time_of(const std::function<void()>& part) {
    const auto start = std::chrono::steady_clock::now();
    part();
    return std::chrono::steady_clock::now() - start;
}

TEST(Partition, KeepsPacketsUntilItIsLifted) {
    across(
        {.timeout = 0},
        [](Side& side) {
            Rule rule("partition host=1");
            fill(side.bytes(0, 8), 1);
            side.post(side.work(IBV_WR_RDMA_WRITE));
            EXPECT_TRUE(stays_empty(side.send_cq.get()));
            side.barrier();
            side.barrier();
            EXPECT_GT(rule.fired(), 0U);
            rule.lift();
            side.sent();
        },
        [](Side& side) {
            side.barrier();
            EXPECT_TRUE(untouched(side.bytes()));
            EXPECT_TRUE(side.device.stays_quiet());
            side.barrier();
        });
}

TEST(Partition, FailsBothWaysAndOnlyBetweenItsHosts) {
    const Role fail_to_write = [](Side& side) {
        side.barrier();
        side.run(side.work(IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
        side.barrier();
    };
    across(
        {.timeout = 12, .retries = 1},
        [&](Side& side) {
            for (const char* text : {"partition host=2", "partition host=0 peer=2", "partition host=0-1",
                                     "partition host=1 device=any_1", "partition host=1 from=10min"}) {
                const Rule spares(text);
                side.run(side.work(IBV_WR_RDMA_WRITE));
                EXPECT_EQ(spares.fired(), 0U) << text;
            }
            const Rule rule("partition host=0 peer=1|2");
            fail_to_write(side);
        },
        fail_to_write);
}

TEST(Partition, HoldsUpAConnectionAndItsEnd) {
    in_two_processes(
        [](Channel& server) {
            const Events events;
            const Id id = events.dial(server);
            server.barrier();
            Rule rule("partition host=1");
            server.barrier();
            const Events other;
            const Id late = other.routed({peer_host(), 7471});
            must(rdma_connect(late.get(), nominal_parameters()));
            EXPECT_EQ(other.expect(RDMA_CM_EVENT_UNREACHABLE)->status, -ETIMEDOUT);
            server.barrier();
            EXPECT_TRUE(events.stays_quiet());
            rule.lift();
            events.expect(RDMA_CM_EVENT_DISCONNECTED);
        },
        [](Channel& client) {
            const Events events;
            const Id id = events.serve(client);
            client.barrier();
            client.barrier();
            must(rdma_disconnect(id.get()));
            client.barrier();
        });
}

TEST(Latency, CountsEachWayAndLetsRequestsOverlap) {
    across(
        {},
        [](Side& side) {
            const Rule rule("latency=30ms");
            EXPECT_GE(time_of([&] { side.run(side.work(IBV_WR_RDMA_READ)); }), 60ms);
            fill(side.bytes(), 1);
            for (std::size_t i = 0; i < 64; ++i) side.post(side.work(IBV_WR_RDMA_WRITE, kib, i * kib));
            for (std::size_t i = 0; i < 64; ++i) side.sent();
            side.barrier();
        },
        [](Side& side) {
            side.barrier();
            EXPECT_TRUE(holds(side.bytes(), 1));
        });
}

TEST(Latency, DelaysAConnection) {
    in_two_processes(
        [](Channel& server) {
            const Events events;
            const Rule rule("latency=30ms");
            EXPECT_GE(time_of([&] { std::ignore = events.dial(server); }), 60ms);
            server.barrier();
        },
        [](Channel& client) {
            const Events events;
            const Id id = events.serve(client);
            client.barrier();
        });
}

TEST(Bandwidth, OfAnotherHostHoldsItsProcesses) {
    across(
        {.bytes = 1 << 20},
        [](Side& side) {
            const Rule rule("bandwidth=10MB/s host=1");
            side.barrier();
            side.barrier();
            EXPECT_EQ(rule.fired(), 1U);
        },
        [](Side& side) {
            side.barrier();
            ibv_port_attr port{};
            must(ibv_query_port(side.device.context.get(), port_number, &port));  // By now the rule is in force.
            EXPECT_GE(time_of([&] { side.run(side.work(IBV_WR_RDMA_WRITE, 1 << 20)); }), 100ms);
            side.barrier();
        });
}

TEST(Peer, SelectsRequestsByTheirHost) {
    across(
        {},
        [](Side& side) {
            const Rule spares("status=REM_OP_ERR peer=2");
            side.run(side.work(IBV_WR_RDMA_WRITE));
            const Rule fails("status=REM_ACCESS_ERR peer=1");
            side.run(side.work(IBV_WR_RDMA_WRITE), IBV_WC_REM_ACCESS_ERR);
        },
        idle);
}

TEST(PortDown, IsDownForEveryProcessOfItsHostAndForItsPeers) {
    for (const char* text : {"port-down device=any_0", "port-down op=write nth=1"}) {
        in_a_process([text] {
            const Options options{.timeout = 12, .retries = 1};
            Child neighbour(Host::same, [](Channel& parent) {
                const Loopback own;
                const Device spared(1);
                parent.barrier();
                EXPECT_EQ(own.device.next_event().event_type, IBV_EVENT_PORT_ERR);
                EXPECT_EQ(Device(0).port.state, IBV_PORT_DOWN);
                EXPECT_EQ(Device(1).port.state, IBV_PORT_ACTIVE);
                parent.barrier();
                EXPECT_EQ(own.device.next_event().event_type, IBV_EVENT_PORT_ACTIVE);
                EXPECT_TRUE(spared.stays_quiet());
            });
            Child peer(connected(options, [](Side& side) {
                side.barrier();
                side.run(side.work(IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
                EXPECT_EQ(Device().port.state, IBV_PORT_ACTIVE);
                side.barrier();
            }));
            connected(options, [&](Side& side) {
                neighbour.channel().barrier();
                const Rule rule(text);
                side.post(side.work(IBV_WR_RDMA_WRITE));
                side.barrier();
                side.barrier();
                neighbour.channel().barrier();
            })(peer.channel());
            neighbour.join();
            peer.join();
        });
    }
}

TEST(HostDown, TellsNobody) {
    in_a_process([] {
        Child victim([](Channel& survivor) {
            const Events events;
            const Id id = events.serve(survivor);
            survivor.barrier();
            survivor.hear<char>();
        });
        const Events events;
        const Id id = events.dial(victim.channel());
        victim.channel().barrier();
        victim.stop();
        Rule cut("host-down host=0");
        victim.kill();
        EXPECT_TRUE(events.stays_quiet());
        cut.lift();
        events.expect(RDMA_CM_EVENT_DISCONNECTED);
    });
}

}  // namespace
}  // namespace anyverbs::test
