// Completion queues and channels.

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "abi/entry.hpp"
#include "abi/verbs/objects.hpp"
#include "abi/verbs/operations.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/misuse.hpp"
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
    if (cq->status != IBV_WC_SUCCESS) [[unlikely]]
        queue.core().gpu.drain();
    return 0;
}

void end_poll(ibv_cq_ex* cq) {
    CompletionQueue& queue = CompletionQueue::from(cq);
    queue.leave_polled();
    queue.reading.unlock();
}

int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes) {
    if (attributes == nullptr) [[unlikely]] {
        return nic::misused(EINVAL,
                            "ibv_start_poll: attr is null, and on hardware the call would crash. Pass a zeroed struct");
    }
    if (attributes->comp_mask != 0) return EINVAL;
    CompletionQueue::from(cq).reading.lock();
    const int error = next_poll(cq);
    if (error != 0) CompletionQueue::from(cq).reading.unlock();
    return error;
}

template <auto field, class Result>
Result read_field(ibv_cq_ex* cq) {
    return CompletionQueue::from(cq).current.wc.*field;
}

template <auto field, class Result>
Result read_fact(ibv_cq_ex* cq) {
    return nic::FrameFacts::in(CompletionQueue::from(cq).current).*field;
}

// By the position of its bit in wc_flags.
constexpr std::array<std::pair<const char*, const char*>, 12> reader_names{{
    {"ibv_wc_read_byte_len", "IBV_WC_EX_WITH_BYTE_LEN"},
    {"ibv_wc_read_imm_data or ibv_wc_read_invalidated_rkey", "IBV_WC_EX_WITH_IMM"},
    {"ibv_wc_read_qp_num", "IBV_WC_EX_WITH_QP_NUM"},
    {"ibv_wc_read_src_qp", "IBV_WC_EX_WITH_SRC_QP"},
    {"ibv_wc_read_slid", "IBV_WC_EX_WITH_SLID"},
    {"ibv_wc_read_sl", "IBV_WC_EX_WITH_SL"},
    {"ibv_wc_read_dlid_path_bits", "IBV_WC_EX_WITH_DLID_PATH_BITS"},
    {"ibv_wc_read_completion_ts", "IBV_WC_EX_WITH_COMPLETION_TIMESTAMP"},
    {"ibv_wc_read_cvlan", "IBV_WC_EX_WITH_CVLAN"},
    {"ibv_wc_read_flow_tag", "IBV_WC_EX_WITH_FLOW_TAG"},
    {"ibv_wc_read_tm_info", "IBV_WC_EX_WITH_TM_INFO"},
    {"ibv_wc_read_completion_wallclock_ns", "IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK"},
}};

template <std::uint64_t bit, class Result, class... Rest>
void install_reader(Result (*&slot)(ibv_cq_ex*, Rest...), std::uint64_t asked,
                    std::type_identity_t<Result (*)(ibv_cq_ex*, Rest...)> reader) noexcept {
    const auto unasked = [](ibv_cq_ex* cq, Rest...) -> Result {
        const auto [name, flag] = reader_names[std::countr_zero(bit)];
        read_unasked(CompletionQueue::from(cq), name, flag);
        return Result();
    };
    slot = (asked & bit) != 0 ? reader : +unasked;
}

void install_readers(ibv_cq_ex& cq, std::uint64_t asked) noexcept {
    cq.read_opcode = read_field<&ibv_wc::opcode>;
    cq.read_vendor_err = read_field<&ibv_wc::vendor_err>;
    cq.read_wc_flags = [](ibv_cq_ex* self) {
        const nic::Completion& current = CompletionQueue::from(self).current;
        return current.is_receive() ? current.wc.wc_flags : 0;
    };
    install_reader<IBV_WC_EX_WITH_BYTE_LEN>(cq.read_byte_len, asked, read_field<&ibv_wc::byte_len>);
    install_reader<IBV_WC_EX_WITH_IMM>(cq.read_imm_data, asked,
                                       [](ibv_cq_ex* self) { return CompletionQueue::from(self).current.wc.imm_data; });
    install_reader<IBV_WC_EX_WITH_QP_NUM>(cq.read_qp_num, asked, read_field<&ibv_wc::qp_num>);
    install_reader<IBV_WC_EX_WITH_SRC_QP>(cq.read_src_qp, asked, read_field<&ibv_wc::src_qp>);
    install_reader<IBV_WC_EX_WITH_SLID>(cq.read_slid, asked, read_field<&ibv_wc::slid>);
    install_reader<IBV_WC_EX_WITH_SL>(cq.read_sl, asked, read_field<&ibv_wc::sl>);
    install_reader<IBV_WC_EX_WITH_DLID_PATH_BITS>(cq.read_dlid_path_bits, asked, read_field<&ibv_wc::dlid_path_bits>);
    install_reader<IBV_WC_EX_WITH_COMPLETION_TIMESTAMP>(
        cq.read_completion_ts, asked, [](ibv_cq_ex* self) { return CompletionQueue::from(self).current.timestamp_ns; });
    install_reader<IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK>(
        cq.read_completion_wallclock_ns, asked, [](ibv_cq_ex* self) {
            const std::uint64_t age = nic::now_ns() - CompletionQueue::from(self).current.timestamp_ns;
            return nic::now_ns(CLOCK_REALTIME) - age;
        });
    install_reader<IBV_WC_EX_WITH_CVLAN>(cq.read_cvlan, asked, read_fact<&nic::FrameFacts::vlan>);
    install_reader<IBV_WC_EX_WITH_FLOW_TAG>(cq.read_flow_tag, asked, read_fact<&nic::FrameFacts::tag>);
    // Only tag matching gives this a value.
    install_reader<IBV_WC_EX_WITH_TM_INFO>(cq.read_tm_info, asked,
                                           [](ibv_cq_ex*, ibv_wc_tm_info* info) { *info = {}; });
}

ibv_cq_ex* create_cq_ex(ibv_context* context, ibv_cq_init_attr_ex* attributes) {
    return returning_pointer("ibv_create_cq",
                             [&] { return make_completion_queue(context_of(context), *given(attributes, "attr")); });
}

[[gnu::noinline]] void drain_after_failure(CompletionQueue& queue, std::span<const ibv_wc> results) {
    if (std::ranges::any_of(results, [](const ibv_wc& result) { return result.status != IBV_WC_SUCCESS; }))
        queue.core().gpu.drain();
}

[[gnu::flatten]] int poll_cq(ibv_cq* cq, int wanted, ibv_wc* results) {
    CompletionQueue& queue = CompletionQueue::from(cq);
    const int count = queue.poll(wanted, results);
    if (count > 0 && queue.core().gpu.is_in_use()) [[unlikely]]
        drain_after_failure(queue, {results, static_cast<std::size_t>(count)});
    return count;
}

}  // namespace

ibv_cq_ex* abi::make_completion_queue(nic::Context& context, const ibv_cq_init_attr_ex& wanted,
                                      nic::EntryFormat format) {
    ibv_cq_ex* cq = &make<CompletionQueue>(context, wanted, format).handle;
    if (nic::efa::is_efa(context.device())) install_efa_readers(CompletionQueue::from(cq), 0);
    cq->start_poll = start_poll;
    cq->next_poll = next_poll;
    cq->end_poll = end_poll;
    install_readers(*cq, wanted.wc_flags);
    install_checks(*cq);
    return cq;
}

// A reader has no way to fail.
void abi::read_unasked(CompletionQueue& queue, const char* reader, const char* flag) noexcept {
    nic::misused(0,
                 "cq {:#x}: {} needs {} in the wc_flags of its creation, and on hardware would crash. Its polls fail "
                 "from now on",
                 queue.number(), reader, flag);
    queue.handle.start_poll = [](ibv_cq_ex*, ibv_poll_cq_attr*) { return EINVAL; };
    queue.handle.next_poll = [](ibv_cq_ex*) { return EINVAL; };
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
    return returning_errno(__func__, [&] { undamaged<CompletionQueue>(cq, "cq").resize(cqe); });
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
    if (!is_usable(cq, __func__)) return;
    std::atomic_ref(cq->comp_events_completed) += nevents;
    CompletionQueue::from(cq).acknowledge_events(nic::EventKind::completion, nevents);
}

}  // extern "C"
