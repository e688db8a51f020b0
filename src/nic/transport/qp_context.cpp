#include "nic/transport/qp_context.hpp"

#include <algorithm>
#include <cerrno>
#include <tuple>

#include "nic/base/held.hpp"
#include "nic/base/threads.hpp"
#include "nic/base/work_causes.hpp"
#include "nic/protocol/causes.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/ordered_requester.hpp"
#include "settings/fault_names.hpp"

namespace anyverbs::nic {

namespace {

ibv_qp_attr first_attributes(QpKind kind, const ibv_qp_cap& capacity) noexcept {
    ibv_qp_attr attributes{.cap = capacity};
    if (kind == QpKind::srd) attributes.rnr_retry = retry_for_ever;
    if (kind == QpKind::dc_target) attributes.max_dest_rd_atomic = deepest_read_queue;
    return attributes;
}

template <class Action>
void for_each_handle(const Core& core, std::uint32_t qpn, Action action) noexcept {
    if (QpContext* created = core.queues.find_qp(qpn)) action(*created);
    for (auto [opened, end] = core.queues.opened.equal_range(qpn); opened != end; ++opened) action(*opened->second);
}

auto responder_rules(const ibv_qp_attr& attributes) noexcept {
    return std::tuple(attributes.qp_access_flags, attributes.qkey, attributes.max_dest_rd_atomic,
                      attributes.min_rnr_timer);
}

}  // namespace

QpContext::QpContext(Core& core, const Device& device, const QueuePairPlan& plan, const QpResources& resources)
    : WorkerUser(core),
      qp_kind_(plan.kind),
      transport_(transport_of(plan.kind)),
      signal_all_(plan.verbs.sq_sig_all != 0),
      blocks_own_multicast_((plan.verbs.create_flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB) != 0),
      options_(plan.options),
      resources_(resources),
      device_(device),
      send_queue_(device, plan, resources.pdn, core.keys.plain(), resources.allocator),
      own_receives_(device.caps(), resources.pdn, resources.allocator, QueueMemory::Purpose::queue_pair,
                    plan.verbs.cap.max_recv_wr, plan.verbs.cap.max_recv_sge),
      attributes_(first_attributes(qp_kind_, plan.verbs.cap)) {
    if (shared_queue() != nullptr && shared_queue()->completions() != nullptr) {
        refuse(EINVAL, "an XRC shared receive queue is named by requests, and cannot be given to a queue pair");
    }
}

QpContext::~QpContext() = default;

// The shared queue comes first, since a proxy takes the queue pair's worker for that of its receives.
void QpContext::take_worker(Workers::Need need) {
    Workers& workers = core().workers;
    const bool needs_first = device_.is_on_wire() || is_xrc_target() || transport_ == TransportType::raw;
    workers.place({shared_queue(), resources_.receive_completions, resources_.send_completions, this},
                  needs_first ? Workers::Need::first : need);
    try {
        requester_ = make_requester();
    } catch (const std::exception&) {
        workers.release(*this);
        throw;
    }
    port_counts_ = &worker().counters.ports[device_.index()];
    begin_epoch();
}

void QpContext::enter(std::uint64_t ordinal, Workers::Need need) {
    Core& shared = core();
    shared.host.start();
    number_ = shared.queues.free_qp_number(device_.caps(), shared.settings.site());
    take_worker(need);
    shared.queues.set_qp(number_, this);
    shared.queues.receive_record(number_) = {address_of(&receives().list()), address_of(&held_receive_)};
    VisitRecord& visits = shared.queues.visit_record(number_);
    visits.requests = visits.bytes = 0;
    ordinal_ = ordinal;
    record_ = &shared.queues.qp_record(number_);
    record_->known_ports = resources_.known_senders != nullptr ? resources_.known_senders->ports() : 0;
    record_->pdn = pdn();
    record_->xrc_domain = resources_.xrc_domain;
    record_->transport = transport_;
    record_->port = device_.port();
    record_->worker = worker().index;
    record_->takes_unsolicited_writes = options_.unsolicited_writes;
    record_->state = IBV_QPS_RESET;
    record_->handles = 1;
}

void QpContext::enter_as_handle(std::uint32_t number, const ForeignRecord& target) {
    if (target.pending) refuse(ETIMEDOUT, "the process that has qp {:#x} does not answer. Is it stopped?", number);
    number_ = number;
    opened_ = true;
    auto& opened = core().queues.opened;
    const auto entry = opened.emplace(number, this);
    ResponderRecord* record = target.record.get();
    try {
        take_worker(Workers::Need::first);
    } catch (const std::exception&) {
        opened.erase(entry);
        throw;
    }
    std::uint32_t handles =
        record != nullptr && record->xrc_domain == resources_.xrc_domain ? record->handles.load() : 0;
    while (handles != 0 && !record->handles.compare_exchange_weak(handles, handles + 1)) {
    }
    if (handles == 0) {
        opened.erase(entry);
        core().workers.release(*this);
        refuse(EINVAL, "this XRC domain has no qp {:#x}", number);
    }
    foreign_record_ = target.record;
    record_ = record;
    learn_state_from_record();
}

void QpContext::quiesce() noexcept {
    Worker& own = worker();
    const auto await = [&own](auto is_over) {
        wait_for([&] {
            const Guard guard(own);
            return !own.local || is_over();
        });
    };
    if (record_ == nullptr || is_xrc_target()) return;
    replay_before_control_call(own);
    {
        const Guard guard(own);
        // Work for a queue pair of this worker has had no other chance to arrive.
        if (send_queue_.posted() != send_queue_.released()) own.catch_up();
        // What is recalled comes back as a verdict, and must not be sent again.
        requester_->hold();
    }
    const std::uint64_t since_ns = now_ns();
    await([&] { return own.local->recall(number_, since_ns); });
    {
        const Guard guard(own);
        const WithoutProxy alone(own);
        record_->gate = 0;
    }
    const Revoked revoked{.qpn = number_};
    await([&] { return own.try_revoke(revoked); });
}

void QpContext::leave() noexcept {
    Core& shared = core();
    {
        const WithoutProxy alone(worker());
        if (record_ != nullptr) {
            shared.groups.detach_from_all(*this);
            if (worker().wire) worker().wire->release_receives(number_);
            // Closing first keeps the number from being reused under a peer that is still taking a shortcut.
            if (record_->handles == 1) close_gate(false);
            if (--record_->handles == 0) record_->gate = 0;
            if (opened_) {
                const auto [first, end] = shared.queues.opened.equal_range(number_);
                shared.queues.opened.erase(
                    std::find_if(first, end, [this](const auto& entry) { return entry.second == this; }));
            } else {
                shared.queues.set_qp(number_, nullptr);
            }
        }
        if (!device_.caps().purges_completions) {
            send_completions().orphan(number_);
            receive_completions().orphan(number_);
        }
        empty_queues(true);
    }
    if (rings_ != nullptr) rings_->close();
    flush_timer_.reset();
    shared.workers.release(*this);
}

void QpContext::stay_with_parent() noexcept {
    if (std::exchange(record_, nullptr) == nullptr) return;
    memberships = 0;
    requester_->abandon();
    if (rings_ != nullptr) rings_->close();
    attributes_.qp_state = IBV_QPS_RESET;
    choose_paths();
    traffic_ = {};
}

void QpContext::begin_epoch() noexcept { epoch_.store(core().next_serial(), std::memory_order_relaxed); }

// The one place that says when a fast path may be tried.
void QpContext::choose_paths() noexcept {
    const bool inspected = worker().hooks != nullptr;
    sends_fast_ =
        state() == IBV_QPS_RTS && sends() && rings_ == nullptr && !inspected && attributes_.cap.max_send_sge != 0;
    fast_rc_ =
        sends_fast_ && transport_ == TransportType::rc ? dynamic_cast<OrderedRequester*>(requester_.get()) : nullptr;
    posts_receives_fast_ = state() != IBV_QPS_RESET && state() != IBV_QPS_ERR && rings_ == nullptr && !inspected &&
                           !device_.is_on_wire() && transport_ != TransportType::raw && own_receives_.max_sge() != 0;
    receives_plainly_ = !inspected && options_.receive_scatter == 0;
    expected_send_.kind = 0;
}

void QpContext::use_rings(WorkSource& rings) {
    flush_timer_ = std::make_unique<Timer>(worker().timers, [this] {
        if (state() != IBV_QPS_ERR) return;
        flush_receives();
        flush_later_receives(2 * flush_pause_ns_);
    });
    const WithoutProxy alone(worker());
    rings_ = &rings;
    own_receives_.use_ring(rings.receives());
    requester_->configure();
    choose_paths();
    send_completions().serve_doorbells();
    if (resources_.receive_completions != nullptr) receive_completions().serve_doorbells();
    if (state() == IBV_QPS_ERR) fail(std::nullopt);
}

void QpContext::change_state(ibv_qp_state to, const ibv_qp_attr& attributes, const Path& path, int mask) noexcept {
    const WithoutProxy alone(worker());
    path_ = path;
    // ConnectX's library takes sends only once the queue pair has been in RTS.
    refuses_sends_ =
        to == IBV_QPS_ERR && device_.caps().has_connectx_library && (state() < IBV_QPS_RTS || refuses_sends_);
    refuses_receives_ = false;
    if (state() != IBV_QPS_ERR || to != IBV_QPS_ERR)
        first_error_ = {};  // What the program asks for needs no explaining.
    if (to == IBV_QPS_ERR) {
        fail(std::nullopt);
        return note_state_known();
    }
    // A process that serves an XRC target of ours would take a closed gate for a dead peer.
    if (to == IBV_QPS_RESET || (mask & IBV_QP_AV) != 0 || responder_rules(attributes) != responder_rules(attributes_))
        close_gate(to != IBV_QPS_RESET);
    if (to == IBV_QPS_RESET) {
        setup = Setup::by_hand;
        empty_queues(false);
        if (rings_ != nullptr) rings_->rewind();
    }
    attributes_ = to == IBV_QPS_RESET ? first_attributes(qp_kind_, attributes_.cap) : attributes;
    set_state(to);
    publish(mask);
    requester_->configure();
    if ((mask & IBV_QP_SQ_PSN) != 0) requester_->set_psn(attributes.sq_psn);
    if (to == IBV_QPS_SQD) announce_if_drained();
    if (to == IBV_QPS_RTS && sends()) requester_->run();
}

std::uint32_t QpContext::counted_operations() const noexcept {
    std::uint32_t operations = 0;
    for (std::size_t kind = 0; tallies_ && kind != counted_kinds; ++kind)
        operations |= (*tallies_)[kind] != nullptr ? 1U << kind : 0;
    return operations;
}

void QpContext::count_with(Tally& tally, std::uint32_t operations) {
    if (!tallies_) tallies_ = std::make_unique<Tallies>();
    for (std::size_t kind = 0; kind != counted_kinds; ++kind) {
        if ((operations >> kind & 1) != 0) (*tallies_)[kind] = &tally;
    }
}

void QpContext::count_slowly(Counted kind, bool succeeded) const noexcept {
    if (Tally* tally = (*tallies_)[static_cast<std::size_t>(kind)]) tally->add(succeeded, 1);
}

void QpContext::note_state_known() noexcept {
    if (device_.caps().takes_posts_in_error) return;
    refuses_receives_ = state() == IBV_QPS_ERR;
    refuses_sends_ = state() == IBV_QPS_ERR || state() == IBV_QPS_SQE;
}

void QpContext::check_not_inherited() const {
    if (record_ == nullptr)
        refuse(EINVAL, "qp {:#x} stayed with the parent process at fork. Create a new one", number());
}

// Any handle on an XRC target may have changed it.
void QpContext::learn_state_from_record() noexcept {
    if (!is_xrc_target()) return;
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

void QpContext::set_state(ibv_qp_state state) noexcept {
    attributes_.qp_state = state;
    record_->state = static_cast<std::uint8_t>(state);
    choose_paths();
}

void QpContext::close_gate(bool keeps_connection) noexcept {
    const WithoutProxy alone(worker());
    const DeliveryPause pause(worker());
    if (record_->gate.exchange(0) != 0) worker().revoke({.qpn = number(), .keeps_connection = keeps_connection});
}

void QpContext::publish(int mask) noexcept {
    ResponderRecord& record = *record_;
    record.established = state() != IBV_QPS_RTR || is_addressed(transport_);
    if (record.gate != 0) return;  // Nothing else in it has changed.
    record.peer = queue_address(path_.destination, attributes_.dest_qp_num);
    if ((mask & IBV_QP_AV) != 0) {
        record.peer_host = digest_of(path_.destination_gid);
        record.service_level = path_.service_level;
    }
    record.access_key = transport_ == TransportType::dc ? options_.dc_key : attributes_.qkey;
    record.mtu = static_cast<std::uint8_t>(attributes_.path_mtu);
    record.access = static_cast<std::uint8_t>(attributes_.qp_access_flags | (tallies_ ? counts_requests : 0));
    record.read_depth = attributes_.max_dest_rd_atomic;
    record.rnr_timer = attributes_.min_rnr_timer;
    if ((mask & IBV_QP_RQ_PSN) != 0) record.position = position_at(attributes_.rq_psn, 0);
    if (accepts_requests(state()) && device().condition() == Condition::active && qp_kind_ != QpKind::xrc_send &&
        qp_kind_ != QpKind::dc_initiator) {
        // Pairs with the acquire in check_request().
        record.gate.store(queue_address(record.port, number()), std::memory_order_release);
    }
}

void QpContext::follow_device() noexcept {
    if (record_ == nullptr || opened_ || state() == IBV_QPS_RESET || state() == IBV_QPS_ERR) return;
    if (device().condition() == Condition::down) return close_gate(true);
    if (device().condition() == Condition::dead) {
        first_error_ = {name_of(IBV_EVENT_DEVICE_FATAL)};
        return fail(std::nullopt);
    }
    const bool established = record_->established;
    publish(0);
    record_->established = established;
}

void QpContext::note_error(const char* work, std::uint64_t wr_id, ibv_wc_status status) const noexcept {
    ++traffic_.errors;
    first_error_ = {work, wr_id, status};
    tie_work_cause(number(), wr_id);
    remark("qp {:#x}: the {} with wr_id {} completes with {}", number(), work, wr_id_text(wr_id).view(),
           settings::name_of_status(status));
}

void QpContext::note_flush() noexcept {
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

void QpContext::note_no_receive(std::uint32_t sender) const noexcept {
    if (std::exchange(told_of_no_receive_, true)) return;
    const Routine routine({Setback::Recovery::receive, number(), traffic_.receives});
    explain(
        "qp {:#x}: a message from qp {:#x} is lost, since no receive is posted, and UD and UC do not retry. Post "
        "receives sooner",
        number(), sender);
}

void QpContext::fail(std::optional<ibv_event_type> event) noexcept {
    const WithoutProxy alone(worker());
    const bool already = state() == IBV_QPS_ERR;
    close_gate(false);
    set_state(IBV_QPS_ERR);
    if (worker().wire) worker().wire->release_receives(number());
    if (event && !already) {
        first_error_ = {name_of(*event)};
        raise(*event);
    }
    if (rings_ != nullptr) rings_->read_record();
    if (sends()) requester_->flush();
    flush_receives();
    if (rings_ != nullptr && shared_queue() == nullptr) flush_later_receives(1'000'000);
    if (shared_queue() != nullptr && !already) raise(IBV_EVENT_QP_LAST_WQE_REACHED);
}

// No doorbell announces a receive that the program writes to the ring.
void QpContext::flush_later_receives(std::uint64_t pause_ns) noexcept {
    flush_pause_ns_ = std::min<std::uint64_t>(pause_ns, 250'000'000);
    flush_timer_->start(flush_pause_ns_);
}

// Pairs with the loads in SrqContext::reclaim_abandoned(), in other processes.
void QpContext::abandon_long_sends() noexcept {
    if (qp_kind_ == QpKind::dc_initiator && record_ != nullptr) record_->dc_attempt = core().next_serial();
}

void QpContext::fail_sending() noexcept {
    if (is_reliable(transport_) && requester_->keeps_order()) return fail(std::nullopt);
    set_state(IBV_QPS_SQE);
    requester_->flush();
}

void QpContext::fail_handles(const Core& core, ResponderRecord& record, std::uint32_t qpn,
                             std::optional<ibv_event_type> event) noexcept {
    for_each_handle(core, qpn, [&](QpContext& target) {
        // Its own idea of the state may be older than the record's.
        if (target.is_xrc_target()) target.attributes_.qp_state = IBV_QPS_RTR;
        target.fail(event);
    });
    record.gate = 0;
    record.state = IBV_QPS_ERR;
}

void QpContext::raise_on_handles(const Core& core, std::uint32_t qpn, ibv_event_type event) noexcept {
    for_each_handle(core, qpn, [&](QpContext& target) { target.raise(event); });
}

void QpContext::announce_if_drained() noexcept {
    if (!requester_->draining() && std::exchange(attributes_.en_sqd_async_notify, 0) != 0) raise(IBV_EVENT_SQ_DRAINED);
}

// With the shared queue that it came from, if any. A queue of another process keeps what it holds for an XRC target.
std::pair<SrqContext*, std::uint32_t> QpContext::release_held_receive() noexcept {
    if (!is_xrc_target()) return {shared_queue(), std::exchange(held_receive_, no_receive)};
    SrqContext* queue =
        record_ != nullptr && record_->gate == 0 ? core().queues.find_srq(record_->last_shared_queue) : nullptr;
    return {queue, queue != nullptr ? queue->release_held(number()) : no_receive};
}

void QpContext::flush_receives() noexcept {
    if (const auto [lender, held] = release_held_receive(); held != no_receive) {
        (lender != nullptr ? lender->receives() : own_receives_)
            .fail(held, is_xrc_target() ? *lender->completions() : receive_completions(), IBV_WC_WR_FLUSH_ERR,
                  number());
    }
    if (own_receives_.waiting() != 0) note_flush();
    if (Hooks* hooks = worker().hooks) hooks->on_flushed(own_receives_);
    // Bounded, because the program may be refilling an exported ring.
    for (std::uint32_t left = std::min(own_receives_.waiting(), own_receives_.depth()); left != 0; --left) {
        const std::uint32_t index = own_receives_.take();
        if (index == no_receive) break;
        own_receives_.fail(index, receive_completions(), IBV_WC_WR_FLUSH_ERR, number());
        count(Counted::receive, false);
    }
}

void QpContext::empty_queues(bool for_good) noexcept {
    if (worker().wire && record_ != nullptr) worker().wire->forget_peer(number());
    requester_->abandon();
    if (const auto [lender, held] = release_held_receive(); held != no_receive && lender != nullptr) {
        lender->receives().put_back(held);
    }
    // A search of a queue that thousands share is made only if there can be something to find.
    const auto is_put_off = [&](CqContext& completions, const std::uint32_t& released) {
        return for_good && device_.caps().purges_completions && worker().hooks == nullptr &&
               completions.purge_later(released);
    };
    if (sends() && (send_queue_.posted() != send_queue_.released() || rings_ != nullptr) &&
        !is_put_off(send_completions(), send_queue_.released()))
        send_completions().purge([this](const Completion& entry) { return send_queue_.owns(entry); });
    if (resources_.receive_completions != nullptr &&
        (receives().outstanding() != receives().fetched() || receives().has_ring()) &&
        (shared_queue() != nullptr || !is_put_off(receive_completions(), own_receives_.released()))) {
        receive_completions().purge([this](const Completion& entry) {
            return receives().owns(entry) && (shared_queue() == nullptr || entry.wc.qp_num == number());
        });
    }
    if (Hooks* hooks = worker().hooks) hooks->on_emptied(*this);
    send_queue_.clear();
    own_receives_.clear();
}

}  // namespace anyverbs::nic
