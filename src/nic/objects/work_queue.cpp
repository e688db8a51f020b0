#include "nic/objects/work_queue.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>
#include <utility>

#include "nic/base/misuse.hpp"
#include "nic/objects/qp_plan.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::array state_names{"RESET", "RDY", "ERR"};
constexpr std::uint64_t flush_pause_ns = 10'000'000;

std::uint32_t flags_of(const ibv_wq_init_attr& wanted) noexcept {
    return (wanted.comp_mask & IBV_WQ_INIT_ATTR_FLAGS) != 0 ? wanted.create_flags : 0;
}

const ibv_wq_init_attr& checked(const Device& device, const ibv_wq_init_attr& wanted) {
    device.require_raw_packets();
    if (wanted.comp_mask >= IBV_WQ_INIT_ATTR_RESERVED)
        refuse(EINVAL, "comp_mask {:#x} has unknown bits", wanted.comp_mask);
    if (wanted.wq_type != IBV_WQT_RQ) refuse(EINVAL, "the only wq_type is IBV_WQT_RQ");
    if (wanted.pd == nullptr) refuse_null("pd");
    if (wanted.cq == nullptr) refuse_null("cq");
    if (wanted.max_wr == 0) refuse(EINVAL, "max_wr is 0, and must be 1 to {}", device.caps().max_wr);
    check_limit("max_wr", wanted.max_wr, device.caps().max_wr);
    check_limit("max_sge", wanted.max_sge, device.caps().max_recv_sge);
    if (flags_of(wanted) >= IBV_WQ_FLAGS_RESERVED)
        refuse(EOPNOTSUPP, "create_flags {:#x} have unknown bits", wanted.create_flags);
    if ((flags_of(wanted) & IBV_WQ_FLAGS_DELAY_DROP) != 0)
        refuse(EOPNOTSUPP, "IBV_WQ_FLAGS_DELAY_DROP is not supported");
    return wanted;
}

// A vendor's ring, and each entry of it, has a power of two of places, and at least four in all. In a multi-packet
// entry the first place is a header.
ibv_srq_attr granted(const Caps& caps, const ibv_wq_init_attr& wanted, bool has_strides) {
    const std::uint32_t entries = std::max(wanted.max_sge, 1U);
    if (!caps.has_vendor_rings) return {wanted.max_wr, entries};
    const std::uint32_t header = has_strides ? 1 : 0;
    check_limit("max_sge", entries, caps.max_recv_sge - header);
    const std::uint32_t places = std::bit_ceil(entries + header);
    return {std::max(std::bit_ceil(wanted.max_wr), 4 / places), places - header};
}

FrameQueue::Options options_of(const Caps& caps, std::uint32_t flags, std::optional<Strides> strides) noexcept {
    // ConnectX's library looks at the checksums only in the completions of a queue pair.
    return {(flags & IBV_WQ_FLAGS_CVLAN_STRIPPING) != 0, (flags & IBV_WQ_FLAGS_SCATTER_FCS) != 0,
            !caps.has_connectx_library, strides};
}

}  // namespace

WorkQueueParts::WorkQueueParts(Context& context, const ibv_wq_init_attr& wanted, bool has_strides)
    : protection(use_in<ProtectionDomain>(context, checked(context.device(), wanted).pd)),
      completions(use_in<CompletionQueue>(context, wanted.cq)),
      queue(context.device().caps(), protection->number(), nullptr, QueueMemory::Purpose::queue_pair,
            granted(context.device().caps(), wanted, has_strides).max_wr,
            granted(context.device().caps(), wanted, has_strides).max_sge) {}

WorkQueue::WorkQueue(Context& context, const ibv_wq_init_attr& wanted, std::optional<Strides> strides)
    : Object(context, ObjectKind::work_queue),
      WorkQueueParts(context, wanted, strides.has_value()),
      WorkerUser(context.registry().core),
      FrameQueue(queue, *completions, held, options_of(device().caps(), flags_of(wanted), strides)) {
    handle.context = context.verbs();
    handle.wq_context = wanted.wq_context;
    handle.pd = wanted.pd;
    handle.cq = wanted.cq;
}

void WorkQueue::attach() {
    const Exclusive all(core());
    core().host.start();
    core().workers.place({completions.get(), this}, Workers::Need::first);
    try {
        number_ = registry().take_number(*this);
    } catch (const std::exception&) {
        core().workers.release(*this);
        throw;
    }
    flush_timer_.emplace(worker().timers, [this] {
        if (state_ == IBV_WQS_ERR) flush();
    });
    set_handle(handle.handle, handle.wq_num = number_);
}

void WorkQueue::detach() noexcept {
    const Exclusive all(core());
    flush_timer_.reset();
    empty();
    registry().release_number(number_);
    core().workers.release(*this);
}

std::uint64_t WorkQueue::bytes_to_lock() const noexcept {
    return pages_spanned(0, std::uint64_t{queue.depth()} * queue.max_sge() * sizeof(ibv_sge));
}

int WorkQueue::post(ibv_recv_wr* chain, ibv_recv_wr** refused) noexcept {
    Worker& own = lock_worker();
    const Guard guard(own, std::adopt_lock);
    if (rarely(state_ == IBV_WQS_RESET || options.strides)) {
        *refused = chain;
        return misused(EINVAL, "wq {:#x}: receive refused: {}", number_,
                       options.strides
                           ? "ConnectX's library cannot post to a multi-packet queue. Write to the ring "
                             "that mlx5dv_init_obj gives"
                           : "the state is RESET, where ConnectX would lose it. Move the queue to RDY first");
    }
    own.judge_frames(queue);
    ibv_recv_wr* left_over =
        rarely(own.hooks != nullptr) ? own.hooks->post_receives(queue, chain, 0) : queue.post(chain);
    if (rarely(state_ == IBV_WQS_ERR)) flush();
    if (left_over == nullptr) return 0;
    *refused = left_over;
    return queue.refuse(*left_over, "wq", number_);
}

void WorkQueue::modify(const ibv_wq_attr& wanted) {
    const auto has = [&](std::uint32_t bit) { return (wanted.attr_mask & bit) != 0; };
    if (wanted.attr_mask == 0 || wanted.attr_mask >= IBV_WQ_ATTR_RESERVED)
        refuse(EINVAL, "attr_mask is {:#x}. Name IBV_WQ_ATTR_STATE or IBV_WQ_ATTR_FLAGS", wanted.attr_mask);
    const std::uint32_t changed = has(IBV_WQ_ATTR_FLAGS) ? wanted.flags_mask : 0;
    if ((changed & ~std::uint32_t{IBV_WQ_FLAGS_CVLAN_STRIPPING}) != 0)
        refuse(EOPNOTSUPP, "flags_mask is {:#x}, and only IBV_WQ_FLAGS_CVLAN_STRIPPING can be changed", changed);
    if (has(IBV_WQ_ATTR_STATE) && wanted.wq_state > IBV_WQS_ERR)
        refuse(EINVAL, "wq_state is {}, and must be IBV_WQS_RESET, _RDY or _ERR", static_cast<int>(wanted.wq_state));

    const Guard guard(lock_worker(), std::adopt_lock);
    worker().catch_up();
    const ibv_wq_state to = has(IBV_WQ_ATTR_STATE) ? wanted.wq_state : state_;
    if (has(IBV_WQ_ATTR_CURR_STATE) && wanted.curr_wq_state != state_)
        refuse(EINVAL, "curr_wq_state is {}, and the state is {}", static_cast<int>(wanted.curr_wq_state),
               state_names[state_]);
    if ((state_ == IBV_WQS_RESET && to == IBV_WQS_ERR) || (state_ == IBV_WQS_ERR && to == IBV_WQS_RDY))
        refuse(EINVAL, "a work queue has no transition from {} to {}. It goes from RESET to RDY, to ERR and to RESET",
               state_names[state_], state_names[to]);
    if (changed != 0) options.strips_vlan = (wanted.flags & changed) != 0;
    if (to == IBV_WQS_RESET || state_ == IBV_WQS_RESET) empty();
    handle.state = state_ = to;
    if (to == IBV_WQS_ERR) flush();
}

void WorkQueue::fail(bool has_overrun) noexcept {
    if (state_ != IBV_WQS_RDY) return;
    state_ = IBV_WQS_ERR;
    if (has_overrun) context().raise({this, IBV_EVENT_WQ_FATAL}, number_);
    flush();
}

void WorkQueue::flush() noexcept {
    if (Hooks* hooks = worker().hooks) hooks->on_flushed(queue);
    // Bounded, because the program may be refilling an exported ring.
    for (std::uint32_t left = queue.depth() + 1; left != 0; --left) {
        const std::uint32_t index = held != no_receive ? std::exchange(held, no_receive) : queue.take();
        if (index == no_receive) break;
        queue.fail(index, *completions, IBV_WC_WR_FLUSH_ERR, number_);
    }
    // No doorbell announces a receive that the program writes to the ring.
    if (queue.has_ring()) flush_timer_->start(flush_pause_ns);
}

void WorkQueue::empty() noexcept {
    completions->purge([this](const Completion& entry) { return queue.owns(entry); });
    if (Hooks* hooks = worker().hooks) hooks->on_flushed(queue);
    held = no_receive;
    queue.clear();
    if (queue.has_ring()) queue.list().ring->start_after(0);
}

IndirectionTable::IndirectionTable(Context& context, const ibv_rwq_ind_table_init_attr& wanted)
    : Object(context, ObjectKind::indirection_table) {
    device().require_raw_packets();
    if (wanted.comp_mask != 0) refuse(EINVAL, "comp_mask is {:#x}, and must be 0", wanted.comp_mask);
    check_limit("log_ind_tbl_size", wanted.log_ind_tbl_size, std::countr_zero(largest_rss_table));
    if (wanted.ind_tbl == nullptr) refuse_null("ind_tbl");
    for (ibv_wq* entry : std::span(wanted.ind_tbl, std::size_t{1} << wanted.log_ind_tbl_size)) {
        if (entry == nullptr) refuse_null("an entry of ind_tbl");
        queues_.push_back(uses_.emplace_back(use_in<WorkQueue>(context, entry)).get());
    }
    handle.context = context.verbs();
}

void IndirectionTable::attach() {
    number_ = registry().take_number(*this);
    handle.ind_tbl_handle = handle.ind_tbl_num = static_cast<int>(number_);
}

void IndirectionTable::detach() noexcept { registry().release_number(number_); }

}  // namespace anyverbs::nic
