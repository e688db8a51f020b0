// Completion counters.

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "abi/verbs/newer.hpp"
#include "abi/verbs/objects.hpp"
#include "nic/objects/completion_counter.hpp"
#include "nic/objects/queue_pair.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::newer;
using nic::CompletionCounter;
using nic::CounterHandle;

namespace {

CompletionCounter& counter_of(CounterHandle* handle) {
    nic::vet_handle(given(handle, "comp_cntr"), "comp_cntr");
    return CompletionCounter::from(handle);
}

template <class Action>
int with_counter(const char* call, CounterHandle* handle, Action action) {
    return returning_errno(call, [&] {
        CompletionCounter& counter = counter_of(handle);
        const nic::Guard guard(counter.core().control);
        action(counter);
    });
}

int set(const char* call, CounterHandle* handle, bool succeeded, std::uint64_t value) {
    return with_counter(call, handle, [&](CompletionCounter& counter) { counter.set(succeeded, value); });
}

int add(const char* call, CounterHandle* handle, bool succeeded, std::uint64_t amount) {
    return with_counter(call, handle, [&](CompletionCounter& counter) { counter.add(succeeded, amount); });
}

int read(const char* call, CounterHandle* handle, bool succeeded, std::uint64_t* value) {
    return with_counter(call, handle,
                        [&](CompletionCounter& counter) { *given(value, "value") = counter.read(succeeded); });
}

}  // namespace

void* abi::make_counter(nic::Context& context, const CounterAttributes& wanted,
                        const CompletionCounter::Place& successes, const CompletionCounter::Place& errors) {
    if (wanted.comp_mask != 0 || wanted.flags != 0 || wanted.type != 0)
        nic::refuse(EOPNOTSUPP, "comp_mask and flags must be 0, and the type IBV_COMP_CNTR_TYPE_WRS");
    return &make<CompletionCounter>(context, successes, errors).handle;
}

ANYVERBS_NEWER_ENTRY(int, _ibv_query_comp_cntr_caps, (ibv_context * context, void* result, std::size_t length)) {
    return returning_errno("ibv_query_comp_cntr_caps", [&] {
        const nic::Device& device = context_of(context).device();
        device.require(device.caps().max_counters != 0, "completion counters");
        const CounterLimits limits{UINT64_MAX, device.caps().max_counters, (1U << nic::counted_kinds) - 1};
        std::memset(given(result, "caps"), 0, length);
        std::memcpy(result, &limits, std::min(length, sizeof limits));
    });
}

ANYVERBS_NEWER_ENTRY(void*, ibv_create_comp_cntr, (ibv_context * context, const CounterAttributes* attributes)) {
    return returning_pointer("ibv_create_comp_cntr",
                             [&] { return make_counter(context_of(context), *given(attributes, "cc_attr")); });
}

ANYVERBS_NEWER_ENTRY(int, ibv_destroy_comp_cntr, (CounterHandle * counter)) {
    return returning_errno("ibv_destroy_comp_cntr", [&] { counter_of(counter).destroy(); });
}

ANYVERBS_NEWER_ENTRY(int, ibv_qp_attach_comp_cntr,
                     (ibv_qp * qp, CounterHandle* counter, const CounterAttachment* attributes)) {
    return returning_errno("ibv_qp_attach_comp_cntr", [&] {
        auto& queue_pair = nic::QueuePair::from(given(qp, "qp"));
        if (given(attributes, "attr")->comp_mask != 0)
            nic::refuse(EINVAL, "comp_mask is {:#x}, and must be 0", attributes->comp_mask);
        queue_pair.attach_counter(counter_of(counter), attributes->op_mask);
    });
}

ANYVERBS_NEWER_ENTRY(int, ibv_set_comp_cntr, (CounterHandle * counter, std::uint64_t value)) {
    return set("ibv_set_comp_cntr", counter, true, value);
}

ANYVERBS_NEWER_ENTRY(int, ibv_set_err_comp_cntr, (CounterHandle * counter, std::uint64_t value)) {
    return set("ibv_set_err_comp_cntr", counter, false, value);
}

ANYVERBS_NEWER_ENTRY(int, ibv_inc_comp_cntr, (CounterHandle * counter, std::uint64_t amount)) {
    return add("ibv_inc_comp_cntr", counter, true, amount);
}

ANYVERBS_NEWER_ENTRY(int, ibv_inc_err_comp_cntr, (CounterHandle * counter, std::uint64_t amount)) {
    return add("ibv_inc_err_comp_cntr", counter, false, amount);
}

ANYVERBS_NEWER_ENTRY(int, ibv_read_comp_cntr, (CounterHandle * counter, std::uint64_t* value)) {
    return read("ibv_read_comp_cntr", counter, true, value);
}

ANYVERBS_NEWER_ENTRY(int, ibv_read_err_comp_cntr, (CounterHandle * counter, std::uint64_t* value)) {
    return read("ibv_read_err_comp_cntr", counter, false, value);
}
