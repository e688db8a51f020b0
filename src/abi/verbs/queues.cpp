// Queue pairs, shared receive queues, address handles and multicast.

#include <infiniband/verbs.h>

#include "abi/entry.hpp"
#include "abi/verbs/objects.hpp"
#include "abi/verbs/operations.hpp"
#include "nic/base/misuse.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/objects/address_handle.hpp"
#include "nic/objects/memory_objects.hpp"
#include "nic/objects/qp_plan.hpp"
#include "nic/objects/queue_pair.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using nic::Guard;

using nic::QueuePair;
using nic::SharedReceiveQueue;

namespace {

QueuePair& queue_pair_of(ibv_qp* qp) { return undamaged<QueuePair>(qp, "qp"); }
SharedReceiveQueue& shared_queue_of(ibv_srq* srq) { return undamaged<SharedReceiveQueue>(srq, "srq"); }

ibv_qp* make_standard(nic::Context& context, const ibv_qp_init_attr_ex& wanted, ibv_qp_cap& granted) {
    return make_queue_pair(context, context.profile().plan_queue_pair(context.device(), wanted), granted);
}

ibv_srq* make_shared_queue(nic::Context& context, const ibv_srq_init_attr_ex& wanted, ibv_srq_attr& granted) {
    auto& queue = make<SharedReceiveQueue>(context, wanted);
    granted.max_wr = queue.receives().depth();
    granted.max_sge = queue.receives().max_sge();
    return &queue.handle;
}

int post_send(ibv_qp* qp, ibv_send_wr* chain, ibv_send_wr** refused) {
    return QueuePair::from(qp).post_send(chain, refused);
}

int post_recv(ibv_qp* qp, ibv_recv_wr* chain, ibv_recv_wr** refused) {
    return QueuePair::from(qp).post_receive(chain, refused);
}

int post_srq_recv(ibv_srq* srq, ibv_recv_wr* chain, ibv_recv_wr** refused) {
    return SharedReceiveQueue::from(srq).post(chain, refused);
}

int bind_mw(ibv_qp* qp, ibv_mw* mw, ibv_mw_bind* bind) {
    if (const int error = nic::MemoryWindow::check_plain_bind(bind->bind_info); error != 0) return error;
    nic::BuiltRequest wr{{.wr_id = bind->wr_id, .opcode = IBV_WR_BIND_MW, .send_flags = bind->send_flags}};
    wr.bind_mw = {.mw = mw, .rkey = ibv_inc_rkey(mw->rkey), .bind_info = bind->bind_info};
    const int error = QueuePair::from(qp).post_all_or_nothing(&wr);
    if (error == 0) mw->rkey = wr.bind_mw.rkey;
    return error;
}

}  // namespace

ibv_qp* abi::make_queue_pair(nic::Context& context, const nic::QueuePairPlan& plan, ibv_qp_cap& granted) {
    auto& queue_pair = make<QueuePair>(context, plan);
    if (queue_pair.batch() != nullptr) install_work_builders(queue_pair);
    if (nic::check::Checker* checker = nic::check::Checker::if_any()) {
        const Guard guard(checker->core.control);
        nic::check::despite_memory([&] { checker->on_created(queue_pair, granted); });
    }
    granted = queue_pair.attributes().cap;
    return queue_pair.verbs();
}

void abi::install_queue_operations(verbs_context& context) noexcept {
    context.context.ops.post_send = post_send;
    context.context.ops.post_recv = post_recv;
    context.context.ops.post_srq_recv = post_srq_recv;
    context.context.ops.bind_mw = bind_mw;
    context.create_qp_ex = [](ibv_context* owner, ibv_qp_init_attr_ex* wanted) {
        return returning_pointer("ibv_create_qp_ex",
                                 [&] { return make_standard(context_of(owner), *wanted, wanted->cap); });
    };
    context.open_qp = [](ibv_context* owner, ibv_qp_open_attr* wanted) {
        return returning_pointer("ibv_open_qp",
                                 [&] { return make<QueuePair>(context_of(owner), *given(wanted, "attr")).verbs(); });
    };
    context.create_srq_ex = [](ibv_context* owner, ibv_srq_init_attr_ex* wanted) {
        return returning_pointer("ibv_create_srq_ex",
                                 [&] { return make_shared_queue(context_of(owner), *wanted, wanted->attr); });
    };
    context.get_srq_num = [](ibv_srq* srq, std::uint32_t* number) {
        *number = SharedReceiveQueue::from(srq).number();
        return 0;
    };
}

extern "C" {

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
    return returning_pointer(__func__, [&] {
        ibv_qp_init_attr& basic = *given(qp_init_attr, "qp_init_attr");
        return make_standard(domain_of(pd).context(), extended(basic, pd), basic.cap);
    });
}

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) {
    if (qp == nullptr) returning_errno(__func__, [] { nic::refuse_null("qp"); });
    return qp != nullptr && QueuePair::from(qp).batch() != nullptr ? &QueuePair::from(qp).handle.extended : nullptr;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
    return returning_errno(__func__, [&] {
        QueuePair& pair = queue_pair_of(qp);
        pair.modify(*given(attr, "attr"), attr_mask);
        if ((attr_mask & IBV_QP_STATE) != 0 && attr->qp_state == IBV_QPS_RESET) pair.core().gpu.drain();
    });
}

int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask, ibv_qp_init_attr* init_attr) {
    return returning_errno(
        __func__, [&] { queue_pair_of(qp).query(attr_mask, *given(attr, "attr"), *given(init_attr, "init_attr")); });
}

// Only the end of a write is placed last, which is less than either of the promises that this call can make.
int ibv_query_qp_data_in_order(ibv_qp* /*qp*/, ibv_wr_opcode /*op*/, std::uint32_t /*flags*/) { return 0; }

int ibv_destroy_qp(ibv_qp* qp) {
    if (qp != nullptr) check_not_polling(*qp, __func__);
    const int error = destroy<QueuePair>(__func__, qp);
    if (error == 0) guard_destroyed(qp);
    return error;
}

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
    return returning_pointer(__func__, [&] {
        ibv_srq_init_attr& basic = *given(srq_init_attr, "srq_init_attr");
        return make_shared_queue(domain_of(pd).context(),
                                 {basic.srq_context, basic.attr, IBV_SRQ_INIT_ATTR_PD, IBV_SRQT_BASIC, pd}, basic.attr);
    });
}

int ibv_modify_srq(ibv_srq* srq, ibv_srq_attr* srq_attr, int srq_attr_mask) {
    return returning_errno(__func__, [&] { shared_queue_of(srq).modify(*given(srq_attr, "srq_attr"), srq_attr_mask); });
}

int ibv_query_srq(ibv_srq* srq, ibv_srq_attr* srq_attr) {
    return returning_errno(__func__, [&] { *given(srq_attr, "srq_attr") = shared_queue_of(srq).query(); });
}

int ibv_destroy_srq(ibv_srq* srq) { return destroy<SharedReceiveQueue>(__func__, srq); }

ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
    return returning_pointer(__func__,
                             [&] { return &make<nic::AddressHandle>(domain_of(pd), *given(attr, "attr")).handle; });
}

int ibv_init_ah_from_wc(ibv_context* context, std::uint8_t port_num, ibv_wc* wc, ibv_grh* grh, ibv_ah_attr* ah_attr) {
    return returning_minus_one(__func__, [&] {
        *given(ah_attr, "ah_attr") =
            nic::reply_address(context_of(context).device(), port_num, *given(wc, "wc"), *given(grh, "grh"));
    });
}

ibv_ah* ibv_create_ah_from_wc(ibv_pd* pd, ibv_wc* wc, ibv_grh* grh, std::uint8_t port_num) {
    ibv_ah_attr address{};
    return ibv_init_ah_from_wc(pd != nullptr ? pd->context : nullptr, port_num, wc, grh, &address) == 0
               ? ibv_create_ah(pd, &address)
               : nullptr;
}

int ibv_destroy_ah(ibv_ah* ah) { return destroy<nic::AddressHandle>(__func__, ah); }

int ibv_attach_mcast(ibv_qp* qp, const ibv_gid* gid, std::uint16_t lid) {
    return returning_errno(__func__, [&] { queue_pair_of(qp).attach_to(*given(gid, "gid"), lid); });
}

int ibv_detach_mcast(ibv_qp* qp, const ibv_gid* gid, std::uint16_t lid) {
    return returning_errno(__func__, [&] { queue_pair_of(qp).detach_from(*given(gid, "gid"), lid); });
}

}  // extern "C"
