// All receives are posted to one buffer, as benchmarks do. This program wants the data.
// On hardware: when two messages come close together, the second overwrites the first before it is read.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    for (uint32_t slot = 0; slot < 4; ++slot) {
#ifndef FIXED
        const uint32_t offset = 0;
#else
        const uint32_t offset = slot * 256;
#endif
        post_receive(server.qp, piece_of(server.mr, offset, 256), slot);
    }

    post_send(client.qp, piece_of(client.mr, 0, 256));
    await_success(client.send_cq);

    close_pair(pair);
}
