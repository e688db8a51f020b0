// The queue pair, shared receive queue and completion queues that an id can make for the program.
#include <rdma/rdma_verbs.h>

#include <utility>

#include "abi/rdmacm/handle.hpp"
#include "nic/inspect/check/checker.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::rdmacm;
using nic::cm::Id;

namespace {

// The inline helpers of rdma_verbs.h expect the id as the queue's context.
void create_completions(Handle& handle, std::uint32_t depth, ibv_cq*& cq, ibv_comp_channel*& channel) {
    if (depth == 0 || cq != nullptr) return;
    channel = check_verb(ibv_create_comp_channel(handle.verbs), "ibv_create_comp_channel");
    rdma_cm_id* id = &handle;
    cq = check_verb(ibv_create_cq(handle.verbs, static_cast<int>(depth), id, channel, 0), "ibv_create_cq");
}

void destroy_completions(Handle& handle) noexcept {
    if (handle.qp_type == IBV_QPT_XRC_RECV && handle.srq != nullptr) return;  // That still completes into them.
    if (handle.qp != nullptr) return;
    if (handle.send_cq == handle.recv_cq) handle.send_cq = nullptr;
    if (handle.send_cq_channel == handle.recv_cq_channel) handle.send_cq_channel = nullptr;
    for (ibv_cq** cq : {&handle.send_cq, &handle.recv_cq}) {
        if (*cq != nullptr) ibv_destroy_cq(std::exchange(*cq, nullptr));
    }
    for (ibv_comp_channel** channel : {&handle.send_cq_channel, &handle.recv_cq_channel}) {
        if (*channel != nullptr) ibv_destroy_comp_channel(std::exchange(*channel, nullptr));
    }
}

ibv_xrcd* default_xrcd(Handle& handle) {
    return handle.library.default_xrcd(static_cast<std::size_t>(handle.device().index()));
}

// A connected queue pair goes to INIT, so that it can take receives. A datagram one goes all the way.
void start_queue_pair(Handle& handle) {
    ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT};
    const int mask = handle.locked([&](const Id& id) { return id.describe_transition(attributes); });
    check_verb(ibv_modify_qp(handle.qp, &attributes, mask), "ibv_modify_qp");
    if (handle.qp_type != IBV_QPT_UD) return;
    attributes.qp_state = IBV_QPS_RTR;
    check_verb(ibv_modify_qp(handle.qp, &attributes, IBV_QP_STATE), "ibv_modify_qp");
    attributes.qp_state = IBV_QPS_RTS;
    check_verb(ibv_modify_qp(handle.qp, &attributes, IBV_QP_STATE | IBV_QP_SQ_PSN), "ibv_modify_qp");
}

void create_queue_pair(Handle& handle, ibv_qp_init_attr_ex& wanted) {
    handle.device();
    if (handle.qp != nullptr) nic::refuse(EINVAL, "the id has a queue pair already: call rdma_destroy_qp first");
    if ((wanted.comp_mask & IBV_QP_INIT_ATTR_PD) == 0 || wanted.pd == nullptr) wanted.pd = handle.pd;
    wanted.comp_mask |= IBV_QP_INIT_ATTR_PD;
    if (wanted.pd->context != handle.verbs) {
        nic::refuse(EINVAL, "the protection domain belongs to another context: allocate it on id->verbs");
    }
    if ((wanted.qp_type == IBV_QPT_UD) != (handle.qp_type == IBV_QPT_UD)) {
        nic::refuse(EINVAL,
                    "qp_type does not suit the id: IBV_QPT_UD goes with RDMA_PS_UDP, and IBV_QPT_RC with RDMA_PS_TCP");
    }
    const auto differ = [](const ibv_cq* a, const ibv_cq* b) { return a != nullptr && b != nullptr && a != b; };
    if (differ(wanted.send_cq, handle.send_cq) || differ(wanted.recv_cq, handle.recv_cq)) {
        nic::refuse(EINVAL, "the id has other completion queues already: leave send_cq and recv_cq null");
    }
    if (handle.qp_type == IBV_QPT_XRC_RECV) {
        if ((wanted.comp_mask & IBV_QP_INIT_ATTR_XRCD) == 0 || wanted.xrcd == nullptr)
            wanted.xrcd = default_xrcd(handle);
        wanted.comp_mask |= IBV_QP_INIT_ATTR_XRCD;
    }

    ibv_qp_init_attr_ex attributes = wanted;  // A failure must not leave the program pointers to destroyed queues.
    try {
        if (attributes.recv_cq == nullptr) {
            create_completions(handle, attributes.cap.max_recv_wr, handle.recv_cq, handle.recv_cq_channel);
            attributes.recv_cq = handle.recv_cq;
        }
        if (attributes.send_cq == nullptr) {
            create_completions(handle, attributes.cap.max_send_wr, handle.send_cq, handle.send_cq_channel);
            attributes.send_cq = handle.send_cq;
        }
        if (attributes.srq == nullptr) attributes.srq = handle.srq;
        handle.qp = check_verb(ibv_create_qp_ex(handle.verbs, &attributes), "ibv_create_qp_ex");
        start_queue_pair(handle);
    } catch (const std::exception&) {
        handle.destroy_queue_pair();
        throw;
    }
    handle.created_qp_number = handle.qp->qp_num;
    handle.pd = attributes.pd;
    wanted = attributes;
}

void create_shared_queue(Handle& handle, ibv_srq_init_attr_ex& wanted) {
    handle.device();
    if ((wanted.comp_mask & IBV_SRQ_INIT_ATTR_TYPE) == 0) nic::refuse(EINVAL, "comp_mask lacks IBV_SRQ_INIT_ATTR_TYPE");
    if ((wanted.comp_mask & IBV_SRQ_INIT_ATTR_PD) == 0 || wanted.pd == nullptr) wanted.pd = handle.pd;
    wanted.comp_mask |= IBV_SRQ_INIT_ATTR_PD;

    ibv_srq_init_attr_ex attributes = wanted;
    try {
        if (attributes.srq_type == IBV_SRQT_XRC) {
            if ((attributes.comp_mask & IBV_SRQ_INIT_ATTR_XRCD) == 0 || attributes.xrcd == nullptr) {
                attributes.xrcd = default_xrcd(handle);
            }
            if ((attributes.comp_mask & IBV_SRQ_INIT_ATTR_CQ) == 0 || attributes.cq == nullptr) {
                create_completions(handle, attributes.attr.max_wr, handle.recv_cq, handle.recv_cq_channel);
                attributes.cq = handle.recv_cq;
            }
            attributes.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
        }
        handle.srq = check_verb(ibv_create_srq_ex(handle.verbs, &attributes), "ibv_create_srq_ex");
    } catch (const std::exception&) {
        destroy_completions(handle);
        throw;
    }
    wanted = attributes;
}

// Error paths often destroy what was never made, and librdmacm follows the null pointer.
[[noreturn]] void refuse_missing(const Handle& handle, const char* field) {
    if (auto* checker = nic::check::Checker::if_any()) {
        const nic::Guard guard(handle.library.lock);
        checker->blame(nic::check::Severity::error, nic::check::FindingKind::bad_handle, nullptr,
                       "{} finds that id->{} is null, and on hardware it would crash. Test that field first",
                       nic::Call::outermost_name(), field);
    }
    nic::refuse(EINVAL, "id->{} is null, and on hardware this call would crash. Test that field first", field);
}

}  // namespace

void Handle::destroy_queue_pair() noexcept {
    if (qp != nullptr) ibv_destroy_qp(std::exchange(qp, nullptr));
    destroy_completions(*this);
}

void Handle::destroy_shared_queue() noexcept {
    ibv_destroy_srq(std::exchange(srq, nullptr));
    destroy_completions(*this);
}

extern "C" {

int rdma_create_qp_ex(rdma_cm_id* id, ibv_qp_init_attr_ex* qp_init_attr) {
    return returning_minus_one(__func__,
                               [&] { create_queue_pair(Handle::from(id), *given(qp_init_attr, "qp_init_attr")); });
}

int rdma_create_qp(rdma_cm_id* id, ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
    return returning_minus_one(__func__, [&] {
        ibv_qp_init_attr& basic = *given(qp_init_attr, "qp_init_attr");
        ibv_qp_init_attr_ex extended{basic.qp_context, basic.send_cq,    basic.recv_cq,       basic.srq, basic.cap,
                                     basic.qp_type,    basic.sq_sig_all, IBV_QP_INIT_ATTR_PD, pd};
        create_queue_pair(Handle::from(id), extended);
        basic.send_cq = extended.send_cq;
        basic.recv_cq = extended.recv_cq;
        basic.srq = extended.srq;
        basic.cap = extended.cap;
    });
}

void rdma_destroy_qp(rdma_cm_id* id) {
    returning_errno(__func__, [&] {
        Handle& handle = Handle::from(id);
        if (handle.qp == nullptr) refuse_missing(handle, "qp");
        handle.destroy_queue_pair();
    });
}

int rdma_create_srq_ex(rdma_cm_id* id, ibv_srq_init_attr_ex* attr) {
    return returning_minus_one(__func__, [&] { create_shared_queue(Handle::from(id), *given(attr, "attr")); });
}

int rdma_create_srq(rdma_cm_id* id, ibv_pd* pd, ibv_srq_init_attr* attr) {
    return returning_minus_one(__func__, [&] {
        Handle& handle = Handle::from(id);
        ibv_srq_init_attr_ex extended{.srq_context = given(attr, "attr")->srq_context,
                                      .attr = attr->attr,
                                      .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
                                      .srq_type = handle.qp_type == IBV_QPT_XRC_RECV ? IBV_SRQT_XRC : IBV_SRQT_BASIC,
                                      .pd = pd};
        create_shared_queue(handle, extended);
        attr->attr = extended.attr;
    });
}

void rdma_destroy_srq(rdma_cm_id* id) {
    returning_errno(__func__, [&] {
        Handle& handle = Handle::from(id);
        if (handle.srq == nullptr) refuse_missing(handle, "srq");
        handle.destroy_shared_queue();
    });
}

}  // extern "C"
