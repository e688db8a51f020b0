// One completion queue serves both sends and receives, and is sized for one of them.
// On hardware: it passes every test, and overruns under the first real load.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

#ifndef FIXED
    ibv_cq* cq = create_cq(pair.context, queue_depth - 1);
#else
    ibv_cq* cq = create_cq(pair.context, 2 * queue_depth);
#endif
    ibv_qp* qp = create_qp(client.pd, cq, cq);
    connect_both(qp, server.qp);

    post_rdma(qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 64), server.buffer, server.mr->rkey);
    await_success(cq);

    check(ibv_destroy_qp(qp), "ibv_destroy_qp");
    check(ibv_destroy_cq(cq), "ibv_destroy_cq");
    close_pair(pair);
}
