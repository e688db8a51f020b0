// The client gives up on a slow server, and unmaps the memory for the result. Its read is still in the queue.
// On hardware: nothing shows, but the pages stay pinned, and a late read lands where nobody can see it.
#include <sys/mman.h>

#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    void* result = mmap(nullptr, buffer_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ibv_mr* mr = register_memory(client.pd, result, buffer_size);
    post_send(client.qp, piece_of(client.mr, 0, 64));  // The server has no receive, so this holds up the read.
    post_rdma(client.qp, IBV_WR_RDMA_READ, piece_of(mr, 0, buffer_size), server.buffer, server.mr->rkey);

#ifndef FIXED
    munmap(result, buffer_size);
#endif
    move_to(IBV_QPS_RESET, client.qp, {}, IBV_QP_STATE);  // Drops all its work.
    check(ibv_dereg_mr(mr), "ibv_dereg_mr");
#ifdef FIXED
    munmap(result, buffer_size);
#endif

    close_pair(pair);
}
