// To save polling, no write is signalled. But only polling a completion frees the slots of the send queue.
// On hardware: all is well until the queue has filled once, and then ENOMEM for ever.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    for (int count = 1; count <= 256; ++count) {
#ifndef FIXED
        const unsigned flags = 0;
#else
        const unsigned flags = count % queue_depth == 0 ? IBV_SEND_SIGNALED : 0;
#endif
        post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 64), server.buffer, server.mr->rkey, flags);
        if (flags != 0) await_success(client.send_cq);
    }

    close_pair(pair);
}
