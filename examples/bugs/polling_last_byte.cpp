// The server takes the last byte of a write as the sign that all of it has come. The specification gives no such order.
// On hardware: it works on most NICs, and not with relaxed ordering or adaptive routing.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    for (int round = 1; round <= 100; ++round) {
        memset(client.buffer, round, buffer_size);
        const ibv_sge all = piece_of(client.mr, 0, buffer_size);
        ibv_wc completion = {};
        int completed = 0;
#ifndef FIXED
        post_rdma(client.qp, IBV_WR_RDMA_WRITE, all, server.buffer, server.mr->rkey);
        const volatile char* last = &server.buffer[buffer_size - 1];
        while (*last != round) completed += ibv_poll_cq(client.send_cq, 1, &completion);  // The client polls meanwhile.
#else
        post_receive(server.qp, piece_of(server.mr, 0, 0));
        post_rdma(client.qp, IBV_WR_RDMA_WRITE_WITH_IMM, all, server.buffer, server.mr->rkey);
        while (ibv_poll_cq(server.recv_cq, 1, &completion) == 0)
            completed += ibv_poll_cq(client.send_cq, 1, &completion);
#endif
        if (server.buffer[0] != round) fail("server", "the end of the message is here, and its start is not");
        if (completed == 0) await_success(client.send_cq);
    }

    close_pair(pair);
}
