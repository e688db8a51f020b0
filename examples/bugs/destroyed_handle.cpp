// A region is released when its request ends, and again by the code that tidies up.
// On hardware: a use after free inside the library, which may crash, or deregister somebody else's region.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    static char request[64];
    ibv_mr* mr = register_memory(pair.client.pd, request, sizeof request);

    check(ibv_dereg_mr(mr), "ibv_dereg_mr");
#ifdef FIXED
    mr = nullptr;
#endif

    if (mr != nullptr) ibv_dereg_mr(mr);

    close_pair(pair);
}
