// Under --check, the calls that take a handle and are not control calls.

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstring>

#include "abi/verbs/operations.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::abi {
namespace {

using nic::check::Checker;

// The same for every context.
ibv_context_ops unchecked;

// The same for every queue pair, and every completion queue.
int (*unchecked_complete)(ibv_qp_ex*);
int (*unchecked_start_poll)(ibv_cq_ex*, ibv_poll_cq_attr*);
int (*unchecked_next_poll)(ibv_cq_ex*);

int with_findings_printed(int result) noexcept {
    Checker::print_findings();
    return result;
}

bool is_live(const void* handle, const char* call) noexcept {
    return Checker::if_any()->handles.was_just_accepted(handle) || is_usable(handle, call);
}

template <class Queue, class Request>
int post(const char* call, int (*function)(Queue*, Request*, Request**), Queue* queue, Request* chain,
         Request** refused) noexcept {
    if (is_live(queue, call)) return with_findings_printed(function(queue, chain, refused));
    *refused = chain;
    return EINVAL;
}

// Every function of an extended handle takes the handle first, and returns nothing or an integer.
long on_destroyed_queue_pair(const void* handle) { return is_usable(handle, "an ibv_wr_* call") ? 0 : EINVAL; }
long on_destroyed_completion_queue(const void* handle) { return is_usable(handle, "an extended poll") ? 0 : EINVAL; }

void fill_slots(void* handle, std::size_t from, std::size_t end, long (*function)(const void*)) noexcept {
    if (Checker::if_any() == nullptr) return;
    for (; from < end; from += sizeof function)
        std::memcpy(static_cast<std::byte*>(handle) + from, &function, sizeof function);
}

}  // namespace

bool is_usable(const void* handle, const char* call) noexcept {
    Checker* checker = Checker::if_any();
    if (checker == nullptr || checker->handles.was_just_accepted(handle)) return true;
    if (const nic::Guard guard(checker->core.control); checker->handles.accepts(handle, call, "its handle"))
        return true;
    Checker::print_findings();
    errno = EINVAL;
    return false;
}

void install_checks(ibv_context& context) noexcept {
    if (Checker::if_any() == nullptr) return;
    [[maybe_unused]] static const ibv_context_ops& once = unchecked = context.ops;
    context.ops.post_send = [](ibv_qp* qp, ibv_send_wr* chain, ibv_send_wr** refused) {
        return post("ibv_post_send", unchecked.post_send, qp, chain, refused);
    };
    context.ops.post_recv = [](ibv_qp* qp, ibv_recv_wr* chain, ibv_recv_wr** refused) {
        return post("ibv_post_recv", unchecked.post_recv, qp, chain, refused);
    };
    context.ops.post_srq_recv = [](ibv_srq* srq, ibv_recv_wr* chain, ibv_recv_wr** refused) {
        return post("ibv_post_srq_recv", unchecked.post_srq_recv, srq, chain, refused);
    };
    context.ops.poll_cq = [](ibv_cq* cq, int wanted, ibv_wc* results) {
        return is_live(cq, "ibv_poll_cq") ? with_findings_printed(unchecked.poll_cq(cq, wanted, results)) : -EINVAL;
    };
    context.ops.req_notify_cq = [](ibv_cq* cq, int solicited_only) {
        return is_usable(cq, "ibv_req_notify_cq") ? unchecked.req_notify_cq(cq, solicited_only) : EINVAL;
    };
    context.ops.bind_mw = [](ibv_qp* qp, ibv_mw* mw, ibv_mw_bind* bind) {
        return is_usable(qp, "ibv_bind_mw") && is_usable(mw, "ibv_bind_mw") ? unchecked.bind_mw(qp, mw, bind) : EINVAL;
    };
}

void install_checks(ibv_qp_ex& qp) noexcept {
    if (Checker::if_any() == nullptr) return;
    [[maybe_unused]] static const auto once = unchecked_complete = qp.wr_complete;
    qp.wr_complete = [](ibv_qp_ex* self) { return with_findings_printed(unchecked_complete(self)); };
}

void install_checks(ibv_cq_ex& cq) noexcept {
    if (Checker::if_any() == nullptr) return;
    [[maybe_unused]] static const std::pair once{unchecked_start_poll = cq.start_poll,
                                                 unchecked_next_poll = cq.next_poll};
    cq.start_poll = [](ibv_cq_ex* self, ibv_poll_cq_attr* attributes) {
        return with_findings_printed(unchecked_start_poll(self, attributes));
    };
    cq.next_poll = [](ibv_cq_ex* self) { return with_findings_printed(unchecked_next_poll(self)); };
}

void guard_destroyed(ibv_qp* qp) noexcept {
    fill_slots(qp, offsetof(ibv_qp_ex, wr_atomic_cmp_swp), sizeof(nic::QueuePairHandle), on_destroyed_queue_pair);
}

void guard_destroyed(ibv_cq* cq) noexcept {
    fill_slots(cq, offsetof(ibv_cq_ex, start_poll), sizeof(ibv_cq_ex), on_destroyed_completion_queue);
}

}  // namespace anyverbs::abi
