// The server sends its key in network byte order, and the client uses it as it comes.
// On hardware: "remote access error".
#include <arpa/inet.h>

#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    const uint32_t on_the_socket = htonl(server.mr->rkey);
#ifndef FIXED
    const uint32_t rkey = on_the_socket;
#else
    const uint32_t rkey = ntohl(on_the_socket);
#endif

    post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 64), server.buffer, rkey);
    await_success(client.send_cq);

    close_pair(pair);
}
