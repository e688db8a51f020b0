// The region allows remote writes, but the queue pair, whose set-up was copied from a ping-pong, does not.
// On hardware: the write fails, and everyone looks at the region's flags.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    ibv_qp_attr of_server = attributes_for(client.qp);
#ifndef FIXED
    of_server.qp_access_flags = 0;
#else
    of_server.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
#endif
    connect_qp(server.qp, of_server);
    connect_qp(client.qp, attributes_for(server.qp));

    post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 64), server.buffer, server.mr->rkey);
    await_success(client.send_cq);

    close_pair(pair);
}
