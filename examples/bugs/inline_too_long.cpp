// A message is sent inline on a queue pair that never asked for room for it.
// On hardware: ENOMEM from ibv_post_send, though short messages fit in the room that the driver gives unasked.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const Side& client = pair.client;
#ifndef FIXED
    const uint32_t max_inline_data = 0;
#else
    const uint32_t max_inline_data = 200;
#endif
    ibv_qp* qp = create_qp(client.pd, client.send_cq, client.recv_cq, 1, max_inline_data);
    connect_both(qp, pair.server.qp);

    post_receive(pair.server.qp, piece_of(pair.server.mr, 0, buffer_size));
    post_send(qp, piece_of(client.mr, 0, 200), IBV_SEND_SIGNALED | IBV_SEND_INLINE);
    await_success(client.send_cq);

    check(ibv_destroy_qp(qp), "ibv_destroy_qp");
    close_pair(pair);
}
