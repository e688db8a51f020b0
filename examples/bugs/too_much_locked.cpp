// A whole arena is registered, although only its start is ever sent.
// On hardware: it works for root, and gives ENOMEM to a user or a container with the usual `ulimit -l` of 8 MiB.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    alignas(65536) static char arena[9 << 20];

#ifndef FIXED
    ibv_mr* mr = register_memory(pair.client.pd, arena, sizeof arena);
#else
    ibv_mr* mr = register_memory(pair.client.pd, arena, 1 << 20);
#endif

    check(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_pair(pair);
}
