// What a program sees of a port that goes down, a device that dies, and connections that fail.
#include <anyverbs/fault.hpp>

#include "cm/ids.hpp"
#include "efa/station.hpp"
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

using Rule = anyverbs::Fault;

ibv_port_state port_state(const Device& device) {
    ibv_port_attr port{};
    must(ibv_query_port(device.context.get(), port_number, &port));
    return port.state;
}

TEST(PortDown, ForAMomentLosesNothing) {
    in_a_process([] {
        const Loopback pair({.timeout = 14});
        Rule fault("port-down");
        const ibv_async_event down = pair.device.next_event();
        EXPECT_EQ(down.event_type, IBV_EVENT_PORT_ERR);
        EXPECT_EQ(down.element.port_num, 1);
        EXPECT_EQ(port_state(pair.device), IBV_PORT_DOWN);
        fill(pair.a.bytes(0, 8), 1);
        pair.a.post(pair.a.work(IBV_WR_RDMA_WRITE));
        EXPECT_TRUE(untouched(pair.b.bytes(0, 8)));
        fault.lift();
        EXPECT_EQ(pair.device.next_event().event_type, IBV_EVENT_PORT_ACTIVE);
        pair.a.sent();
        EXPECT_TRUE(holds(pair.b.bytes(0, 8), 1));
    });
}

TEST(PortDown, OfTheTargetStopsEveryRoute) {
    for (const Memory memory : {Memory::ordinary, Memory::memfd}) {
        across(
            {.memory = memory, .timeout = 8, .retries = 1},
            [](Side& side) {
                for (int i = 0; i < 100; ++i) side.run(side.work(IBV_WR_RDMA_WRITE));
                side.barrier();
                side.barrier();
                fill(side.bytes(0, 8), 1);
                side.run(side.work(IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
                side.barrier();
            },
            [](Side& side) {
                side.barrier();
                const Rule fault("port-down");
                side.barrier();
                side.barrier();
                EXPECT_TRUE(untouched(side.bytes(0, 8)));
            });
    }
}

TEST(PortDown, OfAnSrdTargetOnlyDelays) {
    const Settings efa{{"NIC", "efa"}};
    between_stations(
        {},
        [](Station& station) {
            station.barrier();
            station.post(station.work(IBV_WR_SEND));
            EXPECT_TRUE(stays_empty(station.send_cq.get()));
            station.barrier();
            station.sent();
        },
        [](Station& station) {
            station.receive();
            Rule fault("port-down");
            station.barrier();
            station.barrier();
            fault.lift();
            station.received();
        });
}

TEST(PortDown, ByTimeNeedsNoCallOfTheProgram) {
    for (const char* rules : {"port-down=5ms from=5ms", "port-down from=5ms; port-up from=10ms"}) {
        in_a_process([&] {
            const Device device;
            std::vector<Rule> faults;
            std::istringstream text(rules);
            for (std::string rule; std::getline(text, rule, ';');) faults.emplace_back(rule);
            EXPECT_EQ(device.next_event().event_type, IBV_EVENT_PORT_ERR);
            EXPECT_EQ(device.next_event().event_type, IBV_EVENT_PORT_ACTIVE);
            EXPECT_EQ(port_state(device), IBV_PORT_ACTIVE);
        });
    }
}

TEST(PortDown, LastsUntilEveryRuleIsLifted) {
    in_a_process([] {
        const Device device;
        Rule first("port-down");
        Rule("port-down").lift();
        Rule("kill").lift();
        EXPECT_EQ(port_state(device), IBV_PORT_DOWN);
        first.lift();
        EXPECT_EQ(port_state(device), IBV_PORT_ACTIVE);
    });
}

TEST(PortDown, OfAListenerLetsRequestsTimeOut) {
    in_two_processes(
        [](Channel& client) {
            const Events events;
            const Id listener = events.listener();
            const Rule fault("port-down");
            client.tell(port_of(listener.get()));
            client.barrier();
        },
        [](Channel& server) {
            const Events events;
            const Id id = events.routed({local_host(), server.hear<std::uint16_t>()});
            must(rdma_connect(id.get(), nominal_parameters()));
            EXPECT_EQ(events.expect(RDMA_CM_EVENT_UNREACHABLE)->status, -ETIMEDOUT);
            server.barrier();
        });
}

TEST(Kill, FlushesAllWorkAndLeavesOnlyDestruction) {
    const Settings third_request{{"FAULT", "kill op=write nth=3"}};
    in_a_process([] {
        const Loopback pair;
        pair.b.receive();
        for (const ibv_wc_status status : {IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR})
            pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE), status);
        pair.b.received(IBV_WC_WR_FLUSH_ERR);
        EXPECT_EQ(pair.device.next_event().event_type, IBV_EVENT_DEVICE_FATAL);
        EXPECT_EQ(refusal(ibv_alloc_pd(pair.device.context.get())), EIO);
        EXPECT_EQ(move_to(pair.a.qp.get(), IBV_QPS_RESET), EIO);
        EXPECT_EQ(refusal(ibv_open_device(pair.device.context->device)), EIO);
    });
}

TEST(Kill, LooksToThePeerLikeSilence) {
    across(
        {.timeout = 8, .retries = 1},
        [](Side& side) {
            side.barrier();
            side.run(side.work(IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
            side.barrier();
        },
        [](Side& side) {
            const Rule fault("kill");
            side.barrier();
            side.barrier();
        });
}

TEST(Kill, RemovesTheDeviceFromItsIds) {
    const Settings two{{"NIC", "generic,generic"}};
    in_a_process([] {
        const BothEnds ends;
        ends.establish();
        const Events spared;
        const Id anywhere = spared.listener({"0.0.0.0"});
        const Id elsewhere = spared.bound({"127.0.0.2"});
        const Rule fault("kill device=any_0");
        EXPECT_EQ(ends.client.expect(RDMA_CM_EVENT_DEVICE_REMOVAL)->id, ends.active.get());
        for (const Id* id : {&ends.listener, &ends.passive})
            EXPECT_EQ(ends.server.expect(RDMA_CM_EVENT_DEVICE_REMOVAL)->id, id->get());
        EXPECT_TRUE(ends.client.stays_quiet() && ends.server.stays_quiet() && spared.stays_quiet());

        EXPECT_EQ(failure(rdma_disconnect(ends.active.get())), ENXIO);
        EXPECT_EQ(failure(rdma_bind_addr(spared.create().get(), Ip(local_host()).get())), ENODEV);
        EXPECT_NE(spared.bound({"0.0.0.0", port_of(ends.listener.get())}), nullptr);
        int count = 0;
        rdma_free_devices(rdma_get_devices(&count));
        EXPECT_EQ(count, 1);
    });
}

TEST(Kill, TellsAnIdNothingBeforeItIsAccepted) {
    in_a_process([] {
        const BothEnds ends;
        const Rule fault("kill");
        EXPECT_EQ(ends.server.expect(RDMA_CM_EVENT_DEVICE_REMOVAL)->id, ends.listener.get());
        EXPECT_TRUE(ends.server.stays_quiet());
        EXPECT_EQ(failure(rdma_accept(ends.passive.get(), nominal_parameters())), ENXIO);
    });
}

TEST(Connection, IsRejectedOrTimesOutAndTheNextSucceeds) {
    struct Case {
        const char* rule;
        rdma_cm_event_type event;
        int status;
    };
    for (const Case& wanted : {Case{"reject nth=1", RDMA_CM_EVENT_REJECTED, 28},
                               Case{"reject call=rdma_listen nth=1", RDMA_CM_EVENT_REJECTED, 28},
                               Case{"timeout=10ms nth=1", RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT}}) {
        in_a_process([&] {
            const Events server;
            const Events client;
            const Id listener = server.listener();
            const Rule fault(wanted.rule);
            const Id first = client.routed({local_host(), port_of(listener.get())});
            must(rdma_connect(first.get(), nominal_parameters()));
            EXPECT_EQ(client.expect(wanted.event)->status, wanted.status);
            EXPECT_TRUE(server.stays_quiet());
            const Id second = client.routed({local_host(), port_of(listener.get())});
            must(rdma_connect(second.get(), nominal_parameters()));
            EXPECT_NE(server.request(), nullptr);
        });
    }
}

}  // namespace
}  // namespace anyverbs::test
