// A region that was registered to be written is also read.
// On hardware: "remote access error".
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    const unsigned writable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    static char table[1024];
#ifndef FIXED
    ibv_mr* mr = register_memory(server.pd, table, sizeof table, writable);
#else
    ibv_mr* mr = register_memory(server.pd, table, sizeof table, writable | IBV_ACCESS_REMOTE_READ);
#endif

    post_rdma(client.qp, IBV_WR_RDMA_READ, piece_of(client.mr, 0, 64), table, mr->rkey);
    await_success(client.send_cq);

    check(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_pair(pair);
}
