// The server's memory pool has a protection domain of its own, which is not that of the server's queue pair.
// On hardware: "remote access error", although key, address and rights are all correct.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;

#ifndef FIXED
    ibv_pd* domain = check(ibv_alloc_pd(pair.context), "ibv_alloc_pd");
#else
    ibv_pd* domain = pair.server.pd;
#endif
    static char pool[1024];
    ibv_mr* mr = register_memory(domain, pool, sizeof pool);

    post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 64), pool, mr->rkey);
    await_success(client.send_cq);

    check(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_pair(pair);
}
