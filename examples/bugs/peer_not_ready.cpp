// The client starts as soon as its own queue pair is connected, and does not wait for the server's.
// On hardware: "transport retry counter exceeded" whenever the server is slow, as if a cable were out.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    connect_qp(client.qp, attributes_for(server.qp));
    move_to(IBV_QPS_INIT, server.qp, attributes_for(client.qp), init_mask);
#ifdef FIXED
    move_to(IBV_QPS_RTR, server.qp, attributes_for(client.qp), rtr_mask);  // And only then tell the client to start.
#endif

    post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 64), server.buffer, server.mr->rkey);
    await_success(client.send_cq);

    close_pair(pair);
}
