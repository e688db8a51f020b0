#include "nic/transport/responder.hpp"

#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/objects/shared_receive_queue.hpp"

namespace anyverbs::nic {
namespace {

// A datagram's receive starts with room for a routing header, whether or not one came.
std::uint32_t header_room(const Request& request) noexcept {
    return request.transport == Transport::ud && !request.has(Request::with_grh) ? grh_length : 0;
}

// False if the completion queue has overrun.
bool report(const Request& request, ReceiveQueue& receives, std::uint32_t index,
            CompletionQueue& completions) noexcept {
    ++engine().counters.receives;
    engine().counters.receive_bytes += request.total;
    return receives.complete(index, completions, request.has(Request::solicited), [&](ibv_wc& wc) {
        if (request.operation != Operation::send) wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
        wc.byte_len = request.total + header_room(request);
        wc.qp_num = qpn_of(request.destination);
        wc.src_qp = qpn_of(request.source);
        wc.slid = lid_of(port_of(request.source));
        wc.sl = request.service_level;
        wc.wc_flags = request.flags & (Request::with_grh | Request::with_immediate | Request::with_invalidate);
        if (request.has(Request::with_immediate) || request.has(Request::with_invalidate))
            wc.imm_data = request.immediate;
    });
}

}  // namespace

[[gnu::flatten, gnu::noinline]] bool Responder::serve_at_once(const Request& head, const std::byte* bytes) noexcept {
    if (rarely(head.transport != Transport::rc || head.has(Request::with_invalidate))) return false;
    const Request request = whole_message(head, Operation::send);
    QueuePair* target = engine().find_queue_pair(qpn_of(request.destination));
    if (rarely(target == nullptr)) return false;
    ResponderRecord& record = target->record();
    if (rarely(vet(record, request) != Objection::none || !record.established.load(std::memory_order_relaxed) ||
               target->held_receive() != no_receive))
        return false;
    SharedReceiveQueue* shared_queue = target->shared_queue();
    ReceiveQueue& receives = target->receives();
    CompletionQueue& completions = target->receive_completions();
    const ibv_sge* entry = receives.next_entry();
    if (rarely(entry == nullptr || request.length - 1 >= entry->length || !completions.has_room())) return false;
    std::byte* memory = engine().keys.find_plain(
        *entry, shared_queue != nullptr ? shared_queue->domain() : record.domain, IBV_ACCESS_LOCAL_WRITE);
    if (rarely(memory == nullptr || !try_copy<copy_in_order>(memory, bytes, request.length))) return false;

    advance(record, request);
    report(request, receives, receives.take(), completions);
    if (shared_queue != nullptr) shared_queue->check_limit();
    return true;
}

Verdict Responder::serve(const Request& request, std::byte* bytes) noexcept {
    if (qpn_of(request.destination) == multicast_qpn) [[unlikely]] {
        if (request.transport != Transport::ud) return {Outcome::dropped};
        serve_group(request, bytes);
        return {};
    }
    Responder responder(request);
    if (const Verdict verdict = responder.admit(); !verdict.accepted()) return verdict;
    const Pieces& memory = responder.memory();
    const bool moved = !fetches(request.operation) ? memory.scatter(bytes, request.length)
                       : request.operation == Operation::read
                           ? memory.gather(bytes, request.length)
                           : survives<apply_atomic>(&request, memory.begin()->address, bytes);
    return moved ? responder.commit() : responder.memory_gone();
}

void Responder::serve_group(const Request& request, std::byte* bytes) noexcept {
    const auto* members = engine().groups.members(request.group);
    if (members == nullptr) return;
    Request copy = request;
    for (const QueuePair* member : *members) {
        const PortId port = member->device().port();
        copy.destination = queue_address(port, member->number());
        const bool same_link = ((port ^ port_of(request.source)) & ethernet_port) == 0;
        if (same_link && !(copy.destination == request.source && member->blocks_own_multicast())) serve(copy, bytes);
    }
}

Verdict Responder::admit() noexcept {
    if (const Verdict verdict = find_target(); !verdict.accepted()) return verdict;
    if (!record_->established.load(std::memory_order_relaxed)) [[unlikely]] {
        record_->established = true;
        QueuePair::raise_on_handles(qpn(), IBV_EVENT_COMM_EST);
    }
    // A one-sided request for no bytes needs no key.
    if (request_.operation != Operation::send && request_.total != 0) {
        if (!engine().keys.resolve(remote_use(request_, domain_), request_.offset, request_.length, memory_, qpn())) {
            return reject(Outcome::access_error);
        }
        if (is_atomic(request_.operation) && address_of(memory_.begin()->address) % 8 != 0) {
            return object(Objection::misaligned);
        }
    }
    return request_.needs_receive() ? admit_receive() : Verdict{};
}

Verdict Responder::memory_gone() noexcept {
    explain("qp {:#x}: memory was unmapped, protected or truncated while still registered", qpn());
    return request_.operation == Operation::send ? fail_receive(IBV_WC_LOC_PROT_ERR, Outcome::operation_error)
                                                 : reject(Outcome::access_error);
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
    held_ = &target->held_receive();
    domain_ = record_->domain;
    return {};
}

Verdict Responder::find_xrc_target() noexcept {
    Link& link = *engine().link;
    if (node_of(qpn()) == engine().node) {
        record_ = &link.queue_pair_record(index_of(qpn()));
    } else {
        auto [record, pending] = link.foreign_record(qpn());
        if (!record) return pending ? Verdict{Outcome::later} : object(Objection::closed);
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
        if (*held_ == no_receive) {
            if (request_.transport == Transport::xrc) shared_queue_->reclaim_abandoned();
            return {Outcome::not_ready, record_->rnr_timer};
        }
        if (shared_queue_ != nullptr) shared_queue_->check_limit();
    }
    if (request_.operation != Operation::send) return {};

    Receive& receive = receives_->at(*held_);
    if (std::uint64_t{request_.total} + header_room(request_) > receive.capacity()) [[unlikely]] {
        explain("qp {:#x}: a message of {} bytes{} from qp {:#x} does not fit its receive of {}", qpn(),
                request_.total + header_room(request_),
                request_.transport == Transport::ud ? ", with 40 for the GRH," : "", qpn_of(request_.source),
                receive.capacity());
        return fail_receive(IBV_WC_LOC_LEN_ERR, Outcome::invalid_request);
    }
    if (!engine().keys.resolve(receive.entries(), shared_queue_ != nullptr ? shared_queue_->domain() : domain_,
                               IBV_ACCESS_LOCAL_WRITE, request_.offset + header_room(request_), request_.length,
                               memory_, qpn())) [[unlikely]] {
        return fail_receive(IBV_WC_LOC_PROT_ERR, Outcome::operation_error);
    }
    return {};
}

Verdict Responder::commit() noexcept {
    // Its owner does not wait for us before it resets or destroys an XRC target.
    if (foreign_ && vet(*record_, request_) != Objection::none) return {Outcome::dropped};
    if (request_.transport != Transport::ud) advance(*record_, request_);
    return request_.is_last() && request_.needs_receive() ? complete_receive() : Verdict{};
}

inline Verdict Responder::complete_receive() noexcept {
    if (request_.has(Request::with_invalidate) && !MemoryWindow::invalidate(request_.immediate, domain_, qpn(), true)) {
        return reject(Outcome::invalid_request);
    }
    const std::uint32_t index = std::exchange(*held_, no_receive);
    if (report(request_, *receives_, index, *completions_)) return {};
    QueuePair::fail_handles(*record_, qpn(), IBV_EVENT_QP_FATAL);
    return {Outcome::operation_error};
}

Verdict Responder::object(Objection objection) noexcept {
    const std::uint32_t sender = qpn_of(request_.source);
    const auto because = [&](const char* cause) { explain("qp {:#x}: refused qp {:#x}: {}", qpn(), sender, cause); };
    switch (objection) {
        // Requests that merely follow a refused one come here too, so these two are not worth a line.
        case Objection::none:
        case Objection::closed:
        case Objection::out_of_sequence: break;
        case Objection::other_transport: because("it is another type of queue pair"); break;
        case Objection::other_peer: because("dest_qp_num and ah_attr name another peer"); break;
        case Objection::other_qkey:
            explain("qp {:#x}: dropped a datagram with qkey {:#x}: ours is {:#x}", qpn(), request_.key, record_->qkey);
            break;
        case Objection::other_mtu: because("the two sides have different values of path_mtu"); break;
        case Objection::not_enabled: because("qp_access_flags do not allow this operation"); break;
        case Objection::no_read_depth: because("reads and atomics need a max_dest_rd_atomic of 1 or more"); break;
        case Objection::misaligned: because("the address of an atomic must be a multiple of 8"); break;
        case Objection::other_xrc_domain:
            because("remote_srqn names no shared receive queue of this XRC domain");
            break;
    }
    return objection < Objection::other_mtu ? Verdict{Outcome::dropped} : reject(Outcome::invalid_request);
}

Verdict Responder::reject(Outcome outcome) noexcept {
    if (!is_reliable(request_.transport)) return {Outcome::dropped};
    QueuePair::fail_handles(*record_, qpn(),
                            outcome == Outcome::access_error ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
    return {outcome};
}

// The completion tells the program, so there is no event.
Verdict Responder::fail_receive(ibv_wc_status status, Outcome outcome) noexcept {
    receives_->fail(std::exchange(*held_, no_receive), *completions_, status, qpn());
    QueuePair::fail_handles(*record_, qpn(), std::nullopt);
    return {outcome};
}

}  // namespace anyverbs::nic
