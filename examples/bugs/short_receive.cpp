// The receive has room for the payload, but not for the header in front of it.
// On hardware: "remote invalid request error" at the sender, and "local length error" at the receiver.
#include "setup.hpp"

struct Message {
    uint64_t header;
    char payload[256];
};

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

#ifndef FIXED
    post_receive(server.qp, piece_of(server.mr, 0, sizeof(Message::payload)));
#else
    post_receive(server.qp, piece_of(server.mr, 0, sizeof(Message)));
#endif
    post_send(client.qp, piece_of(client.mr, 0, sizeof(Message)));
    await_success(client.send_cq);

    close_pair(pair);
}
