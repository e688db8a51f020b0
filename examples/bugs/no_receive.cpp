// The server posts a receive for the first message, and forgets to post another.
// On hardware: "RNR retry counter exceeded" at the sender, or with an rnr_retry of 7, a silent hang.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    ibv_qp_attr of_client = attributes_for(server.qp);
    of_client.rnr_retry = 3;
    connect_qp(client.qp, of_client);
    connect_qp(server.qp, attributes_for(client.qp));

    post_receive(server.qp, piece_of(server.mr, 0, buffer_size));
    for (int count = 0; count < 2; ++count) {
        post_send(client.qp, piece_of(client.mr, 0, 64));
        await_success(client.send_cq);
        await_success(server.recv_cq);
#ifdef FIXED
        post_receive(server.qp, piece_of(server.mr, 0, buffer_size));
#endif
    }

    close_pair(pair);
}
