// What a program may count on when it hears that its peer has left.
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

}  // namespace
}  // namespace anyverbs::test
