// The queue pair attributes that follow from what two ids have agreed.
#include <algorithm>
#include <cerrno>

#include "nic/base/refusal.hpp"
#include "nic/cm/id.hpp"

namespace anyverbs::nic::cm {

int Id::describe_transition(ibv_qp_attr& attributes) const {
    const ibv_qp_state target = attributes.qp_state;
    const Device& local = device();
    if (target > IBV_QPS_ERR) refuse(EINVAL, "qp_state is {}, which is no state", static_cast<int>(target));
    attributes = {.qp_state = target, .port_num = 1};
    constexpr int initial = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;

    // As in Linux, an id with no peer to describe gives the attributes for INIT whatever state is asked for.
    if (is_datagram()) {
        attributes.qkey = qkey();
        return initial | IBV_QP_QKEY;
    }
    require(state_ != State::listening, "give the queue pair to the new id of a CONNECT_REQUEST");
    if (state_ < State::request_sent || !route_.path) return initial | IBV_QP_ACCESS_FLAGS;
    require(state_ <= State::established, "it can no longer set up a queue pair. Destroy it");

    if (target == IBV_QPS_INIT) {
        attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
        if (responder_resources_ != 0) attributes.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
        return initial | IBV_QP_ACCESS_FLAGS;
    }
    if (target != IBV_QPS_RTR && target != IBV_QPS_RTS) {
        refuse(EINVAL, "qp_state is {}: set it to IBV_QPS_INIT, IBV_QPS_RTR or IBV_QPS_RTS", static_cast<int>(target));
    }
    require(state_ > State::request_sent, "RTR and RTS need the peer's reply");
    const ibv_sa_path_rec& path = *route_.path;

    if (target == IBV_QPS_RTR) {
        constexpr int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        attributes.ah_attr = address_vector(local, path);
        attributes.path_mtu = static_cast<ibv_mtu>(path.mtu);
        attributes.dest_qp_num = remote_.qp_number;
        attributes.rq_psn = starting_psn_;
        if (qp_type_ != IBV_QPT_RC && qp_type_ != IBV_QPT_XRC_RECV) return mask;
        attributes.max_dest_rd_atomic = responder_resources_;
        attributes.min_rnr_timer = 0;  // 655 ms, the longest, which is what Linux sets.
        return mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    }

    constexpr int mask = IBV_QP_STATE | IBV_QP_SQ_PSN;
    attributes.sq_psn = remote_.starting_psn;
    if (qp_type_ == IBV_QPT_UC) return mask;
    attributes.timeout = ack_timeout_.value_or(std::min(path.packet_life_time + 1, 31));  // There and back.
    if (qp_type_ == IBV_QPT_XRC_RECV) return mask | IBV_QP_TIMEOUT;
    attributes.retry_cnt = retry_count_;
    attributes.rnr_retry = remote_.rnr_retry_count;
    attributes.max_rd_atomic = initiator_depth_;
    return mask | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
}

}  // namespace anyverbs::nic::cm
