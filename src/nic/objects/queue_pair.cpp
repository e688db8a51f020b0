#include "nic/objects/queue_pair.hpp"

#include <tuple>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/qp_rules.hpp"

namespace anyverbs::nic {
namespace {

ibv_qp_init_attr_ex as_creation(const ibv_qp_open_attr& wanted) {
    constexpr std::uint32_t needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    if ((wanted.comp_mask & ~std::uint32_t{IBV_QP_OPEN_ATTR_CONTEXT}) != needed || wanted.xrcd == nullptr) {
        refuse(EINVAL, "qp_num, xrcd and qp_type are needed, with their bits in comp_mask");
    }
    if (wanted.qp_type != IBV_QPT_XRC_RECV) refuse(EINVAL, "only an IBV_QPT_XRC_RECV queue pair can be opened");
    return {.qp_context = (wanted.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT) != 0 ? wanted.qp_context : nullptr,
            .qp_type = wanted.qp_type,
            .xrcd = wanted.xrcd};
}

template <class Action>
void for_each_handle(std::uint32_t qpn, Action action) noexcept {
    if (QueuePair* created = engine().find_queue_pair(qpn)) action(*created);
    for (auto [opened, end] = engine().opened_queue_pairs.equal_range(qpn); opened != end; ++opened)
        action(*opened->second);
}

auto responder_rules(const ibv_qp_attr& attributes) noexcept {
    return std::tuple(attributes.qp_access_flags, attributes.qkey, attributes.max_dest_rd_atomic,
                      attributes.min_rnr_timer);
}

bool accepts_requests(ibv_qp_state state) noexcept { return state >= IBV_QPS_RTR && state <= IBV_QPS_SQE; }

}  // namespace

QueuePair::QueuePair(Context& context, const ibv_qp_init_attr_ex& wanted)
    : Object(context, ObjectKind::queue_pair),
      transport_(transport_of(wanted.qp_type)),
      signal_all_(wanted.sq_sig_all != 0),
      blocks_own_multicast_((wanted.create_flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB) != 0),
      domain_(use_in<ProtectionDomain>(context, wanted.pd)),
      xrc_domain_(use_in<XrcDomain>(context, wanted.xrcd)),
      send_completions_(use_in<CompletionQueue>(context, wanted.send_cq)),
      receive_completions_(use_in<CompletionQueue>(context, wanted.recv_cq)),
      shared_queue_(use_in<SharedReceiveQueue>(context, wanted.srq)),
      domain_number_(domain_ ? domain_->number() : 0),
      send_queue_(domain_.get(), device().profile(), transport_, wanted.cap, signal_all_),
      own_receives_(domain_.get(), QueueMemory::Purpose::queue_pair, wanted.cap.max_recv_wr, wanted.cap.max_recv_sge),
      requester_(*this, send_queue_) {
    if (shared_queue_ && shared_queue_->completions() != nullptr) {
        refuse(EINVAL, "an XRC shared receive queue is named by requests, and cannot be given to a queue pair");
    }
    if ((wanted.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0) {
        batch_ = std::make_unique<WorkBatch>(*this, wanted.cap, wanted.send_ops_flags);
    }
    attributes_.cap = wanted.cap;
    ibv_qp& qp = *verbs();
    qp.context = context.verbs();
    qp.qp_context = wanted.qp_context;
    qp.pd = wanted.pd;
    qp.send_cq = wanted.send_cq;
    qp.recv_cq = wanted.recv_cq;
    qp.srq = wanted.srq;
    qp.qp_type = wanted.qp_type;
}

QueuePair::QueuePair(Context& context, const ibv_qp_open_attr& wanted) : QueuePair(context, as_creation(wanted)) {
    opened_ = true;
    verbs()->handle = verbs()->qp_num = wanted.qp_num & low_24_bits;
}

void QueuePair::attach() {
    Engine& nic = engine();
    nic.start();
    if (opened_) return attach_opened();
    const auto index = nic.queue_pairs.claim(
        *this, [&](std::uint32_t candidate) { return nic.link->queue_pair_record(candidate).handles == 0; });
    if (!index) refuse(ENOMEM, "all {} queue pair numbers of this process are in use", queues_per_node);
    verbs()->handle = verbs()->qp_num = nic.node << index_bits | *index;
    record_ = &nic.link->queue_pair_record(*index);
    record_->domain = domain();
    record_->xrc_domain = xrc_domain_ ? xrc_domain_->identity() : 0;
    record_->transport = transport_;
    record_->port = device().port();
    record_->state = IBV_QPS_RESET;
    record_->handles = 1;
}

void QueuePair::attach_opened() {
    Engine& nic = engine();
    if (node_of(number()) == nic.node) {
        record_ = &nic.link->queue_pair_record(index_of(number()));
    } else {
        Link::ForeignRecord foreign;
        nic.wait_until([&] { return !(foreign = nic.link->foreign_record(number())).pending; });
        if (foreign.pending)
            refuse(ETIMEDOUT, "the process that has qp {:#x} does not answer. Is it stopped?", number());
        foreign_record_ = std::move(foreign.record);
        record_ = foreign_record_.get();
    }
    const auto entry = nic.opened_queue_pairs.emplace(number(), this);
    std::uint32_t handles =
        record_ != nullptr && record_->xrc_domain == xrc_domain_->identity() ? record_->handles.load() : 0;
    while (handles != 0 && !record_->handles.compare_exchange_weak(handles, handles + 1)) {
    }
    if (handles == 0) {
        nic.opened_queue_pairs.erase(entry);
        refuse(EINVAL, "this XRC domain has no qp {:#x}", number());
    }
    learn_state_from_record();
    verbs()->state = state();
}

void QueuePair::detach() noexcept {
    Engine& nic = engine();
    if (record_ != nullptr) {
        nic.groups.detach_from_all(*this);
        // Closing first keeps the number from being reused under a peer that is still taking a shortcut.
        if (record_->handles == 1) close_gate();
        if (--record_->handles == 0) record_->gate = 0;
        if (opened_) {
            std::erase_if(nic.opened_queue_pairs, [this](const auto& entry) { return entry.second == this; });
        } else {
            nic.queue_pairs[index_of(number())] = nullptr;
        }
    }
    empty_queues();
}

void QueuePair::leave_parent() noexcept {
    if (std::exchange(record_, nullptr) == nullptr) return;
    if (!opened_) engine().queue_pairs[index_of(number())] = nullptr;
    while (users() != 0) remove_user();
    requester_.abandon();
    attributes_.qp_state = IBV_QPS_RESET;
}

void QueuePair::check_not_inherited() const {
    if (record_ == nullptr)
        refuse(EINVAL, "qp {:#x} stayed with the parent process at fork. Create a new one", number());
}

inline int QueuePair::check_can_post() const noexcept {
    if (state() >= IBV_QPS_RTS && send_completions_) [[likely]] {
        return 0;
    }
    return explained(EINVAL, "qp {:#x}: send refused: {}{}", number(),
                     !send_completions_   ? "an XRC target has no send queue"
                     : record_ == nullptr ? "the queue pair stayed with the parent process at fork"
                                          : "it needs RTS, and the state is ",
                     send_completions_ && record_ != nullptr ? name_of(state()) : "");
}

[[gnu::flatten]] int QueuePair::post_send(ibv_send_wr* chain, ibv_send_wr** refused) noexcept {
    const Guard guard(engine().lock);
    if (chain != nullptr && requester_.post_at_once(*chain)) chain = chain->next;
    return rarely(chain != nullptr) ? queue_and_run(chain, refused) : 0;
}

int QueuePair::queue_and_run(ibv_send_wr* chain, ibv_send_wr** refused) noexcept {
    int error = check_can_post();
    if (error == 0) {
        while (chain != nullptr && (error = send_queue_.append(*chain, number())) == 0) chain = chain->next;
        requester_.run();
    }
    if (error != 0) *refused = chain;
    return error;
}

int QueuePair::post_all_or_nothing(const ibv_send_wr* chain) noexcept {
    const Guard guard(engine().lock);
    if (chain != nullptr && chain->next == nullptr && requester_.post_at_once(*chain)) return 0;
    const std::uint32_t before = send_queue_.posted();
    int error = check_can_post();
    for (; chain != nullptr && error == 0; chain = chain->next) error = send_queue_.append(*chain, number());
    if (error == 0) {
        requester_.run();
    } else {
        send_queue_.truncate(before);
    }
    return error;
}

[[gnu::flatten]] int QueuePair::post_receive(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept {
    const Guard guard(engine().lock);
    // One without a receive queue has one of depth zero.
    if (!rarely(state() == IBV_QPS_RESET)) chain = own_receives_.post(chain);
    return rarely(chain != nullptr || state() == IBV_QPS_ERR) ? end_unusual_receive(chain, refused) : 0;
}

int QueuePair::end_unusual_receive(ibv_recv_wr* left_over, ibv_recv_wr** refused) noexcept {
    if (state() == IBV_QPS_ERR) flush_receives();
    if (left_over == nullptr) return 0;
    *refused = left_over;
    if (shared_queue_ || !receive_completions_) {
        return explained(EINVAL, "qp {:#x}: receive refused: it has no receive queue. Use ibv_post_srq_recv", number());
    }
    if (state() == IBV_QPS_RESET)
        return explained(EINVAL, "qp {:#x}: receive refused: the state is RESET. Move it to INIT first", number());
    return own_receives_.refuse(*left_over, "qp", number());
}

void QueuePair::modify(const ibv_qp_attr& wanted, int mask) {
    const Guard guard(engine().lock);
    check_not_inherited();
    engine().catch_up();
    learn_state_from_record();
    const ibv_qp_state from = state();
    const ibv_qp_state to = (mask & IBV_QP_STATE) != 0 ? wanted.qp_state : from;
    mask = checked_mask(verbs()->qp_type, from, to, mask);
    if ((mask & IBV_QP_CUR_STATE) != 0 && wanted.cur_qp_state != from) {
        refuse(EINVAL, "cur_qp_state is {}, and the state is {}", name_of(wanted.cur_qp_state), name_of(from));
    }
    if (from == IBV_QPS_SQD && to != IBV_QPS_ERR && to != IBV_QPS_RESET && requester_.draining() &&
        (mask & ~(IBV_QP_STATE | IBV_QP_CUR_STATE)) != 0) {
        refuse(EBUSY, "the send queue is still draining. Wait for IBV_EVENT_SQ_DRAINED");
    }
    ibv_qp_attr merged = attributes_;
    merge_attributes(device(), wanted, mask, merged);
    const Path path = (mask & IBV_QP_AV) != 0 ? device().resolve(merged.ah_attr) : path_;
    // Meeting the peer now keeps that off the first message, and lets a want of descriptors be reported.
    if ((mask & IBV_QP_DEST_QPN) != 0 && send_completions_) engine().link->meet(merged.dest_qp_num);
    path_ = path;

    verbs()->state = to;
    if (to == IBV_QPS_ERR) return fail(std::nullopt);
    // A process that serves an XRC target of ours would take a closed gate for a dead peer.
    if (to == IBV_QPS_RESET || (mask & IBV_QP_AV) != 0 || responder_rules(merged) != responder_rules(attributes_))
        close_gate();
    if (to == IBV_QPS_RESET) {
        empty_queues();
        merged = {.cap = attributes_.cap};
    }
    attributes_ = merged;
    set_state(to);
    publish(mask);
    requester_.configure();
    if ((mask & IBV_QP_SQ_PSN) != 0) requester_.set_psn(merged.sq_psn);
    if (to == IBV_QPS_SQD) announce_if_drained();
    if (to == IBV_QPS_RTS && send_completions_) requester_.run();
}

void QueuePair::query(ibv_qp_attr& current, ibv_qp_init_attr& creation) {
    const Guard guard(engine().lock);
    check_not_inherited();
    engine().catch_up();
    learn_state_from_record();
    current = attributes_;
    current.cur_qp_state = verbs()->state = state();
    current.sq_draining = state() == IBV_QPS_SQD && requester_.draining() ? 1 : 0;
    if (state() >= IBV_QPS_RTS) current.sq_psn = requester_.psn();
    if (state() >= IBV_QPS_RTR) current.rq_psn = psn_at(record_->position);
    const ibv_qp& qp = *verbs();
    creation = {qp.qp_context, qp.send_cq, qp.recv_cq, qp.srq, attributes_.cap, qp.qp_type, signal_all_ ? 1 : 0};
}

// Any handle on an XRC target may have changed it.
void QueuePair::learn_state_from_record() noexcept {
    if (!xrc_domain_) return;
    attributes_.qp_state = static_cast<ibv_qp_state>(record_->state.load());
    if (state() == IBV_QPS_RESET) return;
    attributes_.port_num = 1;
    attributes_.qp_access_flags = record_->access;
    attributes_.dest_qp_num = qpn_of(record_->peer);
    attributes_.path_mtu = static_cast<ibv_mtu>(record_->mtu);
    attributes_.max_dest_rd_atomic = record_->read_depth;
    attributes_.min_rnr_timer = record_->rnr_timer;
    path_.destination = port_of(record_->peer);
}

void QueuePair::set_state(ibv_qp_state state) noexcept {
    attributes_.qp_state = state;
    record_->state = static_cast<std::uint8_t>(state);
}

void QueuePair::close_gate() noexcept {
    if (record_->gate.exchange(0) != 0) engine().revoke({.qpn = number()});
}

void QueuePair::publish(int mask) noexcept {
    ResponderRecord& record = *record_;
    record.established = state() != IBV_QPS_RTR || transport_ == Transport::ud;
    if (record.gate != 0) return;  // Nothing else in it has changed.
    record.peer = queue_address(path_.destination, attributes_.dest_qp_num);
    record.qkey = attributes_.qkey;
    record.mtu = static_cast<std::uint8_t>(attributes_.path_mtu);
    record.access = static_cast<std::uint8_t>(attributes_.qp_access_flags);
    record.read_depth = attributes_.max_dest_rd_atomic;
    record.rnr_timer = attributes_.min_rnr_timer;
    if ((mask & IBV_QP_RQ_PSN) != 0) record.position = position_at(attributes_.rq_psn, 0);
    if (accepts_requests(state()) && verbs()->qp_type != IBV_QPT_XRC_SEND) {
        // Pairs with the acquire in vet().
        record.gate.store(queue_address(record.port, number()), std::memory_order_release);
    }
}

void QueuePair::fail(std::optional<ibv_event_type> event) noexcept {
    const bool already = state() == IBV_QPS_ERR;
    close_gate();
    set_state(IBV_QPS_ERR);
    if (event && !already) raise(*event);
    if (send_completions_) requester_.flush();
    flush_receives();
    if (shared_queue_ && !already) raise(IBV_EVENT_QP_LAST_WQE_REACHED);
}

void QueuePair::fail_sending() noexcept {
    if (is_reliable(transport_)) return fail(std::nullopt);
    set_state(IBV_QPS_SQE);
    requester_.flush();
}

void QueuePair::fail_handles(ResponderRecord& record, std::uint32_t qpn, std::optional<ibv_event_type> event) noexcept {
    for_each_handle(qpn, [&](QueuePair& target) {
        // Its own idea of the state may be older than the record's.
        if (target.xrc_domain_) target.attributes_.qp_state = IBV_QPS_RTR;
        target.fail(event);
    });
    record.gate = 0;
    record.state = IBV_QPS_ERR;
}

void QueuePair::raise_on_handles(std::uint32_t qpn, ibv_event_type event) noexcept {
    for_each_handle(qpn, [&](QueuePair& target) { target.raise(event); });
}

void QueuePair::announce_if_drained() noexcept {
    if (!requester_.draining() && std::exchange(attributes_.en_sqd_async_notify, 0) != 0) raise(IBV_EVENT_SQ_DRAINED);
}

// With the shared queue that it came from, if any. A queue of another process keeps what it holds for an XRC target.
std::pair<SharedReceiveQueue*, std::uint32_t> QueuePair::release_held_receive() noexcept {
    if (!xrc_domain_) return {shared_queue(), std::exchange(held_receive_, no_receive)};
    SharedReceiveQueue* queue =
        record_ != nullptr && record_->gate == 0 ? engine().find_shared_queue(record_->last_shared_queue) : nullptr;
    return {queue, queue != nullptr ? queue->release_held(number()) : no_receive};
}

void QueuePair::flush_receives() noexcept {
    if (const auto [lender, held] = release_held_receive(); held != no_receive) {
        (lender != nullptr ? lender->receives() : own_receives_)
            .fail(held, xrc_domain_ ? *lender->completions() : *receive_completions_, IBV_WC_WR_FLUSH_ERR, number());
    }
    while (own_receives_.waiting() != 0) {
        own_receives_.fail(own_receives_.take(), *receive_completions_, IBV_WC_WR_FLUSH_ERR, number());
    }
}

void QueuePair::empty_queues() noexcept {
    requester_.abandon();
    if (const auto [lender, held] = release_held_receive(); held != no_receive && lender != nullptr) {
        lender->receives().put_back(held);
    }
    if (send_completions_)
        send_completions_->purge([this](const Completion& entry) { return send_queue_.owns(entry); });
    if (receive_completions_) {
        receive_completions_->purge(
            [this](const Completion& entry) { return entry.wc.qp_num == number() && receives().owns(entry); });
    }
    send_queue_.clear();
    own_receives_.clear();
}

void QueuePair::raise(ibv_event_type event) noexcept {
    context().raise(*this, {.element = {.qp = verbs()}, .event_type = event});
}

}  // namespace anyverbs::nic
