// A completion event is taken from its channel, and never acknowledged.
// On hardware: all works until the end, where ibv_destroy_cq waits for ever.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    ibv_comp_channel* channel = check(ibv_create_comp_channel(pair.context), "ibv_create_comp_channel");
    ibv_cq* cq = create_cq(pair.context, queue_depth, channel);
    ibv_qp* qp = create_qp(client.pd, cq, client.recv_cq);
    connect_both(qp, server.qp);

    check(ibv_req_notify_cq(cq, 0), "ibv_req_notify_cq");
    post_rdma(qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 64), server.buffer, server.mr->rkey);
    ibv_cq* woken = nullptr;
    void* cookie = nullptr;
    if (ibv_get_cq_event(channel, &woken, &cookie) != 0) fail("ibv_get_cq_event", strerror(errno));
#ifdef FIXED
    ibv_ack_cq_events(woken, 1);
#endif
    await_success(woken);

    check(ibv_destroy_qp(qp), "ibv_destroy_qp");
    check(ibv_destroy_cq(cq), "ibv_destroy_cq");
    check(ibv_destroy_comp_channel(channel), "ibv_destroy_comp_channel");
    close_pair(pair);
}
