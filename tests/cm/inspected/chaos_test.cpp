// The liberties that --chaos takes in the connection manager.
#include <chrono>
#include <cstring>
#include <functional>
#include <thread>

#include "cm/ids.hpp"
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

// Whether what `attempt` looks for happens in one of many tries, so that a slow machine may miss it in most.
bool ever(const std::function<bool()>& attempt) {
    for (int i = 0; i < 30; ++i) {
        if (attempt()) return true;
    }
    return false;
}

TEST(EarlyData, LeavesTheServerToEstablishByNotification) {
    const Settings chaos{{"CHAOS", "early-data"}};
    in_a_process([] {
        EXPECT_TRUE(ever([] {
            const BothEnds ends;
            ends.accept();
            const bool is_late = !readable_within(std::chrono::milliseconds(5), ends.server.get()->fd) &&
                                 rdma_notify(ends.passive.get(), IBV_EVENT_COMM_EST) == 0;
            ends.server.expect(RDMA_CM_EVENT_ESTABLISHED);
            EXPECT_TRUE(ends.server.stays_quiet());
            return is_late;
        }));
    });
}

TEST(EarlyData, KeepsTheOrderOfEvents) {
    const Settings chaos{{"CHAOS", "early-data"}};
    in_a_process([] {
        for (const bool server_leaves : {false, true}) {
            const BothEnds ends;
            ends.accept();
            must(rdma_disconnect((server_leaves ? ends.passive : ends.active).get()));
            ends.server.expect(RDMA_CM_EVENT_ESTABLISHED);
            (server_leaves ? ends.client : ends.server).expect(RDMA_CM_EVENT_DISCONNECTED);
        }
    });
}

TEST(PrivateData, DiesWithItsEvent) {
    const Settings chaos{{"CHAOS", "private-data"}};
    in_a_process([] {
        const BothEnds ends;
        must(rdma_reject(ends.passive.get(), "not today", 10));
        Event event = ends.client.expect(RDMA_CM_EVENT_REJECTED);
        const rdma_cm_event* stale = event.get();
        const void* text = event->param.conn.private_data;
        EXPECT_EQ(std::memcmp(text, "not today", 10), 0);
        event.reset();
        EXPECT_NE(std::memcmp(text, "not today", 10), 0);
        EXPECT_NE(stale->status, 28);
    });
}

TEST(NoGrace, LooksForAListenerOnce) {
    const Settings chaos{{"CHAOS", "no-grace"}};
    in_a_process([] {
        const Events events;
        const Id listener = events.bound(local_host());
        const Id id = events.routed({local_host(), port_of(listener.get())});
        must(rdma_connect(id.get(), nominal_parameters()));
        must(rdma_listen(listener.get(), 0));
        EXPECT_EQ(events.expect(RDMA_CM_EVENT_REJECTED)->status, 8);
    });
}

TEST(NoGrace, TakesTimeOverARoute) {
    const Settings chaos{{"CHAOS", "no-grace"}};
    in_a_process([] {
        EXPECT_TRUE(ever([] {
            const Events events;
            const Id id = events.create();
            must(rdma_resolve_addr(id.get(), nullptr, Ip(local_host(), 7471).get(), 2000));
            events.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
            must(rdma_resolve_route(id.get(), 2000));
            const bool is_early = failure(rdma_connect(id.get(), nominal_parameters())) == EINVAL;
            events.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
            return is_early;
        }));
    });
}

TEST(NoGrace, WithdrawsTheEventsOfADestroyedId) {
    const Settings chaos{{"CHAOS", "no-grace"}};
    in_a_process([] {
        EXPECT_TRUE(ever([] {
            const Events events;
            Id id = events.create();
            must(rdma_resolve_addr(id.get(), nullptr, Ip(local_host(), 7471).get(), 2000));
            events.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
            must(rdma_resolve_route(id.get(), 2000));
            must(readable_within(patience(), events.get()->fd) ? 0 : -1);
            std::thread destroyer([&] { id.reset(); });
            const bool is_withdrawn = happens_within(std::chrono::milliseconds(100), [&] {
                return !readable_within(std::chrono::milliseconds(0), events.get()->fd);
            });
            destroyer.join();
            return is_withdrawn;
        }));
    });
}

TEST(NoGrace, KeepsADisconnectionWaitingForThePeer) {
    const Settings chaos{{"CHAOS", "no-grace"}};
    in_a_process([] {
        const BothEnds ends;
        ends.establish();
        must(rdma_disconnect(ends.active.get()));
        EXPECT_FALSE(readable_within(std::chrono::milliseconds(1200), ends.client.get()->fd));
        ends.server.expect(RDMA_CM_EVENT_DISCONNECTED);
        must(rdma_disconnect(ends.passive.get()));
        EXPECT_EQ(ends.client.expect(RDMA_CM_EVENT_DISCONNECTED)->status, 0);
    });
}

}  // namespace
}  // namespace anyverbs::test
