#include "nic/transport/responder.hpp"

#include "nic/engine.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/check/peers.hpp"
#include "nic/inspect/diagnosis.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/mlx5/indirect_key.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/objects/shared_receive_queue.hpp"
#include "nic/transport/arrival.hpp"

namespace anyverbs::nic {
namespace {

bool apply_to(const Pieces& memory, const Request& atomic, std::byte* before) noexcept {
    std::byte* address = memory.begin()->address;
    if (address != nullptr && survives<apply_atomic>(&atomic, address, before)) return true;
    // The program has protected the word. Other processes may be changing a shared one.
    if (const Alias alias(address_of(memory.locate()), true); alias.get() != nullptr)
        return survives<apply_atomic>(&atomic, alias.get(), before);
    // A private one is read and written apart. Our lock keeps other requests from between.
    alignas(std::uint64_t) std::array<std::byte, sizeof(std::uint64_t)> word{};
    if (!memory.gather(word.data(), word.size())) return false;
    apply_atomic(&atomic, word.data(), before);
    return memory.scatter(word.data(), word.size());
}

bool is_aligned_word(const Pieces& memory, const Request& atomic) noexcept {
    if (!memory.any_indirect()) return address_of(memory.begin()->address) % 8 == 0;
    return memory.is_displaced() && atomic.remote_address % 8 == 0;
}

}  // namespace

Verdict Responder::serve(const Request& request, std::byte* bytes) noexcept {
    if (qpn_of(request.destination) == multicast_qpn) [[unlikely]] {
        if (request.transport != Transport::ud) return {Outcome::dropped};
        serve_group(request, bytes);
        return {};
    }
    return Responder(request).serve(bytes);
}

Verdict Responder::serve(std::byte* bytes) noexcept {
    if (const Verdict verdict = admit(); !verdict.accepted()) return verdict;
    if (hold_in_completion(bytes)) return commit();
    const bool moved = !fetches(request_.operation)            ? memory_.scatter(bytes, request_.length)
                       : request_.operation == Operation::read ? memory_.gather(bytes, request_.length)
                                                               : apply_to(memory_, request_, bytes);
    return moved ? commit() : memory_gone();
}

void Responder::serve_group(const Request& request, std::byte* bytes) noexcept {
    const auto* members = engine().groups.members(request.group);
    if (members == nullptr) return;
    Request copy = request;
    for (const QueuePair* member : *members) {
        const PortId port = member->device().port();
        copy.destination = queue_address(port, member->number());
        const PortId source = port_of(request.source);
        const bool same_link = source == wire_port ? member->device().is_on_wire() : (port ^ source) < ethernet_port;
        if (same_link && !(copy.destination == request.source && member->blocks_own_multicast())) serve(copy, bytes);
    }
}

std::optional<std::uint32_t> Responder::domain_of_repeat(const ResponderRecord& record,
                                                         const Request& request) noexcept {
    if (vet(record, request) != Objection::none) return std::nullopt;
    if (request.transport != Transport::xrc) return record.domain;
    const SharedQueueRecord& queue = engine().link->shared_queue_record(index_of(request.srq_number));
    return vet(record, queue, request) == Objection::none ? std::optional(queue.domain) : std::nullopt;
}

Verdict Responder::admit() noexcept {
    if (const Verdict verdict = find_target(); !verdict.accepted()) return verdict;
    if (!record_->established.load(std::memory_order_relaxed)) [[unlikely]] {
        record_->established = true;
        QueuePair::raise_on_handles(qpn(), IBV_EVENT_COMM_EST);
    }
    // A one-sided request for no bytes needs no key.
    if (request_.operation != Operation::send && request_.total != 0) {
        if (rarely(engine().inspector != nullptr)) check_remote_use();
        const KeyUse use = remote_use(request_, domain_);
        if (!engine().keys.resolve(use, request_.offset, request_.length, memory_, qpn()))
            return reject(Outcome::access_error, detail_of(engine().keys.diagnose(use)));
        if (is_atomic(request_.operation) && !is_aligned_word(memory_, request_)) return object(Objection::misaligned);
    }
    if (rarely(request_.has(Request::unsolicited)) && !is_unsolicited()) return {Outcome::feature_mismatch};
    return request_.needs_receive() && !is_unsolicited() ? admit_receive() : Verdict{};
}

void Responder::check_remote_use() const noexcept {
    check::Checker* checker = engine().inspector->checker();
    if (checker == nullptr) return;
    checker->regions.catch_up();
    checker->regions.vet({request_.remote_address, request_.total, request_.key}, "a peer's request", nullptr);
}

inline bool Responder::is_unsolicited() const noexcept {
    return request_.transport == Transport::srd && request_.operation == Operation::write &&
           target_->options().unsolicited_writes;
}

// One sender's mistake must not cut off all the others.
inline bool Responder::outlives_errors() const noexcept {
    return request_.transport == Transport::dc || on_efa(request_);
}

inline bool Responder::hold_in_completion(const std::byte* bytes) noexcept {
    payload_held_ = request_.operation == Operation::send && target_ != nullptr &&
                    fits_completion(request_, *target_) && HeldPayload::can_deliver_to(memory_);
    if (!payload_held_) return false;
    completions_->next_payload().hold(bytes, request_.total, memory_);
    completions_->next_payload().check_against(receives_->at(*held_).entries(), memory_);
    return true;
}

Verdict Responder::memory_gone() noexcept {
    explain(memory_gone_cause, qpn());
    return request_.operation == Operation::send ? fail_receive(IBV_WC_LOC_PROT_ERR, Outcome::operation_error)
                                                 : reject(Outcome::access_error, detail_of(KeyFault::gone));
}

inline Verdict Responder::find_target() noexcept {
    if (request_.transport == Transport::xrc) return find_xrc_target();
    QueuePair* target = engine().find_queue_pair(qpn());
    if (target == nullptr) [[unlikely]] {
        return object(Objection::closed);
    }
    record_ = &target->record();
    if (const Objection objection = vet(*record_, request_); objection != Objection::none) return object(objection);
    shared_queue_ = target->shared_queue();
    receives_ = &target->receives();
    completions_ = &target->receive_completions();
    domain_ = record_->domain;
    target_ = target;
    if (rarely(held_ != nullptr)) return {};
    held_ = &target->held_receive();
    held_by_initiator_ =
        request_.transport == Transport::dc && request_.operation == Operation::send && request_.total > max_at_once;
    return held_by_initiator_ ? find_receive_of_initiator() : Verdict{};
}

// Long messages of several initiators may be under way at once.
Verdict Responder::find_receive_of_initiator() noexcept {
    try {
        held_ = &shared_queue_->held_through(qpn_of(request_.source), request_.key);
    } catch (const std::bad_alloc&) {
        return {Outcome::dropped};
    }
    if (request_.offset == 0 || *held_ != no_receive) return {};
    shared_queue_->release_held(qpn_of(request_.source));
    return {Outcome::dropped};
}

Verdict Responder::find_xrc_target() noexcept {
    Link& link = *engine().link;
    if (node_of(qpn()) == engine().node) {
        record_ = &link.queue_pair_record(index_of(qpn()));
    } else {
        auto [record, pending] = link.foreign_record(qpn());
        if (!record) return pending ? Verdict{Outcome::busy} : object(Objection::closed);
        foreign_ = std::move(record);
        record_ = foreign_.get();
    }
    Objection objection = vet(*record_, request_);
    if (objection != Objection::none) return object(objection);
    shared_queue_ = engine().find_shared_queue(request_.srq_number);
    objection = shared_queue_ == nullptr
                    ? Objection::other_xrc_domain
                    : vet(*record_, link.shared_queue_record(index_of(request_.srq_number)), request_);
    if (objection != Objection::none) return object(objection);
    receives_ = &shared_queue_->receives();
    completions_ = shared_queue_->completions();
    domain_ = shared_queue_->domain();
    record_->last_shared_queue.store(request_.srq_number, std::memory_order_relaxed);
    try {
        held_ = &shared_queue_->held_through(qpn());
    } catch (const std::bad_alloc&) {
        return {Outcome::dropped};
    }
    return {};
}

inline Verdict Responder::admit_receive() noexcept {
    if (*held_ == no_receive) {
        *held_ = receives_->take();
        if (*held_ == no_receive) return find_no_receive();
        if (shared_queue_ != nullptr) shared_queue_->check_limit();
        if (Inspector* inspector = engine().inspector; rarely(inspector != nullptr)) {
            const ibv_wc_status status =
                inspector->on_receive(completions_->device(), target_, *receives_, *held_, request_);
            if (status != IBV_WC_SUCCESS) return fail_receive(status, Outcome::operation_error);
        }
    }
    if (request_.operation != Operation::send) return {};

    Receive& receive = receives_->at(*held_);
    if (std::uint64_t{request_.total} + header_room(request_) > receive.capacity()) [[unlikely]] {
        explain("qp {:#x}: a message of {} bytes{} from qp {:#x} does not fit its receive of {}. Post longer receives",
                qpn(), request_.total + header_room(request_),
                request_.transport == Transport::ud ? ", with 40 for the GRH," : "", qpn_of(request_.source),
                receive.capacity());
        return fail_receive(IBV_WC_LOC_LEN_ERR, Outcome::invalid_request, receive_too_short);
    }
    if (!engine().keys.resolve(receive.entries(), shared_queue_ != nullptr ? shared_queue_->domain() : domain_,
                               IBV_ACCESS_LOCAL_WRITE, request_.offset + header_room(request_), request_.length,
                               memory_, qpn())) [[unlikely]] {
        return fail_receive(IBV_WC_LOC_PROT_ERR, Outcome::operation_error);
    }
    return {};
}

Verdict Responder::find_no_receive() noexcept {
    if (request_.transport == Transport::xrc || request_.transport == Transport::dc) shared_queue_->reclaim_abandoned();
    if (!is_reliable(request_.transport)) target_->note_no_receive(qpn_of(request_.source));
    return {Outcome::not_ready, record_->rnr_timer};
}

Verdict Responder::commit() noexcept {
    // Its owner does not wait for us before it resets or destroys an XRC target.
    if (foreign_ && vet(*record_, request_) != Objection::none) return {Outcome::dropped};
    advance(*record_, request_);
    return request_.is_last() && request_.needs_receive() ? complete_receive() : Verdict{};
}

inline Verdict Responder::complete_receive() noexcept {
    if (request_.has(Request::with_invalidate) && !mlx5::invalidate_key(request_.immediate, domain_, qpn(), true)) {
        return reject(Outcome::invalid_request);
    }
    count_arrival(target_, request_);
    const auto fill = [&](ibv_wc& wc, Origin& origin) {
        describe_arrival(request_, *record_, wc, origin);
        origin.unsolicited = is_unsolicited();
        if (payload_held_) origin.held = static_cast<std::uint8_t>(request_.total);
    };
    const bool reported = is_unsolicited() ? receives_->complete_none(*completions_, fill)
                                           : receives_->complete(release_receive(), *completions_,
                                                                 request_.has(Request::solicited), fill);
    if (reported) return {};
    QueuePair::fail_handles(*record_, qpn(), IBV_EVENT_QP_FATAL);
    return {Outcome::operation_error};
}

inline std::uint32_t Responder::release_receive() noexcept {
    return held_by_initiator_ ? shared_queue_->release_held(qpn_of(request_.source))
                              : std::exchange(*held_, no_receive);
}

Verdict Responder::object(Objection objection) noexcept {
    // Requests that merely follow a refused one come here too, so those two are not worth a line.
    if (objection != Objection::closed && objection != Objection::out_of_sequence) {
        const Line cause = describe_objection(objection, record_, request_);
        explain("qp {:#x} {} a request from qp {:#x}: {}", qpn(),
                objection < Objection::other_dc_key ? "drops" : "refuses", qpn_of(request_.source), cause.view());
        // On one host the requester has found it.
        if (objection == Objection::other_mtu && port_of(request_.source) == wire_port)
            check::report_disagreement(qpn(), cause.view());
    }
    if (objection == Objection::other_dc_key) return {Outcome::access_error, detail_of(objection)};
    if (objection == Objection::unknown_sender) return {Outcome::unknown_sender};
    if (objection >= Objection::other_mtu) return reject(Outcome::invalid_request, detail_of(objection));
    const QueuePair* target = engine().find_queue_pair(qpn());
    const bool answers = request_.transport == Transport::srd &&
                         (target == nullptr || target->device().condition() == Condition::active);
    return {answers ? Outcome::no_such_queue : Outcome::dropped};
}

Verdict Responder::reject(Outcome outcome, std::uint8_t detail) noexcept {
    if (!is_reliable(request_.transport)) return {Outcome::dropped};
    if (!outlives_errors()) {
        QueuePair::fail_handles(*record_, qpn(),
                                outcome == Outcome::access_error ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
    }
    return {outcome, detail};
}

// The completion tells the program, so there is no event.
Verdict Responder::fail_receive(ibv_wc_status status, Outcome outcome, std::uint8_t detail) noexcept {
    const std::uint32_t index = release_receive();
    if (target_ != nullptr) target_->note_error("receive", receives_->at(index).wr_id, status);
    receives_->fail(index, *completions_, status, qpn());
    if (!outlives_errors()) QueuePair::fail_handles(*record_, qpn(), std::nullopt);
    return {outcome, detail};
}

}  // namespace anyverbs::nic
