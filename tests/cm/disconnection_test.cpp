// What a program may count on when it hears that its peer has left.
#include <chrono>

#include "cm/ids.hpp"

namespace anyverbs::test {
namespace {

// Libraries give up what is not there by then.
TEST(Disconnection, ComesAfterTheCompletionsOfWhatWasSent) {
    in_two_processes(
        [](Channel& client) {
            const Events events;
            const Id id = events.serve(client);
            const Region memory(id->pd, 64);
            must(post_receive(id->qp, {memory.piece(0, 64)}));
            client.barrier();
            events.expect(RDMA_CM_EVENT_DISCONNECTED);
            ibv_wc completion{};
            EXPECT_EQ(ibv_poll_cq(id->recv_cq, 1, &completion), 1);
            EXPECT_EQ(completion.status, IBV_WC_SUCCESS);
        },
        [](Channel& server) {
            const Events events;
            const Id id = events.dial(server);
            server.barrier();
            must(rdma_post_sendv(id.get(), nullptr, nullptr, 0, 0));
            next(id->send_cq, IBV_WC_SUCCESS);
            must(rdma_disconnect(id.get()));
            events.expect(RDMA_CM_EVENT_DISCONNECTED);
        });
}

TEST(Disconnection, IsAnsweredByThePeersOwnCall) {
    for (const bool by_destroying : {false, true}) {
        in_two_processes(
            [&](Channel& client) {
                const Events events;
                Id id = events.serve(client);
                events.expect(RDMA_CM_EVENT_DISCONNECTED);
                client.barrier();
                by_destroying ? id.reset() : must(rdma_disconnect(id.get()));
                client.barrier();
            },
            [](Channel& server) {
                const Events events;
                const Id id = events.dial(server);
                const auto start = Clock::now();
                must(rdma_disconnect(id.get()));
                // anyverbs stops waiting after a second, which a slow machine may let pass.
                EXPECT_TRUE(events.stays_quiet() || Clock::now() - start >= std::chrono::seconds(1));
                server.barrier();
                EXPECT_EQ(events.expect(RDMA_CM_EVENT_DISCONNECTED)->status, 0);
                server.barrier();
            });
    }
}

TEST(Disconnection, StartsNoTimeWaitForASideThatOnlyHearsOfIt) {
    in_a_process([] {
        const BothEnds ends;
        ends.establish();
        must(rdma_disconnect(ends.active.get()));
        ends.server.expect(RDMA_CM_EVENT_DISCONNECTED);
        EXPECT_FALSE(readable_within(std::chrono::milliseconds(700), ends.server.get()->fd));
        must(rdma_disconnect(ends.passive.get()));
        ends.server.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
    });
}

}  // namespace
}  // namespace anyverbs::test
