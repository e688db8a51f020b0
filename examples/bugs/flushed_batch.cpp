// One write of a batch has the local key of the wrong region, and only the status of the last is looked at.
// On hardware: "Work Request Flushed Error", of a request that has nothing wrong with it.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    static char header[32];
    ibv_mr* header_mr = register_memory(client.pd, header, sizeof header);
    ibv_sge pieces[] = {piece_of(client.mr, 0, 64), piece_of(client.mr, 64, 64), piece_of(client.mr, 128, 64)};
#ifndef FIXED
    pieces[1] = {reinterpret_cast<uintptr_t>(header), sizeof header, client.mr->lkey};
#else
    pieces[1] = {reinterpret_cast<uintptr_t>(header), sizeof header, header_mr->lkey};
#endif

    for (int id = 0; id < 3; ++id)
        post_rdma(client.qp, IBV_WR_RDMA_WRITE, pieces[id], server.buffer, server.mr->rkey, IBV_SEND_SIGNALED, id);
    next_completion(client.send_cq);
    next_completion(client.send_cq);
    await_success(client.send_cq);

    check(ibv_dereg_mr(header_mr), "ibv_dereg_mr");
    close_pair(pair);
}
