#include "nic/objects/queue_pair.hpp"

#include <tuple>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/diagnosis.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/qp_rules.hpp"
#include "settings/fault_names.hpp"

namespace anyverbs::nic {
namespace {

QueuePairPlan as_creation(const ibv_qp_open_attr& wanted) {
    constexpr std::uint32_t needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    if ((wanted.comp_mask & ~std::uint32_t{IBV_QP_OPEN_ATTR_CONTEXT}) != needed || wanted.xrcd == nullptr) {
        refuse(EINVAL, "qp_num, xrcd and qp_type are needed, with their bits in comp_mask");
    }
    if (wanted.qp_type != IBV_QPT_XRC_RECV) refuse(EINVAL, "only an IBV_QPT_XRC_RECV queue pair can be opened");
    void* context = (wanted.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT) != 0 ? wanted.qp_context : nullptr;
    return {.verbs = {.qp_context = context, .qp_type = wanted.qp_type, .xrcd = wanted.xrcd},
            .kind = QpKind::xrc_target};
}

ibv_qp_attr first_attributes(QpKind kind, const ibv_qp_cap& capacity) noexcept {
    ibv_qp_attr attributes{.cap = capacity};
    if (kind == QpKind::srd) attributes.rnr_retry = retry_for_ever;
    if (kind == QpKind::dc_target) attributes.max_dest_rd_atomic = mlx5_profile.max_rd_atomic;
    return attributes;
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

QueuePair::QueuePair(Context& context, const QueuePairPlan& plan)
    : Object(context, ObjectKind::queue_pair),
      qp_kind_(plan.kind),
      transport_(transport_of(plan.kind)),
      signal_all_(plan.verbs.sq_sig_all != 0),
      blocks_own_multicast_((plan.verbs.create_flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB) != 0),
      options_(plan.options),
      domain_(use_in<ProtectionDomain>(context, plan.verbs.pd)),
      xrc_domain_(use_in<XrcDomain>(context, plan.verbs.xrcd)),
      send_completions_(use_in<CompletionQueue>(context, plan.verbs.send_cq)),
      receive_completions_(use_in<CompletionQueue>(context, plan.verbs.recv_cq)),
      shared_queue_(use_in<SharedReceiveQueue>(context, plan.verbs.srq)),
      domain_number_(domain_ ? domain_->number() : 0),
      send_queue_(domain_.get(), device().profile(), plan),
      own_receives_(domain_.get(), QueueMemory::Purpose::queue_pair, plan.verbs.cap.max_recv_wr,
                    plan.verbs.cap.max_recv_sge),
      requester_(*this, send_queue_),
      attributes_(first_attributes(qp_kind_, plan.verbs.cap)) {
    const ibv_qp_init_attr_ex& wanted = plan.verbs;
    const Profile& profile = device().profile();
    if (shared_queue_ && shared_queue_->completions() != nullptr) {
        refuse(EINVAL, "an XRC shared receive queue is named by requests, and cannot be given to a queue pair");
    }
    if ((wanted.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0) batch_ = std::make_unique<WorkBatch>(*this, plan);
    if (profile.is_efa()) {
        unordered_ = std::make_unique<efa::UnorderedRequester>(*this, send_queue_);
        own_receives_.require_an_entry();
    }
    if (profile.is_mlx5() && send_completions_ &&
        QueueMemory::is_placed(domain_.get(), QueueMemory::Purpose::queue_pair))
        rings_ = std::make_unique<mlx5::QueuePairRings>(*this, domain_.get());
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
    verbs()->handle = verbs()->qp_num = number_ = wanted.qp_num & low_24_bits;
}

void QueuePair::attach() {
    Engine& nic = engine();
    nic.start();
    if (opened_) return attach_opened();
    const std::uint32_t index = nic.free_queue_pair_index(device());
    nic.queue_pairs[index] = this;
    ordinal_ = ++nic.queue_pairs_made;
    verbs()->handle = number_ = number_at(nic.node, index);
    if (qp_kind_ != QpKind::dc_target) verbs()->qp_num = number_;
    record_ = &nic.link->queue_pair_record(index);
    record_->known_ports = unordered_ ? domain_->known_ports() : 0;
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
        // Work for a queue pair of this process has had no other chance to arrive.
        if (send_queue_.posted() != send_queue_.released()) nic.catch_up();
        nic.groups.detach_from_all(*this);
        if (nic.wire) nic.wire->release_receives(number());
        // Closing first keeps the number from being reused under a peer that is still taking a shortcut.
        if (record_->handles == 1) close_gate();
        if (--record_->handles == 0) record_->gate = 0;
        if (opened_) {
            std::erase_if(nic.opened_queue_pairs, [this](const auto& entry) { return entry.second == this; });
        } else {
            nic.queue_pairs[index_of(number())] = nullptr;
        }
    }
    if (unordered_) {
        send_completions_->orphan(number());
        receive_completions_->orphan(number());
    }
    empty_queues();
    if (rings_) rings_->close();
    flush_timer_.reset();
    hand_in_counts();
}

std::uint64_t QueuePair::bytes_to_lock() const noexcept {
    const ibv_qp_cap& capacity = attributes_.cap;
    const std::uint64_t send_entry =
        48 + std::max<std::uint64_t>(capacity.max_send_sge * sizeof(ibv_sge), capacity.max_inline_data);
    const std::uint64_t receive_entry = capacity.max_recv_sge * sizeof(ibv_sge);
    // EFA's rings are the kernel's own memory, or the device's.
    return unordered_ ? 0
                      : pages_spanned(0, capacity.max_send_wr * round_up<std::uint64_t>(send_entry, 64) +
                                             capacity.max_recv_wr * receive_entry);
}

void QueuePair::for_each_unfinished(const std::function<void(Work&, std::uint32_t)>& action) {
    with_requester([&](auto& requester) { requester.for_each_unfinished(action); });
}

void QueuePair::hand_in_counts() noexcept {
    Counters& counters = engine().counters;
    counters.requests += std::exchange(traffic_.requests, 0);
    counters.request_bytes += std::exchange(traffic_.request_bytes, 0);
    counters.receives += std::exchange(traffic_.receives, 0);
    counters.receive_bytes += std::exchange(traffic_.receive_bytes, 0);
}

void QueuePair::leave_parent() noexcept {
    if (batch_) batch_->leave_parent();
    if (std::exchange(record_, nullptr) == nullptr) return;
    if (!opened_) engine().queue_pairs[index_of(number())] = nullptr;
    while (users() != 0) remove_user();
    with_requester([](auto& requester) { requester.abandon(); });
    if (rings_) rings_->close();
    attributes_.qp_state = IBV_QPS_RESET;
    traffic_ = {};
}

void QueuePair::check_not_inherited() const {
    if (record_ == nullptr)
        refuse(EINVAL, "qp {:#x} stayed with the parent process at fork. Create a new one", number());
}

void QueuePair::export_to(mlx5dv_qp& description) {
    const Guard guard(engine().lock);
    check_not_inherited();
    if (!send_completions_) refuse(EINVAL, "an XRC or DC target has no rings. Export its shared receive queue");
    if (!exported_) {
        if (!rings_) rings_ = std::make_unique<mlx5::QueuePairRings>(*this, nullptr);
        send_queue_.widen();
        rings_->open();
        own_receives_.use_ring(rings_->receives());
        requester_.use_rings(*rings_);
        send_completions_->serve_doorbells();
        if (receive_completions_) receive_completions_->serve_doorbells();
        flush_timer_ = std::make_unique<Timer>(engine().reactor, [this] {
            if (state() != IBV_QPS_ERR) return;
            flush_receives();
            flush_later_receives(2 * flush_pause_ns_);
        });
        exported_ = true;
        if (state() == IBV_QPS_ERR) fail(std::nullopt);
    }
    rings_->describe(description);
}

void QueuePair::reset_stream(std::uint16_t stream) {
    const Guard guard(engine().lock);
    check_not_inherited();
    engine().catch_up();
    if (options_.failed_streams == 0) refuse(EINVAL, "qp {:#x} is not a DC initiator with streams", number());
    if (state() != IBV_QPS_RTS)
        refuse(EINVAL, "a stream can be reset only in RTS, and the state is {}", name_of(state()));
    if (!requester_.reset_stream(stream)) refuse(EINVAL, "stream {} of qp {:#x} is not in error", stream, number());
}

// A DC queue pair has no one destination, and takes from the address only what concerns its own port.
Path QueuePair::checked_path(const ibv_ah_attr& address) const {
    if (transport_ != Transport::dc) return device().resolve(address);
    device().check_source(address);
    return path_;
}

void QueuePair::modify(const ibv_qp_attr& wanted, int mask) {
    const Guard guard(engine().lock);
    check_not_inherited();
    engine().catch_up();
    learn_state_from_record();
    const ibv_qp_state from = state();
    const ibv_qp_state to = (mask & IBV_QP_STATE) != 0 ? wanted.qp_state : from;
    mask = checked_mask(device(), qp_kind_, from, to, mask);
    if ((mask & IBV_QP_CUR_STATE) != 0 && wanted.cur_qp_state != from) {
        refuse(EINVAL, "cur_qp_state is {}, and the state is {}", name_of(wanted.cur_qp_state), name_of(from));
    }
    if (from == IBV_QPS_SQD && to != IBV_QPS_ERR && to != IBV_QPS_RESET && draining() &&
        (mask & ~(IBV_QP_STATE | IBV_QP_CUR_STATE)) != 0) {
        refuse(EBUSY, "the send queue is still draining. Wait for IBV_EVENT_SQ_DRAINED");
    }
    ibv_qp_attr merged = attributes_;
    merge_attributes(device(), wanted, mask, merged);
    const Path path = (mask & IBV_QP_AV) != 0 ? checked_path(merged.ah_attr) : path_;
    // Meeting the peer now keeps that off the first message, and lets a want of descriptors be reported.
    if ((mask & IBV_QP_DEST_QPN) != 0 && send_completions_ && path.destination != wire_port)
        engine().link->meet(merged.dest_qp_num);
    path_ = path;

    verbs()->state = to;
    if (from != IBV_QPS_ERR || to != IBV_QPS_ERR) first_error_ = {};  // What the program asks for needs no explaining.
    if (to == IBV_QPS_ERR) return fail(std::nullopt);
    // A process that serves an XRC target of ours would take a closed gate for a dead peer.
    if (to == IBV_QPS_RESET || (mask & IBV_QP_AV) != 0 || responder_rules(merged) != responder_rules(attributes_))
        close_gate();
    if (to == IBV_QPS_RESET) {
        empty_queues();
        merged = first_attributes(qp_kind_, attributes_.cap);
        if (exported_) rings_->rewind();
    }
    attributes_ = merged;
    set_state(to);
    publish(mask);
    if (to == IBV_QPS_RTR) verbs()->qp_num = number_;
    with_requester([](auto& requester) { requester.configure(); });
    if ((mask & IBV_QP_SQ_PSN) != 0) requester_.set_psn(merged.sq_psn);
    if (to == IBV_QPS_SQD) announce_if_drained();
    if (to == IBV_QPS_RTS && send_completions_) with_requester([](auto& requester) { requester.run(); });
}

void QueuePair::query(ibv_qp_attr& current, ibv_qp_init_attr& creation) {
    const Guard guard(engine().lock);
    check_not_inherited();
    engine().catch_up();
    learn_state_from_record();
    current = attributes_;
    current.cur_qp_state = verbs()->state = state();
    current.sq_draining = state() == IBV_QPS_SQD && draining() ? 1 : 0;
    if (state() >= IBV_QPS_RTS) current.sq_psn = requester_.psn();
    if (state() >= IBV_QPS_RTR && !is_addressed(transport_)) current.rq_psn = psn_at(record_->position);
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
    record.established = state() != IBV_QPS_RTR || is_addressed(transport_);
    if (record.gate != 0) return;  // Nothing else in it has changed.
    record.peer = queue_address(path_.destination, attributes_.dest_qp_num);
    if ((mask & IBV_QP_AV) != 0) record.peer_host = digest_of(path_.destination_gid);
    record.access_key = transport_ == Transport::dc ? options_.dc_key : attributes_.qkey;
    record.mtu = static_cast<std::uint8_t>(attributes_.path_mtu);
    record.access = static_cast<std::uint8_t>(attributes_.qp_access_flags);
    record.read_depth = attributes_.max_dest_rd_atomic;
    record.rnr_timer = attributes_.min_rnr_timer;
    if ((mask & IBV_QP_RQ_PSN) != 0) record.position = position_at(attributes_.rq_psn, 0);
    if (accepts_requests(state()) && device().condition() == Condition::active && qp_kind_ != QpKind::xrc_send &&
        qp_kind_ != QpKind::dc_initiator) {
        // Pairs with the acquire in vet().
        record.gate.store(queue_address(record.port, number()), std::memory_order_release);
    }
}

void QueuePair::follow_device() noexcept {
    if (record_ == nullptr || opened_ || state() == IBV_QPS_RESET || state() == IBV_QPS_ERR) return;
    if (device().condition() == Condition::down) return close_gate();
    if (device().condition() == Condition::dead) {
        first_error_ = {name_of(IBV_EVENT_DEVICE_FATAL)};
        return fail(std::nullopt);
    }
    const bool established = record_->established;
    publish(0);
    record_->established = established;
}

void QueuePair::note_error(const char* work, std::uint64_t wr_id, ibv_wc_status status) const noexcept {
    ++traffic_.errors;
    first_error_ = {work, wr_id, status};
    remark("qp {:#x}: the {} with wr_id {} completes with {}", number(), work, wr_id_text(wr_id).view(),
           settings::name_of_status(status));
}

void QueuePair::note_flush() noexcept {
    const FirstError first = std::exchange(first_error_, {});
    if (first.what == nullptr) return;
    Line cause;
    if (first.status == IBV_WC_SUCCESS) {
        cause.add("{}", first.what);
    } else {
        cause.add("{} on the {} with wr_id {}", settings::name_of_status(first.status), first.what,
                  wr_id_text(first.wr_id).view());
    }
    if (device().condition() != Condition::dead)
        cause.add(". Mend that, and bring the queue pair from {} back to RTS",
                  state() == IBV_QPS_SQE ? "SQE" : "RESET");
    remark("qp {:#x}: other work completes with IBV_WC_WR_FLUSH_ERR, only because of the first error: {}", number(),
           cause.view());
}

void QueuePair::note_no_receive(std::uint32_t sender) const noexcept {
    if (std::exchange(told_of_no_receive_, true)) return;
    explain(
        "qp {:#x}: a message from qp {:#x} is lost, since no receive is posted, and UD and UC do not retry. Post "
        "receives sooner",
        number(), sender);
}

void QueuePair::fail(std::optional<ibv_event_type> event) noexcept {
    const bool already = state() == IBV_QPS_ERR;
    close_gate();
    set_state(IBV_QPS_ERR);
    if (engine().wire) engine().wire->release_receives(number());
    if (event && !already) {
        first_error_ = {name_of(*event)};
        raise(*event);
    }
    if (exported_) rings_->read_record();
    if (send_completions_) with_requester([](auto& requester) { requester.flush(); });
    flush_receives();
    if (exported_ && !shared_queue_) flush_later_receives(1'000'000);
    if (shared_queue_ && !already) raise(IBV_EVENT_QP_LAST_WQE_REACHED);
}

// No doorbell announces a receive that the program writes to the ring.
void QueuePair::flush_later_receives(std::uint64_t pause_ns) noexcept {
    flush_pause_ns_ = std::min<std::uint64_t>(pause_ns, 250'000'000);
    flush_timer_->start(flush_pause_ns_);
}

// Pairs with the loads in SharedReceiveQueue::reclaim_abandoned(), in other processes.
void QueuePair::abandon_long_sends() noexcept {
    if (qp_kind_ == QpKind::dc_initiator && record_ != nullptr) record_->position = engine().next_serial();
}

void QueuePair::fail_sending() noexcept {
    if (is_reliable(transport_) && !unordered_) return fail(std::nullopt);
    set_state(IBV_QPS_SQE);
    with_requester([](auto& requester) { requester.flush(); });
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
    if (!draining() && std::exchange(attributes_.en_sqd_async_notify, 0) != 0) raise(IBV_EVENT_SQ_DRAINED);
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
    if (own_receives_.waiting() != 0) note_flush();
    if (check::Checker* checker = check::Checker::if_any()) checker->receives.forget(own_receives_);
    // Bounded, because the program may be refilling an exported ring.
    for (std::uint32_t left = std::min(own_receives_.waiting(), own_receives_.depth()); left != 0; --left) {
        const std::uint32_t index = own_receives_.take();
        if (index != no_receive) own_receives_.fail(index, *receive_completions_, IBV_WC_WR_FLUSH_ERR, number());
    }
}

void QueuePair::empty_queues() noexcept {
    if (engine().wire && record_ != nullptr) engine().wire->forget_peer(number());
    with_requester([](auto& requester) { requester.abandon(); });
    if (const auto [lender, held] = release_held_receive(); held != no_receive && lender != nullptr) {
        lender->receives().put_back(held);
    }
    if (send_completions_)
        send_completions_->purge([this](const Completion& entry) { return send_queue_.owns(entry); });
    if (receive_completions_) {
        receive_completions_->purge(
            [this](const Completion& entry) { return entry.wc.qp_num == number() && receives().owns(entry); });
    }
    if (check::Checker* checker = check::Checker::if_any()) checker->on_emptied(*this);
    send_queue_.clear();
    own_receives_.clear();
}

void QueuePair::raise(ibv_event_type event) noexcept {
    context().raise(this, {.element = {.qp = verbs()}, .event_type = event});
}

}  // namespace anyverbs::nic
