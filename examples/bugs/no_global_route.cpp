// The peer is addressed by its LID alone. RoCE has no LIDs.
// On hardware: it works on InfiniBand for years, and gives EINVAL on the first Ethernet port.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    ibv_port_attr port = {};
    check(ibv_query_port(pair.context, 1, &port), "ibv_query_port");

    ibv_qp_attr attributes = attributes_for(pair.server.qp);
    attributes.ah_attr = {.dlid = port.lid, .port_num = 1};
#ifdef FIXED
    if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
        attributes.ah_attr.is_global = 1;
        attributes.ah_attr.grh.hop_limit = 64;
        check(ibv_query_gid(pair.context, 1, 0, &attributes.ah_attr.grh.dgid), "ibv_query_gid");
    }
#endif
    connect_qp(pair.client.qp, attributes);

    close_pair(pair);
}
