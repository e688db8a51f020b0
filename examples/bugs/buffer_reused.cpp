// The next record is put in the buffer as soon as ibv_post_send has returned.
// On hardware: the NIC reads the buffer a little later, so now and then a record arrives twice and another never.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    const int records = 4;
    for (int number = 0; number < records; ++number) {
#ifndef FIXED
        const uint32_t slot = 0;
#else
        const uint32_t slot = number * 64;
#endif
        snprintf(client.buffer + slot, 64, "record %d", number);
        char* place = server.buffer + number * 64;
        post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, slot, 64), place, server.mr->rkey);
    }
    for (int number = 0; number < records; ++number) await_success(client.send_cq);

    close_pair(pair);
}
