// Each connection makes a completion queue and a queue pair, and only the queue pair is destroyed.
// On hardware: a server that has run for some weeks can make no more connections.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();

    for (int connection = 0; connection < 5; ++connection) {
        ibv_cq* cq = create_cq(pair.context, 2 * queue_depth);
        ibv_qp* qp = create_qp(pair.server.pd, cq, cq);
        check(ibv_destroy_qp(qp), "ibv_destroy_qp");
#ifdef FIXED
        check(ibv_destroy_cq(cq), "ibv_destroy_cq");
#endif
    }

    close_pair(pair);
}
