// Each side takes the MTU from its own configuration, and they differ.
// On hardware: short messages pass, and the first one that is longer than the smaller MTU fails.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    ibv_qp_attr of_client = attributes_for(server.qp);
    ibv_qp_attr of_server = attributes_for(client.qp);
    of_client.path_mtu = IBV_MTU_1024;
    of_server.path_mtu = IBV_MTU_512;
#ifdef FIXED
    const ibv_mtu smaller = of_client.path_mtu < of_server.path_mtu ? of_client.path_mtu : of_server.path_mtu;
    of_client.path_mtu = of_server.path_mtu = smaller;
#endif
    connect_qp(client.qp, of_client);
    connect_qp(server.qp, of_server);

    post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 64), server.buffer, server.mr->rkey);
    await_success(client.send_cq);

    close_pair(pair);
}
