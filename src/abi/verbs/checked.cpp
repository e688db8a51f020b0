// Under --check, the calls that take a handle and are not control calls.

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstring>
#include <tuple>

#include "abi/verbs/operations.hpp"
#include "nic/base/misuse.hpp"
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

void (*unchecked_end_poll)(ibv_cq_ex*);

// The queue of this thread's open extended poll, if a card's library would hold its lock.
thread_local const void* polling = nullptr;

void check_lock_is_free(const void* cq, const char* call) noexcept {
    if (cq == nullptr || cq != polling) return;
    nic::misused(0,
                 "{} comes between ibv_start_poll and ibv_end_poll of its completion queue, and on hardware would "
                 "wait for ever for that queue's lock. Call ibv_end_poll first",
                 call);
}

// ConnectX's library looks at a full work queue again, under the lock of its completion queue.
int after_post(int error, ibv_qp& qp, bool sends) noexcept {
    if (error != ENOMEM || polling == nullptr) return error;
    nic::QueuePair& pair = nic::QueuePair::from(&qp);
    const nic::Guard guard(pair.core().control);
    const bool is_full = sends ? pair.send_queue().full()
                               : qp.srq == nullptr && pair.receives().outstanding() == pair.receives().depth();
    if (is_full && pair.device().caps().has_connectx_library)
        check_lock_is_free(sends ? qp.send_cq : qp.recv_cq, "a post to a full queue");
    return error;
}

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
        const int error = post("ibv_post_send", unchecked.post_send, qp, chain, refused);
        return after_post(error, *qp, true);
    };
    context.ops.post_recv = [](ibv_qp* qp, ibv_recv_wr* chain, ibv_recv_wr** refused) {
        const int error = post("ibv_post_recv", unchecked.post_recv, qp, chain, refused);
        return after_post(error, *qp, false);
    };
    context.ops.post_srq_recv = [](ibv_srq* srq, ibv_recv_wr* chain, ibv_recv_wr** refused) {
        return post("ibv_post_srq_recv", unchecked.post_srq_recv, srq, chain, refused);
    };
    context.ops.poll_cq = [](ibv_cq* cq, int wanted, ibv_wc* results) {
        check_lock_is_free(cq, "ibv_poll_cq");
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
    qp.wr_complete = [](ibv_qp_ex* self) {
        return with_findings_printed(after_post(unchecked_complete(self), self->qp_base, true));
    };
}

void install_checks(ibv_cq_ex& cq) noexcept {
    if (Checker::if_any() == nullptr) return;
    [[maybe_unused]] static const std::tuple once{unchecked_start_poll = cq.start_poll,
                                                  unchecked_next_poll = cq.next_poll, unchecked_end_poll = cq.end_poll};
    cq.start_poll = [](ibv_cq_ex* self, ibv_poll_cq_attr* attributes) {
        const int error = unchecked_start_poll(self, attributes);
        if (error == 0 && !nic::CompletionQueue::from(self).is_single_threaded) polling = self;
        return with_findings_printed(error);
    };
    cq.end_poll = [](ibv_cq_ex* self) {
        polling = nullptr;
        unchecked_end_poll(self);
    };
    cq.next_poll = [](ibv_cq_ex* self) { return with_findings_printed(unchecked_next_poll(self)); };
}

void check_not_polling(const ibv_qp& qp, const char* call) noexcept {
    if (polling != nullptr) check_lock_is_free(polling == qp.send_cq ? qp.send_cq : qp.recv_cq, call);
}

void guard_destroyed(ibv_qp* qp) noexcept {
    fill_slots(qp, offsetof(ibv_qp_ex, wr_atomic_cmp_swp), sizeof(nic::QueuePairHandle), on_destroyed_queue_pair);
}

void guard_destroyed(ibv_cq* cq) noexcept {
    fill_slots(cq, offsetof(ibv_cq_ex, start_poll), sizeof(ibv_cq_ex), on_destroyed_completion_queue);
}

}  // namespace anyverbs::abi
