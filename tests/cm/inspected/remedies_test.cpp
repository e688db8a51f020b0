// An explanation names the parameter of the connection manager that its user must change.
#include <cstdint>
#include <string>

#include "cm/ids.hpp"
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

constexpr rdma_conn_param generous{
    .responder_resources = 4, .initiator_depth = 4, .retry_count = 7, .rnr_retry_count = 7};

enum class Sender : std::uint8_t { client, server };

std::string told(rdma_conn_param asked, rdma_conn_param granted, Sender sender, ibv_wr_opcode opcode) {
    const Settings loud{{"QUIET", "0"}, {"EXPLAIN", "all"}};
    return stderr_of([&] {
        const Events server;
        const Events client;
        const Id listener = server.listener();
        const Id active = client.routed({local_host(), port_of(listener.get())});
        create_queue_pair(active.get());
        must(rdma_connect(active.get(), &asked));
        const Id passive = server.request();
        create_queue_pair(passive.get());
        must(rdma_accept(passive.get(), &granted));
        client.expect(RDMA_CM_EVENT_ESTABLISHED);
        server.expect(RDMA_CM_EVENT_ESTABLISHED);
        const rdma_cm_id& id = sender == Sender::client ? *active : *passive;
        const Region memory(id.pd, 4096);
        must(Work(opcode, {memory.piece(0, 8)}).to(memory.remote()).post(id.qp));
        EXPECT_NE(next(id.send_cq).status, IBV_WC_SUCCESS);
    });
}

TEST(Remedy, ForAReceiverThatIsNotReadyIsOnTheOtherSide) {
    EXPECT_TRUE(
        says(told(generous, {}, Sender::client, IBV_WR_SEND), "the rnr_retry_count of the server's rdma_accept is 0"));
    EXPECT_TRUE(
        says(told({}, {}, Sender::server, IBV_WR_SEND), "the rnr_retry_count of the client's rdma_connect is 0"));
}

TEST(Remedy, ForAReadIsADepth) {
    EXPECT_TRUE(says(told(generous, {}, Sender::client, IBV_WR_RDMA_READ),
                     "the responder_resources of the server's rdma_accept"));
    EXPECT_TRUE(
        says(told(generous, {}, Sender::server, IBV_WR_RDMA_READ), "the initiator_depth of the server's rdma_accept"));
}

}  // namespace
}  // namespace anyverbs::test
