#include "nic/transport/responder.hpp"

#include <array>
#include <cstring>
#include <mutex>

#include "nic/base/assert.hpp"
#include "nic/transport/arrival.hpp"
#include "nic/transport/diagnosis.hpp"

namespace anyverbs::nic {
namespace {

bool apply_to(const IoVector& memory, const Request& atomic, std::byte* before) noexcept {
    std::byte* address = memory.begin()->address;
    if (address != nullptr && survives<apply_atomic>(&atomic, address, before)) return true;
    // The program has protected the word. Other processes may be changing a shared one.
    if (const std::byte* place = memory.locate()) {
        if (const Alias alias(address_of(place), true); alias.get() != nullptr)
            return survives<apply_atomic>(&atomic, alias.get(), before);
    }
    // A private one, and one in a GPU, is read and written apart.
    static std::mutex one_at_a_time;
    const std::lock_guard guard(one_at_a_time);
    alignas(std::uint64_t) std::array<std::byte, sizeof(std::uint64_t)> word{};
    if (!memory.gather(word.data(), atomic.total)) return false;
    apply_atomic(&atomic, word.data(), before);
    return memory.scatter(word.data(), atomic.total);
}

ibv_event_type event_for(Syndrome syndrome) noexcept {
    return syndrome == Syndrome::nak_remote_access ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR;
}

bool is_aligned_word(const IoVector& memory, const Request& atomic) noexcept {
    const std::optional<std::uint64_t> address = memory.first_address();
    return address && is_aligned(*address, atomic);
}

}  // namespace

Verdict Responder::serve(Worker& worker, const Request& request, std::byte* bytes) noexcept {
    if (qpn_of(request.destination) == multicast_qpn) [[unlikely]] {
        if (request.transport != TransportType::ud) return {Syndrome::dropped};
        serve_group(worker, request, bytes);
        return {};
    }
    return Responder(worker, request).serve(bytes);
}

Verdict Responder::serve(std::byte* bytes) noexcept {
    if (const Verdict verdict = admit(); !verdict.is_ack()) return verdict;
    return copy_and_commit(bytes);
}

inline bool Responder::move(std::byte* bytes) const noexcept {
    return !fetches(request_.operation)            ? memory_.scatter(bytes, request_.length)
           : request_.operation == Operation::read ? memory_.gather(bytes, request_.length)
                                                   : apply_to(memory_, request_, bytes);
}

Verdict Responder::copy_and_commit(std::byte* bytes) noexcept {
    if (hold_in_completion(bytes)) return commit();
    if (rarely(worker_.core.gpu.is_in_use()) && memory_.any_indirect()) return copy_through_gpu(bytes);
    return move(bytes) ? commit() : memory_gone();
}

// Nothing may tell of a request before its bytes are in the GPU. A send can simply be placed again.
Verdict Responder::copy_through_gpu(std::byte* bytes) noexcept {
    Core& core = worker_.core;
    const Operation operation = request_.operation;
    const bool must_happen_once =
        is_reliable(request_.transport) && operation != Operation::send && operation != Operation::read;
    const std::size_t fetched_length = is_atomic(operation) ? request_.total : 0;
    const Unlanded::Arrival arrival{request_, bytes, target_ != nullptr ? target_->epoch() : 0};
    std::optional<Unlanded::Effect> effect = must_happen_once ? core.unlanded.take(arrival) : std::nullopt;
    if (!effect) {
        if (core.gpu.is_late()) return {Syndrome::busy};
        if (request_.offset == 0) core.gpu.begin_message(request_.total);
        if (!move(bytes)) return GpuCopier::take_lateness() ? Verdict{Syndrome::busy} : memory_gone();
        const bool has_more_there =
            operation == Operation::write && !request_.is_last() && core.keys.foreign_of(request_.key) != nullptr;
        if (operation == Operation::read || has_more_there) return commit();
        effect = {core.gpu.newest(), 0};
        std::memcpy(&effect->fetched, bytes, fetched_length);
    }
    if (!core.gpu.await(effect->ticket))
        return !must_happen_once || core.unlanded.keep(arrival, *effect) ? Verdict{Syndrome::busy} : memory_gone();
    if (fetched_length != 0) std::memcpy(bytes, &effect->fetched, fetched_length);
    return memory_.any_lost() ? memory_gone() : commit();
}

void Responder::serve_group(Worker& worker, const Request& request, std::byte* bytes) noexcept {
    const auto* members = worker.core.groups.members(request.group);
    if (members == nullptr) return;
    Request copy = request;
    for (const QpContext* member : *members) {
        const PortId port = member->device().port();
        copy.destination = queue_address(port, member->number());
        const PortId source = port_of(request.source);
        const PortId entrance = port_of(request.destination);
        const bool has_other_interface = worker.core.settings.net.size() > 1 && port != entrance;
        const bool same_link = layer_of(port) == layer_of(entrance) &&
                               (source != wire_port || (member->device().is_on_wire() && !has_other_interface));
        if (same_link && !(copy.destination == request.source && member->blocks_own_multicast()))
            serve(worker, copy, bytes);
    }
}

bool Responder::needs_all_workers(const Worker& worker, const Request& request) noexcept {
    if (request.has(Request::with_invalidate)) return true;
    const QpContext* target = worker.core.queues.find_qp(qpn_of(request.destination));
    const bool is_for_first = request.transport == TransportType::xrc || qpn_of(request.destination) == multicast_qpn;
    if (is_for_first && !worker.shares_lock_with(worker.core.workers.first())) return true;
    return target != nullptr && !worker.shares_lock_with(target->worker());
}

void Responder::replay(Worker& worker, const ProxyEntry& entry) noexcept {
    const std::uint32_t qpn = qpn_of(entry.request.destination);
    const QpContext* target = worker.core.queues.find_qp(qpn);
    if (target != nullptr && target->state() == IBV_QPS_ERR) return;  // An earlier entry has overrun its queue.
    if (entry.establishes) {
        worker.core.queues.qp_record(qpn).established = true;
        QpContext::raise_on_handles(worker.core, qpn, IBV_EVENT_COMM_EST);
    }
    Responder responder(worker, entry.request);
    responder.by_proxy_ = entry.placed;
    responder.claimed_ = entry.claimed;
    if (responder.admit().is_ack() && entry.placed) responder.commit();
}

std::optional<std::uint32_t> Responder::domain_of_repeat(const Core& core, const ResponderRecord& record,
                                                         const Request& read) noexcept {
    Request in_sequence = read;
    in_sequence.offset = static_cast<std::uint32_t>(record.position);
    in_sequence.total = 0;
    if (check_request(record, in_sequence) != RequestFault::none) return std::nullopt;
    std::uint32_t pdn = record.pdn;
    if (read.transport == TransportType::xrc) {
        const SharedQueueRecord& queue = core.queues.srq_record(read.srq_number);
        if (check_request(record, queue, read) != RequestFault::none) return std::nullopt;
        pdn = queue.pdn;
    }
    const bool allowed =
        read.total == 0 || check_key(core.keys.record(read.key), remote_use(read, pdn)) == KeyFault::none;
    return allowed ? std::optional(pdn) : std::nullopt;
}

void Responder::fail_connection(const Core& core, std::uint32_t qpn, Syndrome syndrome) noexcept {
    if (const auto record = core.fabric->foreign_record(qpn).record)
        QpContext::fail_handles(core, *record, qpn, event_for(syndrome));
}

Verdict Responder::admit() noexcept {
    if (const Verdict verdict = find_target(); !verdict.is_ack()) return verdict;
    if (!record_->established.load(std::memory_order_relaxed)) [[unlikely]] {
        record_->established = true;
        QpContext::raise_on_handles(worker_.core, qpn(), IBV_EVENT_COMM_EST);
    }
    // A one-sided request for no bytes needs no key.
    if (request_.operation != Operation::send && request_.total != 0 && !by_proxy_) {
        if (rarely(worker_.hooks != nullptr)) worker_.hooks->on_remote_use(request_);
        const KeyUse use = remote_use(request_, pdn_);
        if (!worker_.core.keys.resolve(use, request_.offset, request_.length, memory_, qpn()))
            return reject_key(worker_.core.keys.diagnose(use));
        if (is_atomic(request_.operation) && !is_aligned_word(memory_, request_))
            return reject(RequestFault::misaligned);
    }
    if (rarely(request_.has(Request::unsolicited)) && !is_unsolicited()) return {Syndrome::feature_mismatch};
    return request_.needs_receive() && !is_unsolicited() ? admit_receive() : Verdict{};
}

inline bool Responder::is_unsolicited() const noexcept { return nic::is_unsolicited(*record_, request_); }

inline bool Responder::hold_in_completion(const std::byte* bytes) noexcept {
    payload_held_ = request_.operation == Operation::send && target_ != nullptr &&
                    fits_completion(request_, *target_) && HeldPayload::can_deliver_to(memory_);
    if (!payload_held_) return false;
    completions_->next_payload().hold(bytes, request_.total, memory_);
    completions_->next_payload().check_against(receives_->at(*held_).sges(), memory_);
    return true;
}

Verdict Responder::memory_gone() noexcept {
    explain(memory_gone_cause, qpn());
    return request_.operation == Operation::send
               ? fail_receive(IBV_WC_LOC_PROT_ERR, receive_is_unusable)
               : reject(nak(request_, Syndrome::nak_remote_access, cause_code(KeyFault::gone)));
}

inline Verdict Responder::find_target() noexcept {
    if (request_.transport == TransportType::xrc) return find_xrc_target();
    QpContext* target = worker_.core.queues.find_qp(qpn());
    if (target == nullptr) [[unlikely]] {
        return reject(RequestFault::closed);
    }
    record_ = &target->record();
    if (!by_proxy_) {
        if (worker_.shares_lock_with(target->worker()) || target->worker().is_held_by_caller())
            alone_.emplace(target->worker());
        if (const RequestFault fault = check_request(*record_, request_); fault != RequestFault::none)
            return reject(fault);
    }
    ANYVERBS_ASSERT(target->worker().is_held_by_caller());
    shared_queue_ = target->shared_queue();
    receives_ = &target->receives();
    completions_ = &target->receive_completions();
    pdn_ = record_->pdn;
    target_ = target;
    if (rarely(held_ != nullptr)) return {};
    held_ = &target->held_receive();
    held_by_initiator_ = request_.transport == TransportType::dc && request_.operation == Operation::send &&
                         request_.total > max_fast_length;
    return held_by_initiator_ ? find_receive_of_initiator() : Verdict{};
}

// Long messages of several initiators may be under way at once.
Verdict Responder::find_receive_of_initiator() noexcept {
    try {
        held_ = &shared_queue_->held_through(qpn_of(request_.source), request_.attempt);
    } catch (const std::bad_alloc&) {
        return {Syndrome::dropped};
    }
    if (request_.offset == 0 || *held_ != no_receive) return {};
    shared_queue_->release_held(qpn_of(request_.source));
    return {Syndrome::dropped};
}

Verdict Responder::find_xrc_target() noexcept {
    Core& core = worker_.core;
    if (!by_proxy_) alone_.emplace(core.workers.first());
    auto [record, pending] = core.fabric->foreign_record(qpn());
    if (!record) return pending ? Verdict{Syndrome::busy} : reject(RequestFault::closed);
    record_ = record.get();
    if (!core.queues.owns(qpn())) foreign_ = std::move(record);
    RequestFault fault = by_proxy_ ? RequestFault::none : check_request(*record_, request_);
    if (fault != RequestFault::none) return reject(fault);
    shared_queue_ = core.queues.find_srq(request_.srq_number);
    fault = shared_queue_ == nullptr ? RequestFault::other_xrc_domain
                                     : check_request(*record_, core.queues.srq_record(request_.srq_number), request_);
    if (fault != RequestFault::none) return reject(fault);
    receives_ = &shared_queue_->receives();
    completions_ = shared_queue_->completions();
    pdn_ = shared_queue_->pdn();
    record_->last_shared_queue.store(request_.srq_number, std::memory_order_relaxed);
    try {
        held_ = &shared_queue_->held_through(qpn());
    } catch (const std::bad_alloc&) {
        return {Syndrome::dropped};
    }
    return {};
}

inline Verdict Responder::admit_receive() noexcept {
    if (*held_ == no_receive || rarely(claimed_ != no_receive)) {
        if (claimed_ == no_receive) {
            *held_ = receives_->take();
        } else {
            receives_->take(claimed_);
            if (const std::uint32_t abandoned = std::exchange(*held_, claimed_); abandoned != no_receive)
                receives_->put_back(abandoned);
        }
        if (*held_ == no_receive) return find_no_receive();
        if (shared_queue_ != nullptr) shared_queue_->check_limit();
        if (Hooks* hooks = worker_.hooks; rarely(hooks != nullptr)) {
            const Device& device = target_ != nullptr ? target_->device() : shared_queue_->device();
            const ibv_wc_status status = hooks->on_receive(device, target_, *receives_, *held_, request_);
            if (status != IBV_WC_SUCCESS) return fail_receive(status, receive_is_unusable);
        }
    }
    if (request_.operation != Operation::send || by_proxy_) return {};

    Receive& receive = receives_->at(*held_);
    if (!match_receive(request_, receive.sges())) [[unlikely]] {
        explain("qp {:#x}: a message of {} bytes{} from qp {:#x} does not fit its receive of {}. Post longer receives",
                qpn(), request_.total + header_room(request_),
                request_.transport == TransportType::ud ? ", with 40 for the GRH," : "", qpn_of(request_.source),
                length_of(receive.sges()));
        return fail_receive(IBV_WC_LOC_LEN_ERR, receive_is_too_short);
    }
    if (!worker_.core.keys.resolve(receive.sges(), receives_->list().pdn, IBV_ACCESS_LOCAL_WRITE,
                                   request_.offset + header_room(request_), request_.length, memory_, qpn()))
        [[unlikely]] {
        return fail_receive(IBV_WC_LOC_PROT_ERR, receive_is_unusable);
    }
    return {};
}

Verdict Responder::find_no_receive() noexcept {
    if (request_.transport == TransportType::xrc || request_.transport == TransportType::dc)
        shared_queue_->reclaim_abandoned();
    if (!is_reliable(request_.transport)) target_->note_no_receive(qpn_of(request_.source));
    return {Syndrome::rnr_nak, {record_->rnr_timer}};
}

Verdict Responder::commit() noexcept {
    // Its owner does not wait for us before it resets or destroys an XRC target.
    if (foreign_ && check_request(*record_, request_) != RequestFault::none) return {Syndrome::dropped};
    if (!by_proxy_) advance(*record_, request_);
    if (!by_proxy_ && counts_as_served(request_)) {
        if (target_ != nullptr) {
            count_served(*target_, request_);
        } else {
            count_served(port_counts().served, request_);
        }
    }
    return request_.is_last() && request_.needs_receive() ? complete_receive() : Verdict{};
}

inline Verdict Responder::complete_receive() noexcept {
    if (rarely(request_.has(Request::with_invalidate))) {
        const Exclusive all(worker_.core, std::try_to_lock);
        ANYVERBS_ASSERT(all || by_proxy_);
        if (all && !worker_.core.keys.invalidate(request_.immediate, pdn_, qpn(), true))
            return reject(nak(request_, Syndrome::nak_invalid_request));
    }
    if (target_ != nullptr) {
        count_arrival(*target_, request_);
    } else {
        port_counts().received.add(request_.total, request_.mtu);
    }
    const auto fill = [&](ibv_wc& wc, Origin& origin) {
        describe_arrival(request_, *record_, worker_.core.first_lid, wc, origin);
        origin.unsolicited = is_unsolicited();
        if (payload_held_) origin.held = static_cast<std::uint8_t>(request_.total);
    };
    const bool reported = is_unsolicited() ? receives_->complete_none(*completions_, fill)
                                           : receives_->complete(release_receive(), *completions_,
                                                                 request_.has(Request::solicited), fill);
    if (reported) return {};
    QpContext::fail_handles(worker_.core, *record_, qpn(), IBV_EVENT_QP_FATAL);
    return {Syndrome::nak_remote_operation};
}

inline std::uint32_t Responder::release_receive() noexcept {
    return held_by_initiator_ ? shared_queue_->release_held(qpn_of(request_.source))
                              : std::exchange(*held_, no_receive);
}

Verdict Responder::reject(RequestFault fault) noexcept {
    const QpContext* target = worker_.core.queues.find_qp(qpn());
    // Requests that merely follow a refused one come here too, so those two are not worth a line.
    if (fault != RequestFault::closed && fault != RequestFault::out_of_sequence) {
        const Line cause =
            describe_fault(fault, record_, request_, target != nullptr ? target->setup.load() : Setup::by_hand);
        explain("qp {:#x} {} a request from qp {:#x}: {}", qpn(),
                fault < RequestFault::other_dc_key ? "drops" : "refuses", qpn_of(request_.source), cause.view());
        // On one host the requester has found it.
        if (fault == RequestFault::other_mtu && port_of(request_.source) == wire_port && worker_.hooks != nullptr)
            worker_.hooks->on_disagreement(qpn(), cause.view());
    }
    const Verdict verdict = verdict_on(request_, fault);
    if (is_fatal(fault)) return reject(verdict);
    const bool is_silent = verdict.syndrome == Syndrome::no_such_queue && target != nullptr &&
                           target->device().condition() != Condition::active;
    return is_silent ? Verdict{Syndrome::dropped} : verdict;
}

Verdict Responder::reject(Verdict verdict) noexcept {
    if (is_reliable(request_.transport) && !outlives_errors(request_))
        QpContext::fail_handles(worker_.core, *record_, qpn(), event_for(verdict.syndrome));
    return verdict;
}

// A write shows its immediate only in its last packet, so a longer one fails before it has taken a receive.
Verdict Responder::reject_key(KeyFault fault) noexcept {
    const Verdict verdict = nak(request_, Syndrome::nak_remote_access, cause_code(fault));
    const bool takes_receive = request_.has(Request::with_immediate) && is_reliable(request_.transport) &&
                               !outlives_errors(request_) && request_.total <= bytes_of(request_.mtu);
    if (takes_receive && *held_ == no_receive) *held_ = receives_->take();
    if (!takes_receive || *held_ == no_receive) return reject(verdict);
    if (shared_queue_ != nullptr) shared_queue_->check_limit();
    return fail_receive(IBV_WC_LOC_ACCESS_ERR, verdict);
}

// The completion tells the program, so there is no event.
Verdict Responder::fail_receive(ibv_wc_status status, Verdict verdict) noexcept {
    const std::uint32_t index = release_receive();
    if (target_ != nullptr) {
        target_->note_error("receive", receives_->at(index).wr_id, status);
        target_->count(Counted::receive, false);
    }
    ++worker_.counters.errors;
    receives_->fail(index, *completions_, status, qpn());
    if (!outlives_errors(request_)) QpContext::fail_handles(worker_.core, *record_, qpn(), std::nullopt);
    return verdict;
}

}  // namespace anyverbs::nic
