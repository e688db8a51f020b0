// The buffer of a read is cleared after the post, so that no old text shows through.
// On hardware: now and then the answer is there first, and the program wipes it out.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;
    static char answer[64] = "the last answer";
    ibv_mr* mr = register_memory(client.pd, answer, sizeof answer, IBV_ACCESS_LOCAL_WRITE);

#ifdef FIXED
    memset(answer, 0, sizeof answer);
#endif
    post_rdma(client.qp, IBV_WR_RDMA_READ, piece_of(mr, 0, sizeof answer), server.buffer, server.mr->rkey);
#ifndef FIXED
    memset(answer, 0, sizeof answer);
#endif
    await_success(client.send_cq);

    check(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_pair(pair);
}
