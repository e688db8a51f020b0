// The reply has come, so the request has arrived, so its completion must be there. The last step does not follow.
// On hardware: the acknowledgement can be late or lost, and then the reply overtakes it.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    for (int round = 0; round < 100; ++round) {
        post_receive(server.qp, piece_of(server.mr, 0, 64));
        post_receive(client.qp, piece_of(client.mr, 64, 64));
        post_send(client.qp, piece_of(client.mr, 0, 64));

        await_success(server.recv_cq);
        post_send(server.qp, piece_of(server.mr, 64, 64));
        await_success(server.send_cq);

        await_success(client.recv_cq);
#ifndef FIXED
        ibv_wc sent = {};
        if (ibv_poll_cq(client.send_cq, 1, &sent) != 1)
            fail("client", "the reply is here, and the send has not completed");
#else
        await_success(client.send_cq);
#endif
    }

    close_pair(pair);
}
