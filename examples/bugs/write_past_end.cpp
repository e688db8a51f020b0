// A ring wraps when a record starts beyond its end, and not when the record would end there.
// On hardware: "remote access error", after many writes that worked.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    const uint32_t record = 100;
    uint32_t offset = 0;
    for (int count = 0; count < 50; ++count, offset += record) {
#ifndef FIXED
        if (offset >= buffer_size) offset = 0;
#else
        if (offset + record > buffer_size) offset = 0;
#endif
        post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, record), server.buffer + offset,
                  server.mr->rkey);
        await_success(client.send_cq);
    }

    close_pair(pair);
}
