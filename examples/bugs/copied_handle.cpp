// A program keeps a copy of the ibv_mr, which serves well for its keys, and then gives the copy to the library.
// On hardware: the driver's own fields, which lie behind the struct, are garbage, and it frees what it never allocated.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    static char table[1024];
    ibv_mr* mr = register_memory(pair.client.pd, table, sizeof table);

#ifndef FIXED
    ibv_mr kept = *mr;
    ibv_dereg_mr(&kept);
#else
    ibv_mr* kept = mr;
    ibv_dereg_mr(kept);
#endif

    close_pair(pair);
}
