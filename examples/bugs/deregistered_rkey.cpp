// The server offers a result to be read, and deregisters it as soon as the offer has gone out.
// On hardware: "remote access error", unless the client happens to be quick.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    static char result[64] = "42";
    ibv_mr* offered = register_memory(server.pd, result, sizeof result);
    const uint32_t rkey = offered->rkey;
#ifndef FIXED
    check(ibv_dereg_mr(offered), "ibv_dereg_mr");
#endif

    post_rdma(client.qp, IBV_WR_RDMA_READ, piece_of(client.mr, 0, sizeof result), result, rkey);
    await_success(client.send_cq);

#ifdef FIXED
    check(ibv_dereg_mr(offered), "ibv_dereg_mr");  // Once the client has said that it is done.
#endif

    close_pair(pair);
}
