// How work gets into a queue pair through the library.
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <mutex>

#include "nic/base/explain.hpp"
#include "nic/protocol/causes.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/ordered_requester.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {

inline int QpContext::prepare_to_post() noexcept {
    if (rarely(state() < IBV_QPS_RTS || !sends() || refuses_sends_)) {
        return explained(EINVAL, "qp {:#x}: send refused: {}{}", number(),
                         !sends()             ? "this type of queue pair has no send queue"
                         : record_ == nullptr ? "the queue pair stayed with the parent process at fork"
                                              : "it needs RTS, and the state is ",
                         sends() && record_ != nullptr ? name_of(state()) : "");
    }
    if (!rarely(rings_ != nullptr) || !rings_->is_busy()) return 0;
    core().doorbells.attend();
    return !rings_->is_busy() ? 0
                              : explained(ENOMEM,
                                          "qp {:#x}: send refused: WQEs that the program wrote to the ring have "
                                          "not been started. Ring the doorbell, and wait for them",
                                          number());
}

inline void QpContext::run_from(std::uint32_t first) noexcept {
    if (Hooks* hooks = worker().hooks; rarely(hooks != nullptr)) hooks->on_posted(*this, first);
    for (; rarely(rings_ != nullptr) && first != send_queue_.posted(); ++first) rings_->show(send_queue_.at(first));
    requester_->run();
}

bool QpContext::note_fetched(std::uint32_t first) noexcept {
    if (first == send_queue_.posted()) return false;
    worker().counters.raw_requests += send_queue_.posted() - first;
    if (Hooks* hooks = worker().hooks; rarely(hooks != nullptr)) hooks->on_posted(*this, first);
    return true;
}

inline int QpContext::check_address(const ibv_send_wr& wr, const Destination& destination) const noexcept {
    Hooks* hooks = worker().hooks;
    if (!rarely(hooks != nullptr) || !is_addressed(transport_) || !carries(transport_, wr.opcode) ||
        is_local(operation_of(wr.opcode)) || destination.address == nullptr ||
        hooks->accepts_address(destination.address))
        return 0;
    return explained(EINVAL, "qp {:#x}: send refused: its address handle has been destroyed, or is not a handle",
                     number());
}

inline int QpContext::append(const BuiltRequest& request) noexcept {
    if (request.opcode != BuiltRequest::wqe_opcode) {
        const int error = check_address(request, request.destination);
        return error != 0 ? error : send_queue_.append(request, request.destination, number());
    }
    if (request.setters_left != 0) {
        return explained(
            EINVAL,
            "qp {:#x}: send refused: {} of the setters that mlx5dv_wr_mkey_configure was promised did not follow",
            number(), request.setters_left);
    }
    if (send_queue_.full()) return send_queue_.refuse_full(number());
    Work& work = send_queue_.at(send_queue_.posted());
    send_queue_.count_sent();
    const auto* wqe = reinterpret_cast<const std::byte*>(request.sg_list);
    std::memcpy(work.data(), wqe, wqe_format().length_of(wqe));
    work.wr_id = request.wr_id;
    work.marks = Work::wqe | (request.raw ? Work::raw : 0);
    work.ring_index = UINT16_MAX;
    wqe_format().read(work, *this);
    return 0;
}

inline bool QpContext::post_words(const ibv_send_wr* wr) noexcept {
    return !rarely(wr == nullptr) && !rarely(wr->next != nullptr) && !rarely(fast_rc_ == nullptr) &&
           fast_rc_->post_words(*wr);
}

template <class Wr>
int QpContext::lock_and_post(Wr* chain, Wr** refused) noexcept {
    static_cast<void>(lock_worker());
    return post_and_unlock(chain, refused);
}

[[gnu::flatten]] int QpContext::post_send(ibv_send_wr* chain, ibv_send_wr** refused) noexcept {
    if (rarely(!worker().lock_biased())) return lock_and_post(chain, refused);
    if (rarely(!post_words(chain))) return post_and_unlock(chain, refused);
    worker().leave_biased();
    return 0;
}

[[gnu::flatten]] int QpContext::post_and_unlock(ibv_send_wr* chain, ibv_send_wr** refused) noexcept {
    const Guard guard(worker(), std::adopt_lock);
    if (!rarely(chain == nullptr || fast_rc_ == nullptr) && fast_rc_->post_fast(*chain)) chain = chain->next;
    return rarely(chain != nullptr) ? queue_and_run(chain, refused) : 0;
}

int QpContext::queue_and_run(ibv_send_wr* chain, ibv_send_wr** refused) noexcept {
    if (transport_ == TransportType::srd && sends_fast_ &&
        requester_->post_addressed_fast(*chain, destination_of(*chain)) && (chain = chain->next) == nullptr)
        return 0;
    int error = prepare_to_post();
    if (error == 0) {
        const std::uint32_t first = send_queue_.posted();
        while (chain != nullptr &&
               (error = transport_ != TransportType::dc &&
                                (chain->opcode == IBV_WR_SEND || chain->opcode == IBV_WR_SEND_WITH_IMM)
                            ? check_address(*chain, destination_of(*chain))
                            : 0) == 0 &&
               (error = send_queue_.append(*chain, number())) == 0)
            chain = chain->next;
        run_from(first);
    }
    if (error != 0) *refused = chain;
    return error;
}

[[gnu::flatten]] int QpContext::post_all_or_nothing(const BuiltRequest* chain) noexcept {
    const Guard guard(lock_worker(), std::adopt_lock);
    if (post_words(chain)) return 0;
    if (sends_fast_ && chain != nullptr && chain->next == nullptr) {
        const bool done = fast_rc_ != nullptr ? fast_rc_->post_fast(*chain)
                                              : requester_->post_addressed_fast(*chain, chain->destination);
        if (done) return 0;
    }
    return queue_and_run(chain);
}

int QpContext::queue_and_run(const BuiltRequest* chain) noexcept {
    int error = prepare_to_post();
    const std::uint32_t first = send_queue_.posted();
    for (; chain != nullptr && error == 0; chain = chain->following()) error = append(*chain);
    if (error == 0) {
        run_from(first);
    } else {
        send_queue_.truncate(first);
    }
    return error;
}

[[gnu::flatten]] int QpContext::post_receive(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept {
    Worker& own = worker();
    if (rarely(!own.lock_biased())) return lock_and_post(chain, refused);
    if (rarely(chain == nullptr) || rarely(!posts_receives_fast_) ||
        rarely(own.local->may_outnumber(own_receives_.fetched())) || rarely(!own_receives_.post_fast(*chain)))
        return post_and_unlock(chain, refused);
    own.leave_biased();
    return 0;
}

[[gnu::flatten]] int QpContext::post_and_unlock(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept {
    const Guard guard(worker(), std::adopt_lock);
    if (rarely(transport_ == TransportType::raw)) {
        worker().judge_frames(own_receives_);
    } else if (state() >= IBV_QPS_RTR) {
        worker().judge_arrivals(own_receives_, device_);
    }
    if (rarely(state() == IBV_QPS_RESET || state() == IBV_QPS_ERR)) return post_unusual_receive(chain, refused);
    // One without a receive queue has one of depth zero.
    chain = rarely(worker().hooks != nullptr)
                ? worker().hooks->post_receives(own_receives_, chain, transport_ == TransportType::ud ? grh_length : 0)
                : own_receives_.post(chain);
    return rarely(chain != nullptr) ? refuse_receive(chain, refused) : 0;
}

int QpContext::post_unusual_receive(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept {
    if (takes_receives()) {
        chain = own_receives_.post(chain);
        flush_receives();
    }
    return chain != nullptr ? refuse_receive(chain, refused) : 0;
}

int QpContext::refuse_receive(ibv_recv_wr* left_over, ibv_recv_wr** refused) noexcept {
    *refused = left_over;
    if (shared_queue() != nullptr || resources_.receive_completions == nullptr) {
        return explained(device_.caps().has_connectx_library ? ENOMEM : EINVAL,
                         "qp {:#x}: receive refused: it has no receive queue. Use {}", number(),
                         qp_kind_ == QpKind::rss ? "ibv_post_wq_recv" : "ibv_post_srq_recv");
    }
    if (!takes_receives())
        return explained(EINVAL, "qp {:#x}: receive refused: the state is {}. Move it to INIT first", number(),
                         name_of(state()));
    return own_receives_.refuse(*left_over, "qp", number());
}

}  // namespace anyverbs::nic
