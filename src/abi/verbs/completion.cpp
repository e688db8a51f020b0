// Completion queues and channels.

#include <infiniband/verbs.h>

#include "abi/entry.hpp"
#include "abi/verbs/objects.hpp"
#include "abi/verbs/operations.hpp"
#include "nic/base/explain.hpp"
#include "nic/objects/completion_queue.hpp"
#include "nic/profiles/efa/profile.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using nic::CompletionQueue;

namespace {

int next_poll(ibv_cq_ex* cq) {
    CompletionQueue& queue = CompletionQueue::from(cq);
    if (const int count = queue.poll_one(queue.current); count <= 0) return count == 0 ? ENOENT : -count;
    cq->status = queue.current.wc.status;
    cq->wr_id = queue.current.wc.wr_id;
    return 0;
}

void end_poll(ibv_cq_ex* cq) { CompletionQueue::from(cq).reading.unlock(); }

int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes) {
    if (attributes != nullptr && attributes->comp_mask != 0) return EINVAL;
    CompletionQueue::from(cq).reading.lock();
    const int error = next_poll(cq);
    if (error != 0) end_poll(cq);
    return error;
}

template <auto field, class Result>
void install_reader(Result (*&reader)(ibv_cq_ex*)) noexcept {
    reader = [](ibv_cq_ex* cq) -> Result { return CompletionQueue::from(cq).current.wc.*field; };
}

ibv_cq_ex* create_cq_ex(ibv_context* context, ibv_cq_init_attr_ex* attributes) {
    return returning_pointer("ibv_create_cq",
                             [&] { return make_completion_queue(context_of(context), *given(attributes, "attr")); });
}

[[gnu::flatten]] int poll_cq(ibv_cq* cq, int wanted, ibv_wc* results) {
    return CompletionQueue::from(cq).poll(wanted, results);
}

}  // namespace

ibv_cq_ex* abi::make_completion_queue(nic::Context& context, const ibv_cq_init_attr_ex& wanted,
                                      nic::EntryFormat format) {
    ibv_cq_ex* cq = &make<CompletionQueue>(context, wanted, format).handle;
    if (nic::efa::is_efa(context.device())) install_efa_readers(CompletionQueue::from(cq), 0);
    cq->start_poll = start_poll;
    cq->next_poll = next_poll;
    cq->end_poll = end_poll;
    install_reader<&ibv_wc::opcode>(cq->read_opcode);
    install_reader<&ibv_wc::vendor_err>(cq->read_vendor_err);
    install_reader<&ibv_wc::byte_len>(cq->read_byte_len);
    install_reader<&ibv_wc::qp_num>(cq->read_qp_num);
    install_reader<&ibv_wc::src_qp>(cq->read_src_qp);
    install_reader<&ibv_wc::wc_flags>(cq->read_wc_flags);
    install_reader<&ibv_wc::slid>(cq->read_slid);
    install_reader<&ibv_wc::sl>(cq->read_sl);
    install_reader<&ibv_wc::dlid_path_bits>(cq->read_dlid_path_bits);
    cq->read_imm_data = [](ibv_cq_ex* self) { return CompletionQueue::from(self).current.wc.imm_data; };
    cq->read_completion_ts = [](ibv_cq_ex* self) { return CompletionQueue::from(self).current.timestamp_ns; };
    cq->read_completion_wallclock_ns = [](ibv_cq_ex* self) {
        const std::uint64_t age = nic::now_ns() - CompletionQueue::from(self).current.timestamp_ns;
        return nic::now_ns(CLOCK_REALTIME) - age;
    };
    // Creation refuses these fields, and the callers check for no null slot.
    cq->read_cvlan = [](ibv_cq_ex*) { return std::uint16_t{0}; };
    cq->read_flow_tag = [](ibv_cq_ex*) { return std::uint32_t{0}; };
    cq->read_tm_info = [](ibv_cq_ex*, ibv_wc_tm_info* info) { *info = {}; };
    install_checks(*cq);
    return cq;
}

void abi::install_completion_operations(verbs_context& context) noexcept {
    context.create_cq_ex = create_cq_ex;
    context.context.ops.poll_cq = poll_cq;
    context.context.ops.req_notify_cq = [](ibv_cq* cq, int solicited_only) {
        CompletionQueue& queue = CompletionQueue::from(cq);
        if (solicited_only != 0 && !queue.device().caps().has_solicited_events)
            return nic::explained(EOPNOTSUPP,
                                  "ibv_req_notify_cq: EFA has no solicited events: solicited_only must be 0");
        queue.arm(solicited_only != 0);
        return 0;
    };
}

extern "C" {

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
    return returning_pointer(__func__, [&] { return &make<nic::CompletionChannel>(context_of(context)).handle; });
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) { return destroy<nic::CompletionChannel>(__func__, channel); }

ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel, int comp_vector) {
    ibv_cq_init_attr_ex attributes{.cqe = static_cast<std::uint32_t>(cqe),
                                   .cq_context = cq_context,
                                   .channel = channel,
                                   .comp_vector = static_cast<std::uint32_t>(comp_vector)};
    return ibv_cq_ex_to_cq(create_cq_ex(context, &attributes));
}

int ibv_resize_cq(ibv_cq* cq, int cqe) {
    return returning_errno(__func__, [&] { CompletionQueue::from(given(cq, "cq")).resize(cqe); });
}

int ibv_destroy_cq(ibv_cq* cq) {
    const int error = destroy<CompletionQueue>(__func__, cq);
    if (error == 0) guard_destroyed(cq);
    return error;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
    if (!is_usable(channel, __func__)) return -1;
    CompletionQueue* queue = nic::CompletionChannel::from(channel).wait();
    if (queue == nullptr) return -1;
    *cq = queue->verbs();
    *cq_context = queue->handle.cq_context;
    return 0;
}

void ibv_ack_cq_events(ibv_cq* cq, unsigned nevents) {
    if (is_usable(cq, __func__)) CompletionQueue::from(cq).acknowledge_events(nevents);
}

}  // extern "C"
