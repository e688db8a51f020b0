// The server maps a fresh inbox for each job, and keeps the registration if the address is the same.
// On hardware: the client's write succeeds, into the old pages, and the server sees only zeros.
#include <sys/mman.h>

#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    ibv_mr* mr = nullptr;
    for (int job = 0; job < 8; ++job) {
        void* inbox = mmap(nullptr, buffer_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (mr == nullptr || mr->addr != inbox) {
            if (mr != nullptr) check(ibv_dereg_mr(mr), "ibv_dereg_mr");
            mr = register_memory(server.pd, inbox, buffer_size);
        }
        post_rdma(client.qp, IBV_WR_RDMA_WRITE, piece_of(client.mr, 0, 64), inbox, mr->rkey);
        await_success(client.send_cq);
#ifdef FIXED
        check(ibv_dereg_mr(mr), "ibv_dereg_mr");
        mr = nullptr;
#endif
        munmap(inbox, buffer_size);
    }

    if (mr != nullptr) check(ibv_dereg_mr(mr), "ibv_dereg_mr");

    close_pair(pair);
}
