#include "nic/objects/queue_pair.hpp"

#include <algorithm>
#include <mutex>
#include <tuple>

#include "nic/base/refusal.hpp"
#include "nic/objects/address_handle.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/qp_rules.hpp"
#include "nic/objects/registry.hpp"
#include "nic/transport/diagnosis.hpp"
#include "settings/fault_names.hpp"

namespace anyverbs::nic {
namespace {

QueuePairPlan as_creation(const ibv_qp_open_attr& wanted) {
    constexpr std::uint32_t needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    if ((wanted.comp_mask & ~std::uint32_t{IBV_QP_OPEN_ATTR_CONTEXT}) != needed || wanted.xrcd == nullptr) {
        refuse(EINVAL, "qp_num, xrcd and qp_type are needed, with their bits in comp_mask");
    }
    if (wanted.qp_type != IBV_QPT_XRC_RECV) refuse(EINVAL, "only an IBV_QPT_XRC_RECV queue pair can be opened");
    if (wanted.qp_num > low_24_bits) refuse(EINVAL, "qp_num {:#x} has more than 24 bits", wanted.qp_num);
    return {.verbs = {.qp_context = wanted.qp_context, .qp_type = wanted.qp_type, .xrcd = wanted.xrcd},
            .kind = QpKind::xrc_target};
}

}  // namespace

QueuePairParts::QueuePairParts(Context& context, const ibv_qp_init_attr_ex& wanted)
    : protection(use_in<ProtectionDomain>(context, wanted.pd)),
      xrc_domain(use_in<XrcDomain>(context, wanted.xrcd)),
      send_cq(use_in<CompletionQueue>(context, wanted.send_cq)),
      receive_cq(use_in<CompletionQueue>(context, wanted.recv_cq)),
      srq(use_in<SharedReceiveQueue>(context, wanted.srq)),
      rss_table(use_in<IndirectionTable>(context, wanted.rwq_ind_tbl)) {}

QpResources QueuePairParts::resources(const Context& context) const noexcept {
    return {.pdn = protection ? protection->number() : 0,
            .known_senders = protection ? &protection->known_senders() : nullptr,
            .xrc_domain = xrc_domain ? xrc_domain->identity() : 0,
            .send_completions = send_cq.get(),
            .receive_completions = receive_cq.get(),
            .shared_queue = srq.get(),
            .allocator = protection ? protection->queue_allocator() : nullptr,
            .wqe_format = context.profile().wqe_format(),
            .transport_domain = &context};
}

QueuePair::QueuePair(Context& context, const QueuePairPlan& plan)
    : Object(context, ObjectKind::queue_pair),
      QueuePairParts(context, plan.verbs),
      QpContext(context.registry().core, context.device(), plan, resources(context)),
      idle_cq_(use_in<CompletionQueue>(context, plan.idle_cq)) {
    const ibv_qp_init_attr_ex& wanted = plan.verbs;
    if ((wanted.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0) batch_ = std::make_unique<WorkBatch>(*this, plan);
    if (sends()) vendor_rings = context.profile().place_work_rings(*this, protection->allocator());
    if (rss_table) frame_target_ = std::make_unique<FrameTarget>(*this, rss_table->queues(), wanted.rx_hash_conf);
    if (plan.kind == QpKind::raw && wanted.cap.max_recv_wr != 0) frame_target_ = std::make_unique<FrameTarget>(*this);
    ibv_qp& qp = *verbs();
    qp.context = context.verbs();
    qp.qp_context = wanted.qp_context;
    qp.pd = wanted.pd;
    qp.send_cq = wanted.send_cq != nullptr ? wanted.send_cq : plan.idle_cq;
    qp.recv_cq = wanted.recv_cq != nullptr ? wanted.recv_cq : plan.idle_cq;
    qp.srq = wanted.srq;
    qp.qp_type = wanted.qp_type;
}

QueuePair::QueuePair(Context& context, const ibv_qp_open_attr& wanted) : QueuePair(context, as_creation(wanted)) {
    opens_ = wanted.qp_num;
}

void QueuePair::prepare_to_attach() {
    if (transport() == TransportType::raw) core().host.join_ethernet();
    if (!opens_) return;
    core().wait_until([this] {
        core().host.start();
        return !core().fabric->foreign_record(*opens_).pending;
    });
}

void QueuePair::attach() {
    const Exclusive all(core());
    if (opens_) {
        enter_as_handle(*opens_, core().fabric->foreign_record(*opens_));
        verbs()->state = IBV_QPS_UNKNOWN;
    } else {
        enter(registry().queue_pairs_made + 1,
              protection && protection->has_thread_domain() ? Workers::Need::own : Workers::Need::any);
        ++registry().queue_pairs_made;
    }
    set_handle(verbs()->handle, number());
    // The program sees the number of a DC target only from RTR on.
    if (qp_kind() != QpKind::dc_target) verbs()->qp_num = number();
}

void QueuePair::detach() noexcept {
    const Exclusive all(core());
    leave();
}

std::unique_ptr<Requester> QueuePair::make_requester() { return context().profile().make_requester(*this); }

std::uint64_t QueuePair::bytes_to_lock() const noexcept {
    const ibv_qp_cap& capacity = attributes().cap;
    const std::uint64_t send_entry =
        48 + std::max<std::uint64_t>(capacity.max_send_sge * sizeof(ibv_sge), capacity.max_inline_data);
    const std::uint64_t receive_entry = capacity.max_recv_sge * sizeof(ibv_sge);
    return !device().caps().pins_queues
               ? 0
               : pages_spanned(0, capacity.max_send_wr * round_up<std::uint64_t>(send_entry, 64) +
                                      capacity.max_recv_wr * receive_entry);
}

void QueuePair::after_fork_child() noexcept {
    if (batch_) batch_->after_fork_child();
    groups_.clear();
    stay_with_parent();
}

void QueuePair::attach_to(const ibv_gid& group, std::uint16_t lid) {
    MulticastGroups::check(*this, group, lid);
    core().meet_multicast_peers();
    const Exclusive all(core());
    const auto [entry, is_new] = groups_.emplace(key_of(group), lid);
    try {
        core().groups.attach(*this, group);
    } catch (const std::exception&) {
        if (is_new) groups_.erase(entry);
        throw;
    }
}

void QueuePair::detach_from(const ibv_gid& group, std::uint16_t lid) {
    const Exclusive all(core());
    if (groups_.erase({key_of(group), lid}) == 0)
        refuse(EINVAL,
               "qp {:#x} is not attached to that group with LID {:#x}. Give the GID and LID of ibv_attach_mcast",
               number(), lid);
    const auto other = groups_.lower_bound({key_of(group), 0});
    if (other == groups_.end() || other->first != key_of(group)) core().groups.detach(*this, group);
}

void QueuePair::attach_counter(CompletionCounter& counter, std::uint32_t operations) {
    counter.check_same_context(context());
    if (operations == 0) refuse(EINVAL, "op_mask is 0. Name the operations to count");
    if (operations >> counted_kinds != 0) refuse(EOPNOTSUPP, "op_mask {:#x} has unknown bits", operations);
    const Guard guard(lock_worker(), std::adopt_lock);
    check_not_inherited();
    if (state() > IBV_QPS_INIT)
        refuse(EINVAL, "a counter is attached in RESET or INIT, and the state is {}", name_of(state()));
    if (const std::uint32_t taken = counted_operations() & operations; taken != 0)
        refuse(EBUSY, "the operations {:#x} have a counter already, and each can have only one", taken);
    counters_in_use_.emplace_back(&counter);
    count_with(counter, operations);
}

void QueuePair::reset_stream(std::uint16_t stream) {
    const Guard guard(lock_worker(), std::adopt_lock);
    check_not_inherited();
    worker().catch_up();
    if (options().failed_streams == 0) refuse(EINVAL, "qp {:#x} is not a DC initiator with streams", number());
    if (state() != IBV_QPS_RTS)
        refuse(EINVAL, "a stream can be reset only in RTS, and the state is {}", name_of(state()));
    if (!requester().reset_stream(stream)) refuse(EINVAL, "stream {} of qp {:#x} is not in error", stream, number());
}

// A DC queue pair has no one destination, and takes from the address only what concerns its own port.
Path QueuePair::checked_path(const ibv_ah_attr& address) const {
    if (transport() != TransportType::dc) return device().resolve(address);
    device().check_source(address);
    return path();
}

QueuePair::Transition QueuePair::check_transition(const ibv_qp_attr& wanted, int mask) {
    check_not_inherited();
    worker().catch_up();
    learn_state_from_record();
    const ibv_qp_state from = state();
    const ibv_qp_state to = (mask & IBV_QP_STATE) != 0 ? wanted.qp_state : from;
    mask = checked_mask(device(), qp_kind(), from, to, mask);
    if ((mask & IBV_QP_CUR_STATE) != 0 && wanted.cur_qp_state != from) {
        refuse(EINVAL, "cur_qp_state is {}, and the state is {}", name_of(wanted.cur_qp_state), name_of(from));
    }
    if (from == IBV_QPS_SQD && to != IBV_QPS_ERR && to != IBV_QPS_RESET && requester().draining() &&
        (mask & ~(IBV_QP_STATE | IBV_QP_CUR_STATE)) != 0) {
        refuse(EBUSY, "the send queue is still draining. Wait for IBV_EVENT_SQ_DRAINED");
    }
    ibv_qp_attr merged = attributes();
    merge_attributes(device(), wanted, mask, merged);
    return {to, mask, merged, (mask & IBV_QP_AV) != 0 ? checked_path(merged.ah_attr) : path()};
}

void QueuePair::carry_out(const Transition& transition) noexcept {
    if ((transition.mask & IBV_QP_STATE) != 0) verbs()->state = transition.to;
    if (transition.to == IBV_QPS_RTR) verbs()->qp_num = number();
    change_state(transition.to, transition.attributes, transition.path, transition.mask);
}

void QueuePair::check_has_state() const {
    if (rss_table) refuse(EOPNOTSUPP, "an RSS queue pair has no state. Move its work queues with ibv_modify_wq");
}

void QueuePair::modify(ibv_qp_attr wanted, int mask) {
    check_has_state();
    check_in_any_state(device(), wanted, mask);
    context().profile().adapt_change(*this, wanted, mask);
    if ((mask & IBV_QP_AV) != 0 && !is_addressed(transport()))
        wanted.ah_attr.grh.hop_limit = reach(core(), device(), device().resolve(wanted.ah_attr));
    wanted.qp_access_flags &= ~(only_plain_atomics | counts_requests);
    modify_on_card(wanted, mask);
}

// What may have to wait for a peer, or needs all workers, is done between two checks of the transition.
void QueuePair::modify_on_card(const ibv_qp_attr& wanted, int mask) {
    replay_before_control_call(worker());
    std::unique_lock guard(lock_worker(), std::adopt_lock);
    const Transition checked = check_transition(wanted, mask);
    const bool stops = checked.to == IBV_QPS_ERR || checked.to == IBV_QPS_RESET;
    const bool meets = (checked.mask & IBV_QP_DEST_QPN) != 0 && sends() && checked.path.destination != wire_port;
    if (!stops && !meets) return carry_out(checked);
    guard.unlock();
    if (stops) {
        quiesce();
    } else {
        // Meeting the peer now keeps that off the first message, and lets a want of descriptors be reported.
        const Exclusive all(core());
        core().fabric->meet(worker(), checked.attributes.dest_qp_num);
    }
    guard.lock();
    carry_out(stops ? checked : check_transition(wanted, mask));
}

void QueuePair::query(int mask, ibv_qp_attr& result, ibv_qp_init_attr& creation) {
    check_has_state();
    if (const int lacked = mask & ~(IBV_QP_RATE_LIMIT - 1); lacked != 0)
        refuse(EOPNOTSUPP, "no device can be asked for {}. Name only the attributes that you need", names_in(lacked));
    const Guard guard(lock_worker(), std::adopt_lock);
    check_not_inherited();
    worker().catch_up();
    learn_state_from_record();
    ibv_qp_attr current = attributes();
    current.cur_qp_state = state();
    current.sq_draining = state() == IBV_QPS_SQD && requester().draining() ? 1 : 0;
    if (state() >= IBV_QPS_RTS) current.sq_psn = requester().psn();
    if (state() >= IBV_QPS_RTR && !is_addressed(transport())) current.rq_psn = psn_at(record().position);
    ibv_qp& qp = *verbs();
    ibv_qp_init_attr made{qp.qp_context,    qp.send_cq, qp.recv_cq,           qp.srq,
                          attributes().cap, qp.qp_type, signals_all() ? 1 : 0};
    context().profile().adapt_answer(*this, mask, current, made);
    result = current;
    creation = made;
    if ((mask & IBV_QP_STATE) == 0) return;
    qp.state = state();
    note_state_known();
}

void QueuePair::raise(ibv_event_type event) noexcept { context().raise({this, event}, number()); }

}  // namespace anyverbs::nic
