// A cache of registrations goes by address. But free() gives the pages back, and malloc() puts new ones there.
// On hardware: every call succeeds, and the NIC sends what was in the old pages.
#include <malloc.h>

#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    const size_t size = 1 << 20;
    mallopt(M_MMAP_THRESHOLD, size);  // As glibc treats the first large block, and all of more than 32 MiB.
    ibv_mr* cached = nullptr;
    for (int count = 0; count < 8; ++count) {
        char* message = check(static_cast<char*>(malloc(size)), "malloc");
        snprintf(message, 64, "message %d", count);
        if (cached == nullptr || cached->addr != message) {
            if (cached != nullptr) check(ibv_dereg_mr(cached), "ibv_dereg_mr");
            cached = register_memory(client.pd, message, size);
        }
        post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(cached, 0, 64), server.buffer, server.mr->rkey);
        await_success(client.send_cq);
#ifdef FIXED
        check(ibv_dereg_mr(cached), "ibv_dereg_mr");
        cached = nullptr;
#endif
        free(message);
    }

    if (cached != nullptr) check(ibv_dereg_mr(cached), "ibv_dereg_mr");

    close_pair(pair);
}
