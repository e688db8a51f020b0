// A message is gathered from more pieces than the queue pair was made for.
// On hardware: ENOMEM from ibv_post_send, the same as for a full queue.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const Side& client = pair.client;
    constexpr int rows = 8;
#ifndef FIXED
    const uint32_t max_send_sge = 1;
#else
    const uint32_t max_send_sge = rows;
#endif
    ibv_qp* qp = create_qp(client.pd, client.send_cq, client.recv_cq, max_send_sge);
    connect_both(qp, pair.server.qp);

    ibv_sge column[rows];
    for (int row = 0; row < rows; ++row) column[row] = piece_of(client.mr, row * 512, 8);
    post_receive(pair.server.qp, piece_of(pair.server.mr, 0, buffer_size));
    post(qp, {.sg_list = column, .num_sge = rows, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED});
    await_success(client.send_cq);

    check(ibv_destroy_qp(qp), "ibv_destroy_qp");
    close_pair(pair);
}
