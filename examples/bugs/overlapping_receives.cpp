// The receives have grown by a header, and the distance between them has not.
// On hardware: a long message overwrites the start of the next, and no call fails.
#include "setup.hpp"

int main() {
    const Pair pair = connected_pair();
    const Side& client = pair.client;
    const Side& server = pair.server;

    const uint32_t header = 40;
    const uint32_t payload = 256;
    for (uint32_t slot = 0; slot < 4; ++slot) {
#ifndef FIXED
        const uint32_t offset = slot * payload;
#else
        const uint32_t offset = slot * (header + payload);
#endif
        post_receive(server.qp, piece_of(server.mr, offset, header + payload), slot);
    }

    post_send(client.qp, piece_of(client.mr, 0, header + payload));
    await_success(client.send_cq);

    close_pair(pair);
}
