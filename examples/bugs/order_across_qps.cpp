// The data goes over one queue pair, and the word that it is there over another. Only each by itself keeps an order.
// On hardware: the short message overtakes the long one, more often the busier the NIC is.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    ibv_qp* client_control = create_qp(client.pd, client.send_cq, client.recv_cq);
    ibv_qp* server_control = create_qp(server.pd, server.send_cq, server.recv_cq);
    connect_both(client_control, server_control);

    for (int round = 1; round <= 100; ++round) {
        post_receive(server_control, piece_of(server.mr, 2048, 8));
        memset(client.buffer, round, 2048);
        post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 2048), server.buffer, server.mr->rkey);
#ifdef FIXED
        await_success(client.send_cq);
#endif
        post_send(client_control, piece_of(client.mr, 2048, 8));

        await_success(server.recv_cq);
        if (server.buffer[0] != round) fail("server", "the notice is here, and the data is not");
#ifndef FIXED
        await_success(client.send_cq);
#endif
        await_success(client.send_cq);
    }

    check(ibv_destroy_qp(client_control), "ibv_destroy_qp");
    check(ibv_destroy_qp(server_control), "ibv_destroy_qp");
    close_pair(pair);
}
