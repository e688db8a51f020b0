// The mask for the step to RTR leaves out one of the attributes that the step needs.
// On hardware: EINVAL from ibv_modify_qp, with no word on which of twenty bits is wrong.
#include "setup.hpp"

int main() {
    const Pair pair = open_pair();
    const ibv_qp_attr attributes = attributes_for(pair.server.qp);
    move_to(IBV_QPS_INIT, pair.client.qp, attributes, init_mask);

    const int path = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
#ifndef FIXED
    move_to(IBV_QPS_RTR, pair.client.qp, attributes, path | IBV_QP_MAX_DEST_RD_ATOMIC);
#else
    move_to(IBV_QPS_RTR, pair.client.qp, attributes, path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
#endif

    close_pair(pair);
}
