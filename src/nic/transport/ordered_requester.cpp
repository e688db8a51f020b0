#include "nic/transport/ordered_requester.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "nic/base/assert.hpp"
#include "nic/base/explain.hpp"
#include "nic/transport/describe.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::array completion_opcodes{IBV_WC_SEND,      IBV_WC_RDMA_WRITE, IBV_WC_ATOMIC_WRITE, IBV_WC_RDMA_READ,
                                        IBV_WC_COMP_SWAP, IBV_WC_FETCH_ADD,  IBV_WC_BIND_MW,      IBV_WC_LOCAL_INV,
                                        IBV_WC_DRIVER1,   IBV_WC_DRIVER3,    IBV_WC_SEND,         IBV_WC_SEND};
static_assert(completion_opcodes.size() == static_cast<std::size_t>(Operation::nop) + 1);

// Null if the queue pair has been flushed, reset or destroyed since.
const QpContext* holder_of(const Worker& worker, const Cookie& cookie) noexcept {
    const QpContext* owner = worker.core.queues.find_qp(cookie.qpn);
    return rarely(owner == nullptr || owner->epoch() != cookie.epoch) ? nullptr : owner;
}

std::uint32_t vendor_error_of(const QpContext& owner, Work& work, ibv_wc_status status) noexcept {
    const auto is_unknown = [&](const ibv_sge& entry) {
        return owner.core().keys.record(entry.lkey).open_key() != entry.lkey;
    };
    const bool has_entries =
        status == IBV_WC_LOC_PROT_ERR && !is_local(work.operation) && !work.is_inline && !work.is(Work::wqe);
    return owner.device().caps().vendor_error(
        {status, fetches(work.operation), has_entries && std::ranges::any_of(work.sges(), is_unknown)});
}

Route* address_datagram(const Work& work, const QpContext& owner, Transfer& transfer, ibv_grh& header) noexcept {
    Request& request = transfer.request;
    describe_destination(work, request);
    if ((work.access_key & controlled_qkey) != 0) request.access_key = owner.attributes().qkey;
    if (work.path.global) {
        const std::uint8_t index = work.path.source_gid_index;
        header = make_grh(owner.device().gid(index), owner.device().gid_type(index) == IBV_GID_TYPE_ROCE_V2, work.path,
                          work.length, request.has(Request::with_immediate));
        transfer.local.add(reinterpret_cast<std::byte*>(&header), grh_length);
        request.flags |= Request::with_grh;
        request.total = request.length += grh_length;
    }
    if (work.remote_queue != multicast_qpn) return owner.worker().route_to(owner, work.path, work.remote_queue);
    request.destination = queue_address(port_of(request.source), multicast_qpn);
    request.group = work.path.destination_gid;
    return work.path.multicast ? owner.worker().local->route(owner, work.path, multicast_qpn) : nullptr;
}

}  // namespace

OrderedRequester::OrderedRequester(QpContext& owner)
    : owner_(owner),
      queue_(owner.send_queue()),
      worker_(owner.worker()),
      on_wire_(owner.device().is_on_wire()),
      is_terse_(owner.device().caps().has_connectx_library),
      timer_(worker_.timers, [this] { on_timer(); }) {
    failed_streams_.reserve(owner.options().failed_streams);
}

void OrderedRequester::configure() noexcept {
    const ibv_qp_attr& attributes = owner_.attributes();
    pattern_.transport = owner_.transport();
    pattern_.mtu = owner_.transport() == TransportType::ud ? IBV_MTU_4096 : attributes.path_mtu;
    pattern_.service_level = owner_.path().service_level;
    pattern_.destination = queue_address(owner_.path().destination, attributes.dest_qp_num);
    pattern_.source = queue_address(owner_.device().port(), owner_.number());
    rings_ = owner_.rings();
    if (in_flight_ == 0) route_.reset();
}

void OrderedRequester::run() noexcept {
    run_queue();
    if (rarely(on_wire_)) worker_.wire->flush();
}

bool OrderedRequester::find_memory(const Cookie& cookie, std::uint32_t offset, std::uint32_t length,
                                   IoVector& iov) noexcept {
    Work& work = queue_.at(cookie.index);
    if (!work.is(Work::scattered)) return resolve_work(work, owner_, cookie.offset + offset, length, iov);
    iov.add(queue_.response_of(work), length);
    return true;
}

inline void OrderedRequester::run_queue() noexcept {
    if (!owner_.can_send()) [[unlikely]] {
        flush();
        return;
    }
    if (pause_ != Pause::none || rewinding_ || held_) return;
    ANYVERBS_ASSERT(is_in_order());
    std::uint32_t budget = max_segment;
    while (next_ != queue_.posted() || (rarely(rings_ != nullptr) && rings_->fetch(next_ - done_))) {
        Work& work = queue_.at(next_);
        if (offset_ == 0 && !may_start(work)) return;
        if (budget == 0) {
            worker_.run_later(*this);
            return;
        }
        if (next_ == started_) ++started_;
        if (rarely(worker_.hooks != nullptr) && !is_admitted(work)) return;
        if (route_.get() != nullptr && start_fast(work)) {
            budget -= std::min(budget, work.length);
        } else if (!(queue_.posted() - next_ > 1 && in_flight_ == 0 && finish_batch(budget)) && !step(work, budget)) {
            return;
        }
    }
}

// A read beyond max_rd_atomic may wait in the route instead of here. What follows it starts no sooner than on a card.
inline bool OrderedRequester::may_start(const Work& work) const noexcept {
    if (owner_.state() == IBV_QPS_SQD && next_ == started_) return false;
    if (fetches_in_flight_ == 0) return true;
    if (work.fenced || landing_ || queue_.at(next_ - 1).is(Work::doomed)) return false;
    if (work.operation == Operation::read && route_.get() != nullptr && worker_.hooks == nullptr) return true;
    return fetches_in_flight_ + (fetches(work.operation) ? 1 : 0) <= owner_.attributes().max_rd_atomic;
}

// False if the requester must wait, or has failed.
inline bool OrderedRequester::step(Work& work, std::uint32_t& budget) noexcept {
    if (rarely(!failed_streams_.empty()) && std::ranges::count(failed_streams_, work.stream) != 0)
        return fail_when_oldest(IBV_WC_WR_FLUSH_ERR);
    if (work.status != IBV_WC_SUCCESS) [[unlikely]] {
        return fail_when_oldest(static_cast<ibv_wc_status>(work.status));
    }
    if (is_local(work.operation)) [[unlikely]] {
        return step_local(work, budget);
    }
    if (fetches(work.operation) && owner_.attributes().max_rd_atomic == 0) [[unlikely]] {
        work.status = explained(IBV_WC_LOC_QP_OP_ERR, "qp {:#x}: reads and atomics need {} to be 1 or more",
                                owner_.number(), read_depth_knob.in(owner_.setup));
        return true;
    }

    Transfer transfer(pattern_, *this, owner_.epoch(), next_, in_flight_ == 0);
    Request& request = transfer.request;
    describe_segment(work, offset_, request);
    request.psn = psn_;
    const std::uint32_t offered = request.length;

    ibv_grh header;
    Route* route = find_route(work, transfer, header);
    if (in_flight_ != 0 && route != route_in_flight_) return false;
    route_in_flight_ = route;
    if (!resolve_work(work, owner_, offset_, offered, transfer.local)) [[unlikely]] {
        if (fetches(work.operation)) {
            work.marks |= Work::doomed;
        } else {
            work.status = IBV_WC_LOC_PROT_ERR;
        }
        return true;
    }
    if (fetches(work.operation) && owner_.options().response_scatter != 0) scatter_if_small(work, transfer.local);
    if (rarely(worker_.core.gpu.is_in_use()) && transfer.local.any_indirect() && !can_reach_gpu(work)) return false;

    const bool reachable = route != nullptr && port_of(request.destination) != no_port;
    const SendStatus status = reachable ? transmit(owner_, work, next_, *route, transfer) : SendStatus::unreachable;
    if (status == SendStatus::when_alone || status == SendStatus::when_roomy) return false;
    if (rarely(on_wire_) && status == SendStatus::finished && qpn_of(request.destination) == multicast_qpn)
        worker_.wire->route(owner_, work.path, multicast_qpn)->transmit(transfer);
    if (status == SendStatus::faulted) [[unlikely]] {
        if (GpuCopier::take_lateness()) return wait_for_gpu();
        work.status = explained(IBV_WC_LOC_PROT_ERR, memory_gone_cause, owner_.number());
        return true;
    }
    if (status == SendStatus::unreachable || status == SendStatus::lost) [[unlikely]] {
        if (in_flight_ != 0) return false;
        if (is_reliable(request.transport)) {
            await_timeout();
            return false;
        }
        explain_loss(work, request);
        request.length = request.total - request.offset;  // Lost on the way, as far as the sender can know.
    }

    budget -= std::min(budget, request.length);
    if (status == SendStatus::in_flight) ++in_flight_;
    if (!request.is_last()) {
        offset_ += request.length;
        return true;
    }
    pass(request);
    if (status != SendStatus::in_flight) {
        complete();
    } else if (fetches(work.operation)) {
        ++fetches_in_flight_;
    }
    return true;
}

inline bool OrderedRequester::is_admitted(Work& work) noexcept {
    if (done_ != next_ && queue_.at(done_).is(Work::partial)) return false;  // The rest of that write comes first.
    return offset_ != 0 || worker_.hooks->admits(owner_, work, next_, *this, done_ == next_ && in_flight_ == 0);
}

bool OrderedRequester::step_local(Work& work, std::uint32_t& budget) noexcept {
    if (done_ != next_) return false;
    if (work.operation == Operation::copy) {
        const std::uint32_t length = std::min(work.length - offset_, max_segment);
        const bool uses_gpu = worker_.core.gpu.is_in_use();
        if (uses_gpu && !can_reach_gpu(work)) return false;
        if (!owner_.wqe_format().copy(work, owner_, offset_, length))
            return GpuCopier::take_lateness() ? wait_for_gpu() : fail_when_oldest(IBV_WC_LOC_PROT_ERR);
        budget -= std::min(budget, length);
        worker_.bytes_copied += length;
        if ((offset_ += length) != work.length) return true;
        offset_ = 0;
        if (uses_gpu) {
            ++next_;
            ++fetches_in_flight_;
            return finish_when_landed();
        }
    } else if (work.operation == Operation::wait) {
        const auto& queues = worker_.core.queues.exported_cqs;
        const auto awaited = queues.find(work.remote_queue);
        if (awaited == queues.end()) {
            return fail_when_oldest(explained(IBV_WC_LOC_QP_OP_ERR,
                                              "qp {:#x}: a WAIT is for cq {:#x}, and no ring has that number",
                                              owner_.number(), work.remote_queue));
        }
        if (!awaited->second->has_reached(work.immediate, *this)) return false;
    } else if (work.operation != Operation::nop) {
        const Exclusive all(worker_.core, std::try_to_lock);
        if (!all) {
            worker_.run_later(*this);
            return false;
        }
        if (!change_keys(work)) return fail_when_oldest(IBV_WC_MW_BIND_ERR);
    }
    ++next_;
    complete();
    return true;
}

bool OrderedRequester::change_keys(Work& work) noexcept {
    const KeyTable& keys = worker_.core.keys;
    if (work.operation == Operation::configure_key) return owner_.wqe_format().configure_key(work, owner_);
    return work.operation == Operation::bind_window ? keys.bind(work.binding, owner_.pdn(), owner_.number())
                                                    : keys.invalidate(work.immediate, owner_.pdn(), owner_.number());
}

void OrderedRequester::scatter_if_small(Work& work, IoVector& destination) const noexcept {
    if (!work.signalled || work.is(Work::doomed) || work.length - 1 >= owner_.options().response_scatter ||
        !HeldPayload::can_deliver_to(destination))
        return;
    work.marks |= Work::scattered;
    destination.clear();
    destination.add(queue_.response_of(work), work.length);
}

void OrderedRequester::hold_response(Work& work, Origin& origin) const noexcept {
    IoVector destination;
    if (!resolve_work(work, owner_, 0, work.length, destination) || !HeldPayload::can_deliver_to(destination)) return;
    HeldPayload& payload = owner_.send_completions().next_payload();
    payload.hold(queue_.response_of(work), work.length, destination);
    if (!work.is(Work::wqe)) payload.check_against(work.sges(), destination);
    origin.held = static_cast<std::uint8_t>(work.length);
}

// Also fills in what the request says of its destination. A datagram's routing header is made in `header`.
inline Route* OrderedRequester::find_route(const Work& work, Transfer& transfer, ibv_grh& header) noexcept {
    Request& request = transfer.request;
    if (is_point_to_point(request.transport)) return route_.get() != nullptr ? route_.get() : route_to_peer();
    if (request.transport == TransportType::ud) return address_datagram(work, owner_, transfer, header);
    if (request.transport == TransportType::raw) return worker_.frames.get();
    if (request.transport == TransportType::dc) {
        describe_destination(work, request);
        if (in_flight_ != 0) request.flags |= Request::chained;
        if (work.operation == Operation::send) request.attempt = owner_.record().dc_attempt;
        return worker_.route_to(owner_, work.path, work.remote_queue);
    }
    request.srq_number = work.remote_queue;
    Route* route =
        owner_.path().destination != wire_port ? worker_.route_to(owner_, owner_.path(), work.remote_queue) : nullptr;
    // If nobody has that queue, the target queue pair is the one to say so.
    return route != nullptr ? route : route_to_peer();
}

Route* OrderedRequester::route_to_peer() noexcept {
    const std::uint32_t qpn = qpn_of(pattern_.destination);
    Route* route = worker_.route_to(owner_, owner_.path(), qpn);
    const bool is_local_rc =
        pattern_.transport == TransportType::rc && owner_.path().destination < wire_port && rings_ == nullptr;
    if (LocalRoute* known = is_local_rc ? worker_.local->known_route_to(qpn) : nullptr;
        known != nullptr && known == route && (in_flight_ == 0 || route == route_in_flight_)) {
        route_.keep(*known);
        qpn_ = owner_.number();
        epoch_ = owner_.epoch();
    }
    return route;
}

[[gnu::always_inline]] inline void OrderedRequester::on_sends_accepted(const Cookie& first,
                                                                       std::uint32_t count) noexcept {
    ANYVERBS_ASSERT(in_flight_ >= count);
    if (Hooks* hooks = worker_.hooks; rarely(hooks != nullptr)) {
        if (hooks->sees_each_verdict()) return settle_one_by_one(first, count);
        hooks->on_verdict(owner_, queue_.at(first.index), first.index, first, {}, nullptr);
    }
    in_flight_ -= count;
    if (rarely(rewinding_)) {
        rewinding_ = in_flight_ != 0;
    } else {
        // A completion that overruns its queue flushes the rest.
        while (count != 0 && owner_.epoch() == first.epoch) {
            if (count > 1) count -= complete_unsignalled(count - 1);
            complete();
            --count;
        }
    }
    resume();
}

void Requester::settle(const Worker& worker, const Cookie& cookie, Verdict verdict,
                       const std::byte* response) noexcept {
    if (const QpContext* owner = holder_of(worker, cookie)) owner->requester().on_verdict(cookie, verdict, response);
}

void Requester::settle_sends(const Worker& worker, const Cookie& first, std::uint32_t count) noexcept {
    if (const QpContext* owner = holder_of(worker, first))
        static_cast<OrderedRequester&>(owner->requester()).on_sends_accepted(first, count);
}

bool OrderedRequester::report_error(Work& work, ibv_wc_status status) noexcept { return report(work, status); }

void OrderedRequester::settle_one_by_one(Cookie cookie, std::uint32_t count) noexcept {
    for (; count != 0 && owner_.epoch() == cookie.epoch; --count, ++cookie.index) {
        Request sent = pattern_;
        sent.psn = cookie.psn;
        sent.total = cookie.length = queue_.at(cookie.index).length;
        on_verdict(cookie, {}, nullptr);
        cookie.psn = sent.next_psn();
    }
}

inline void OrderedRequester::resume() noexcept {
    if ((next_ != queue_.posted() || rarely(rings_ != nullptr)) && !linked()) worker_.runnable.push_back(*this);
}

void OrderedRequester::on_verdict(const Cookie& cookie, Verdict verdict, const std::byte* response) noexcept {
    ANYVERBS_ASSERT(in_flight_ != 0);
    --in_flight_;
    if (rarely(worker_.hooks != nullptr))
        worker_.hooks->on_verdict(owner_, queue_.at(cookie.index), cookie.index, cookie, verdict, response);
    if (rewinding_) [[unlikely]] {
        rewinding_ = in_flight_ != 0;
    } else if (!verdict.is_ack() && is_reliable(pattern_.transport)) [[unlikely]] {
        on_nak(cookie, verdict);
    } else {
        Work& work = queue_.at(cookie.index);
        const bool last = cookie.offset + cookie.length == work.length;
        if (fetches(work.operation)) {
            if (!place_response(work, cookie, response)) return fail(IBV_WC_LOC_PROT_ERR);
            if (last && rarely(landing_ == cookie.index)) return finish_when_landed() ? resume() : void();
            if (last) --fetches_in_flight_;
        }
        if (last) complete();
    }
    resume();
}

bool OrderedRequester::place_response(Work& work, const Cookie& cookie, const std::byte* response) const noexcept {
    if (!work.is(Work::scattered)) return place_fetched(work, owner_, cookie, response);
    if (response != nullptr) std::memcpy(queue_.response_of(work), response, cookie.length);
    return true;
}

void OrderedRequester::complete() noexcept {
    Work& work = queue_.at(done_);
    retries_used_ = rnr_retries_used_ = 0;
    if (rarely(work.is(Work::partial) || work.is(Work::doomed))) {
        next_ = done_;
        if (work.is(Work::doomed)) return fail(IBV_WC_LOC_PROT_ERR);
        return worker_.hooks->on_part_done(owner_, work, done_);
    }
    ++done_;
    unreported_ += work.is(Work::from_ring) ? 0 : 1;
    count_request(owner_, work);
    if (work.signalled && !report(work, IBV_WC_SUCCESS)) [[unlikely]] {
        owner_.fail(IBV_EVENT_QP_FATAL);
    } else if (owner_.state() == IBV_QPS_SQD) [[unlikely]] {
        owner_.announce_if_drained();
    }
}

// As complete(), for as many sends, up to `most`, as leave no trace but a count. Another complete() must follow.
inline std::uint32_t OrderedRequester::complete_unsignalled(std::uint32_t most) noexcept {
    std::uint32_t count = 0;
    std::uint64_t bytes = 0;
    settings::Flow& pushed = owner_.port_counts().pushed;
    for (; count != most; ++count) {
        const Work& work = queue_.at(done_ + count);
        if (work.signalled || work.marks != 0 || work.operation >= Operation::read) break;
        bytes += work.length;
        pushed.add_packets(work.length, owner_.attributes().path_mtu);
    }
    done_ += count;
    unreported_ += count;
    owner_.traffic().requests += count;
    owner_.traffic().request_bytes += bytes;
    pushed.messages += count;
    pushed.bytes += bytes;
    return count;
}

inline bool OrderedRequester::report(Work& work, ibv_wc_status status) noexcept {
    if (status != IBV_WC_SUCCESS && !work.is(Work::from_ring)) ++unreported_;
    if (rarely(work.is(Work::scattered))) owner_.send_completions().finish_purges();  // Not in the middle of push().
    const auto fill = [&](ibv_wc& wc, Origin& origin) {
        wc.wr_id = work.wr_id;
        wc.status = status;
        wc.opcode = completion_opcodes[static_cast<std::size_t>(work.operation)];
        wc.byte_len = is_terse_ && !fetches(work.operation) ? 0 : work.length;
        wc.qp_num = owner_.number();
        if (is_terse_) wc.wc_flags = work.flags & Request::with_immediate;
        if (status != IBV_WC_SUCCESS) wc.vendor_err = vendor_error_of(owner_, work, status);
        if (!rarely(work.marks != 0 || owner_.send_completions().is_exported())) return;
        if (work.is(Work::wqe) && work.is(Work::from_ring)) wc.wr_id = 0;  // The library has noted none.
        if (work.is(Work::headed) && Offloads::in(work.immediate).is_tso()) wc.opcode = IBV_WC_TSO;
        if (work.is(Work::raw)) wc.opcode = IBV_WC_DRIVER2;
        if (work.is(Work::scattered) && status == IBV_WC_SUCCESS) hold_response(work, origin);
        origin.ring_index = work.ring_index;
        if (owner_.send_completions().is_exported()) origin.ring_opcode = owner_.wqe_format().opcode_of(work);
    };
    return owner_.send_completions().push(queue_.released(), std::exchange(unreported_, 0), false, fill);
}

}  // namespace anyverbs::nic
