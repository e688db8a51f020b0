// Each side picks a first sequence number, and then expects its own instead of its peer's.
// On hardware: "transport retry counter exceeded", or requests are taken for duplicates and have no effect.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    ibv_qp_attr of_client = attributes_for(server.qp);
    ibv_qp_attr of_server = attributes_for(client.qp);
    of_client.sq_psn = 0x5000;
    of_server.sq_psn = 0x3000;
#ifndef FIXED
    of_client.rq_psn = of_client.sq_psn;
    of_server.rq_psn = of_server.sq_psn;
#else
    of_client.rq_psn = of_server.sq_psn;
    of_server.rq_psn = of_client.sq_psn;
#endif
    connect_qp(client.qp, of_client);
    connect_qp(server.qp, of_server);

    post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 64), server.buffer, server.mr->rkey);
    await_success(client.send_cq);

    close_pair(pair);
}
