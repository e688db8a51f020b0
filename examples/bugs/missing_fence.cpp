// A record is read from the server and written back to another place, by two requests that are posted together.
// On hardware: the write does not wait for the answer to the read, and sends what the buffer held before.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;
    strcpy(server.buffer, "a record");

#ifndef FIXED
    const unsigned flags = IBV_SEND_SIGNALED;
#else
    const unsigned flags = IBV_SEND_SIGNALED | IBV_SEND_FENCE;
#endif
    const ibv_sge record = piece_of(client.mr, 0, 64);
    post_rdma(client.qp, IBV_WR_RDMA_READ, record, server.buffer, server.mr->rkey, IBV_SEND_SIGNALED, 1);
    post_rdma(client.qp, IBV_WR_RDMA_WRITE, record, server.buffer + 64, server.mr->rkey, flags, 2);
    await_success(client.send_cq);
    await_success(client.send_cq);

    close_pair(pair);
}
