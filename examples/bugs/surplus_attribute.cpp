// Code that was written for UD still sets a Q_Key, which an RC queue pair does not have.
// On hardware: EINVAL from ibv_modify_qp. One bit too many is as bad as one too few.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const ibv_qp_attr attributes = attributes_for(pair.server.qp);

    const int port = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
#ifndef FIXED
    move_to(IBV_QPS_INIT, pair.client.qp, attributes, port | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY);
#else
    move_to(IBV_QPS_INIT, pair.client.qp, attributes, port | IBV_QP_ACCESS_FLAGS);
#endif

    close_pair(pair);
}
