// Making and destroying verbs objects for C callers.
#pragma once

#include <infiniband/verbs.h>

#include "abi/entry.hpp"
#include "abi/verbs/newer.hpp"
#include "nic/inspect/probes.hpp"
#include "nic/objects/completion_counter.hpp"
#include "nic/objects/completion_queue.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/domains.hpp"
#include "nic/objects/qp_plan.hpp"
#include "nic/transport/frame_queue.hpp"

namespace anyverbs::abi {

inline nic::Context& context_of(ibv_context* context) { return nic::Context::from(given(context, "context")); }

template <class T, class Handle>
T& undamaged(Handle* handle, const char* name) {
    T& object = T::from(given(handle, name));
    object.check_undamaged(EINVAL);
    return object;
}

inline nic::ProtectionDomain& domain_of(ibv_pd* pd) { return undamaged<nic::ProtectionDomain>(pd, "pd"); }

inline ibv_qp_init_attr_ex extended(const ibv_qp_init_attr& basic, ibv_pd* pd) noexcept {
    return {basic.qp_context, basic.send_cq,    basic.recv_cq,       basic.srq, basic.cap,
            basic.qp_type,    basic.sq_sig_all, IBV_QP_INIT_ATTR_PD, pd};
}

// The program has got past whatever was refused before.
template <class T, class... Arguments>
T& make(Arguments&&... arguments) {
    T& object = nic::Object::create<T>(std::forward<Arguments>(arguments)...);
    nic::excuse_probes();
    return object;
}

// `granted` holds those that were asked for, and receives the capacities that the queue pair really has.
ibv_qp* make_queue_pair(nic::Context& context, const nic::QueuePairPlan& plan, ibv_qp_cap& granted);
ibv_wq* make_work_queue(nic::Context& context, ibv_wq_init_attr& wanted, std::optional<nic::Strides> strides);
ibv_cq_ex* make_completion_queue(nic::Context& context, const ibv_cq_init_attr_ex& wanted,
                                 nic::EntryFormat format = {});

// Gives a struct ibv_comp_cntr. Each count lies at that address of the program's, if there is one.
void* make_counter(nic::Context& context, const newer::CounterAttributes& wanted,
                   const nic::CompletionCounter::Place& successes = {},
                   const nic::CompletionCounter::Place& errors = {});

template <class T, class Attributes>
decltype(T::handle)* create(const char* call, ibv_context* context, const Attributes* attributes) noexcept {
    return returning_pointer(call, [&] { return &make<T>(context_of(context), *given(attributes, "attr")).handle; });
}

template <class T, class Handle>
int destroy(const char* call, Handle* handle) noexcept {
    return returning_errno(call, [&] {
        T& object = T::from(given(handle, "the handle"));
        const nic::ObjectKind kind = object.kind();
        const nic::GpuCopier& gpu = object.core().gpu;
        object.destroy();
        if (kind == nic::ObjectKind::queue_pair || kind == nic::ObjectKind::work_queue) gpu.drain();
        if (kind == nic::ObjectKind::protection_domain) nic::end_surveys();
    });
}

}  // namespace anyverbs::abi
