// Flow rules and their counters, work queues and indirection tables.

#include <infiniband/verbs.h>

#include "abi/verbs/objects.hpp"
#include "abi/verbs/operations.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/objects/flow.hpp"
#include "nic/objects/work_queue.hpp"

namespace anyverbs::abi {
namespace {

using nic::FlowCounters;
using nic::WorkQueue;

int post_wq_recv(ibv_wq* wq, ibv_recv_wr* chain, ibv_recv_wr** refused) {
    return WorkQueue::from(wq).post(chain, refused);
}

int post_checked_wq_recv(ibv_wq* wq, ibv_recv_wr* chain, ibv_recv_wr** refused) {
    if (!is_usable(wq, "ibv_post_wq_recv")) {
        *refused = chain;
        return EINVAL;
    }
    const int error = post_wq_recv(wq, chain, refused);
    nic::check::Checker::print_findings();
    return error;
}

void install_flow_operations(verbs_context& context) noexcept {
    context.ibv_create_flow = [](ibv_qp* qp, ibv_flow_attr* wanted) {
        return returning_pointer("ibv_create_flow", [&] {
            return &make<nic::Flow>(undamaged<nic::QueuePair>(qp, "qp"), *given(wanted, "flow_attr")).handle;
        });
    };
    context.ibv_destroy_flow = [](ibv_flow* flow) { return destroy<nic::Flow>("ibv_destroy_flow", flow); };
    context.create_counters = [](ibv_context* owner, ibv_counters_init_attr* wanted) {
        return create<FlowCounters>("ibv_create_counters", owner, wanted);
    };
    context.destroy_counters = [](ibv_counters* counters) {
        return destroy<FlowCounters>("ibv_destroy_counters", counters);
    };
    context.attach_counters_point_flow = [](ibv_counters* counters, ibv_counter_attach_attr* point, ibv_flow* flow) {
        return returning_errno("ibv_attach_counters_point_flow", [&] {
            FlowCounters& own = FlowCounters::from(given(counters, "counters"));
            if (flow != nullptr)
                nic::refuse(EOPNOTSUPP, "flow must be null. Name the counters in a count action of ibv_create_flow");
            own.add_point(*given(point, "attr"));
        });
    };
    context.read_counters = [](ibv_counters* counters, std::uint64_t* values, std::uint32_t count,
                               std::uint32_t flags) {
        return returning_errno("ibv_read_counters", [&] {
            FlowCounters& own = FlowCounters::from(given(counters, "counters"));
            if (flags > IBV_READ_COUNTERS_ATTR_PREFER_CACHED)
                nic::refuse(EINVAL, "flags {:#x} have unknown bits", flags);
            own.read({given(values, "counters_value"), count});
        });
    };
}

}  // namespace

ibv_wq* make_work_queue(nic::Context& context, ibv_wq_init_attr& wanted, std::optional<nic::Strides> strides) {
    auto& queue = make<WorkQueue>(context, wanted, strides);
    wanted.max_wr = queue.receives().depth();
    wanted.max_sge = queue.receives().max_sge();
    queue.handle.post_recv = nic::check::Checker::if_any() != nullptr ? post_checked_wq_recv : post_wq_recv;
    return &queue.handle;
}

void install_ethernet_operations(verbs_context& context) noexcept {
    install_flow_operations(context);
    context.create_wq = [](ibv_context* owner, ibv_wq_init_attr* wanted) {
        return returning_pointer(
            "ibv_create_wq", [&] { return make_work_queue(context_of(owner), *given(wanted, "wq_init_attr"), {}); });
    };
    context.modify_wq = [](ibv_wq* wq, ibv_wq_attr* wanted) {
        return returning_errno("ibv_modify_wq",
                               [&] { undamaged<WorkQueue>(wq, "wq").modify(*given(wanted, "wq_attr")); });
    };
    context.destroy_wq = [](ibv_wq* wq) { return destroy<WorkQueue>("ibv_destroy_wq", wq); };
    context.create_rwq_ind_table = [](ibv_context* owner, ibv_rwq_ind_table_init_attr* wanted) {
        return create<nic::IndirectionTable>("ibv_create_rwq_ind_table", owner, wanted);
    };
    context.destroy_rwq_ind_table = [](ibv_rwq_ind_table* table) {
        return destroy<nic::IndirectionTable>("ibv_destroy_rwq_ind_table", table);
    };
}

}  // namespace anyverbs::abi
