// Memory is unmapped while a write from it is under way.
// On hardware: pinning keeps the pages, so it works until the day the region is registered on demand.
#include <sys/mman.h>

#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    for (int count = 0; count < 16; ++count) {
        void* block = mmap(nullptr, buffer_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        ibv_mr* mr = register_memory(client.pd, block, buffer_size);
        post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(mr, 0, buffer_size), server.buffer, server.mr->rkey);
#ifndef FIXED
        munmap(block, buffer_size);
        await_success(client.send_cq);
        check(ibv_dereg_mr(mr), "ibv_dereg_mr");
#else
        await_success(client.send_cq);
        check(ibv_dereg_mr(mr), "ibv_dereg_mr");
        munmap(block, buffer_size);
#endif
    }

    close_pair(pair);
}
