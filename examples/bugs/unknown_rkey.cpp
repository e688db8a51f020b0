// The server's message has a field for the key, and the server forgets to fill it in.
// On hardware: "remote access error", as for every other mistake with a key.
#include "setup.hpp"

struct Offer {
    void* address;
    uint32_t rkey;
};

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

#ifndef FIXED
    const Offer offer = {server.buffer};
#else
    const Offer offer = {server.buffer, server.mr->rkey};
#endif

    post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 64), offer.address, offer.rkey);
    await_success(client.send_cq);

    close_pair(pair);
}
