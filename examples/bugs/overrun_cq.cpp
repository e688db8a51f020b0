// A burst of messages arrives while the server is busy, and its completion queue is smaller than its receive queue.
// On hardware: an asynchronous event that few programs read, and the connection is dead.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

#ifndef FIXED
    ibv_cq* arrivals = create_cq(pair.context, 3);
#else
    ibv_cq* arrivals = create_cq(pair.context, queue_depth);
#endif
    ibv_qp* qp = create_qp(server.pd, server.send_cq, arrivals);
    connect_both(client.qp, qp);

    for (uint32_t slot = 0; slot < queue_depth; ++slot) post_receive(qp, piece_of(server.mr, slot * 64, 64));
    for (uint32_t count = 0; count < queue_depth; ++count) post_send(client.qp, piece_of(client.mr, 0, 64));
    for (uint32_t count = 0; count < queue_depth; ++count) await_success(client.send_cq);
    for (uint32_t count = 0; count < queue_depth; ++count) await_success(arrivals);

    check(ibv_destroy_qp(qp), "ibv_destroy_qp");
    check(ibv_destroy_cq(arrivals), "ibv_destroy_cq");
    close_pair(pair);
}
