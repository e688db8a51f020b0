// The client is tuned to have 8 reads under way, and the server still has room for 1.
// On hardware: "remote invalid request error", but only when reads come faster than the server's NIC answers.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    ibv_qp_attr of_client = attributes_for(server.qp);
    ibv_qp_attr of_server = attributes_for(client.qp);
    of_client.max_rd_atomic = 8;
#ifdef FIXED
    of_server.max_dest_rd_atomic = of_client.max_rd_atomic;
#endif
    connect_qp(client.qp, of_client);
    connect_qp(server.qp, of_server);

    post_rdma(client.qp, IBV_WR_RDMA_READ, piece_of(client.mr, 0, 64), server.buffer, server.mr->rkey);
    await_success(client.send_cq);

    close_pair(pair);
}
