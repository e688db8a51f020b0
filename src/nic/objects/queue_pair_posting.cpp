// How work gets into a queue pair through the library.
#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/objects/qp_rules.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {

inline int QueuePair::prepare_to_post() noexcept {
    if (rarely(state() < IBV_QPS_RTS || !send_completions_ || (unordered_ && verbs()->state == IBV_QPS_ERR))) {
        return explained(EINVAL, "qp {:#x}: send refused: {}{}", number(),
                         !send_completions_   ? "an XRC or DC target has no send queue"
                         : record_ == nullptr ? "the queue pair stayed with the parent process at fork"
                                              : "it needs RTS, and the state is ",
                         send_completions_ && record_ != nullptr ? name_of(state()) : "");
    }
    if (!rarely(exported_) || !rings_->is_busy()) return 0;
    engine().doorbells.attend();
    return !rings_->is_busy() ? 0
                              : explained(ENOMEM,
                                          "qp {:#x}: send refused: WQEs that the program wrote to the ring have "
                                          "not been started. Ring the doorbell, and wait for them",
                                          number());
}

inline void QueuePair::run_from(std::uint32_t first) noexcept {
    if (rarely(engine().inspector != nullptr)) engine().inspector->on_posted(*this, first);
    for (; rarely(exported_) && first != send_queue_.posted(); ++first) rings_->show(send_queue_.at(first));
    with_requester([](auto& requester) { requester.run(); });
}

[[gnu::flatten]] int QueuePair::post_send(ibv_send_wr* chain, ibv_send_wr** refused) noexcept {
    const Guard guard(engine().lock);
    if (chain != nullptr && requester_.post_at_once(*chain)) chain = chain->next;
    return rarely(chain != nullptr) ? queue_and_run(chain, refused) : 0;
}

int QueuePair::queue_and_run(ibv_send_wr* chain, ibv_send_wr** refused) noexcept {
    if (unordered_ && unordered_->post_at_once(*chain, destination_of(*chain)) && (chain = chain->next) == nullptr)
        return 0;
    int error = prepare_to_post();
    if (error == 0) {
        const std::uint32_t first = send_queue_.posted();
        while (chain != nullptr && (error = send_queue_.append(*chain, number())) == 0) chain = chain->next;
        run_from(first);
    }
    if (error != 0) *refused = chain;
    return error;
}

int QueuePair::post_all_or_nothing(const BuiltRequest* chain) noexcept {
    const Guard guard(engine().lock);
    if (chain != nullptr && chain->next == nullptr) {
        const bool done = !is_addressed(transport_) ? requester_.post_at_once(*chain)
                          : unordered_              ? unordered_->post_at_once(*chain, chain->destination)
                                                    : requester_.post_at_once(*chain, chain->destination);
        if (done) return 0;
    }
    return queue_and_run(chain);
}

int QueuePair::queue_and_run(const BuiltRequest* chain) noexcept {
    int error = prepare_to_post();
    const std::uint32_t first = send_queue_.posted();
    for (; chain != nullptr && error == 0; chain = chain->following()) error = send_queue_.append(*chain, *this);
    if (error == 0) {
        run_from(first);
    } else {
        send_queue_.truncate(first);
    }
    return error;
}

[[gnu::flatten]] int QueuePair::post_receive(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept {
    // This way calls nothing that it must come back from, and so saves no registers.
    const bool done = engine().lock.if_favourite([&] {
        return !rarely(chain == nullptr || state() == IBV_QPS_RESET || state() == IBV_QPS_ERR ||
                       engine().inspector != nullptr) &&
               own_receives_.post_at_once(*chain);
    });
    return rarely(!done) ? queue_receives(chain, refused) : 0;
}

[[gnu::flatten]] int QueuePair::queue_receives(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept {
    const Guard guard(engine().lock);
    if (rarely(state() == IBV_QPS_RESET || state() == IBV_QPS_ERR)) return post_unusual_receive(chain, refused);
    // One without a receive queue has one of depth zero.
    chain = rarely(engine().inspector != nullptr)
                ? engine().inspector->post_receives(own_receives_, chain, transport_ == Transport::ud ? grh_length : 0)
                : own_receives_.post(chain);
    return rarely(chain != nullptr) ? refuse_receive(chain, refused) : 0;
}

int QueuePair::post_unusual_receive(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept {
    if (takes_receives()) {
        chain = own_receives_.post(chain);
        flush_receives();
    }
    return chain != nullptr ? refuse_receive(chain, refused) : 0;
}

// EFA's library refuses them once the program has asked for ERR. Others flush them.
bool QueuePair::takes_receives() noexcept {
    return state() != IBV_QPS_RESET && !(unordered_ && verbs()->state == IBV_QPS_ERR);
}

int QueuePair::refuse_receive(ibv_recv_wr* left_over, ibv_recv_wr** refused) noexcept {
    *refused = left_over;
    if (shared_queue_ || !receive_completions_) {
        return explained(EINVAL, "qp {:#x}: receive refused: it has no receive queue. Use ibv_post_srq_recv", number());
    }
    if (!takes_receives())
        return explained(EINVAL, "qp {:#x}: receive refused: the state is {}. Move it to INIT first", number(),
                         name_of(state()));
    return own_receives_.refuse(*left_over, "qp", number());
}

}  // namespace anyverbs::nic
