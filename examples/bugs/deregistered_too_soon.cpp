// A message is deregistered once it has been posted, and not once it has completed.
// On hardware: it works while the receiver keeps up, and gives "local protection error" when the send is repeated.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    static char message[64] = "hello";
    ibv_mr* mr = register_memory(client.pd, message, sizeof message);
    post_send(client.qp, piece_of(mr, 0, sizeof message));
#ifndef FIXED
    check(ibv_dereg_mr(mr), "ibv_dereg_mr");
#endif

    post_receive(server.qp, piece_of(server.mr, 0, buffer_size));  // The server is late.
    await_success(client.send_cq);
#ifdef FIXED
    check(ibv_dereg_mr(mr), "ibv_dereg_mr");
#endif

    close_pair(pair);
}
