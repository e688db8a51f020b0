// The deliveries that a requester can cancel and take over, if this process is stopped in one.
#include <cstddef>
#include <cstdint>

#include "nic/links/shm/inbound.hpp"
#include "nic/transport/arrival.hpp"
#include "nic/transport/proxy_log.hpp"
#include "nic/transport/responder.hpp"

namespace anyverbs::nic::shm {

namespace {

// Between the ring and our memory.
int copy_body(const Request& request, const IoVector& memory, std::size_t tail, std::byte* bytes,
              const Hazard& hazard) noexcept {
    const Cancellable guard = hazard.memory();
    const bool reads = fetches(request.operation);
    for (const IoSegment& piece : memory) {
        const std::size_t length = piece.length - (&piece + 1 == memory.end() ? tail : 0);
        if (!guard.try_copy_in_loop(reads ? bytes : piece.address, reads ? piece.address : bytes, length))
            return EFAULT;
        bytes += piece.length;
    }
    return 0;
}

void place_write(const Cancellable* guard, std::byte* memory, const std::byte* ring, std::size_t length,
                 Cancellable::Tally* served, std::uint32_t count, bool* done) noexcept {
    *done = guard->copy_and_count(memory, ring, length, *served, count);
}

}  // namespace

inline bool Inbound::serve_copy(Slot& slot, const Request& request, const Cancellable& guard) noexcept {
    if (rarely(!request.is_plain_copy() || slot.form.carriage == Carriage::by_reference || slot.is_recalled() ||
               (request.transport == TransportType::dc && channel_.initiators.is_broken(request.source)) ||
               shared_copy_.holds_up(qpn_of(request.destination))))
        return false;
    const auto [target, memory] = Responder::admit_copy_fast(worker_, request);
    if (rarely(target == nullptr)) return false;
    ResponderRecord* record = &target->record();
    std::uint64_t position = position_at(request.psn, request.offset);
    Cancellable::Tally& served = end_.ours().served;
    if (request.operation == Operation::read) {
        if (!guard.try_copy(payload_of(slot), memory, request.length) || !guard.store(&served.count, consumed_ + 1))
            return false;
    } else if (bool done = false;
               !survives<place_write>(&guard, memory, static_cast<const std::byte*>(payload_of(slot)),
                                      std::size_t{request.length}, &served, consumed_ + 1, &done) ||
               !done) {
        return false;
    }
    // A proxy may have moved it meanwhile.
    if (!is_addressed(request.transport) && rarely(!guard.store(&record->position, position_after(request))))
        record->position.compare_exchange_strong(position, position_after(request));
    if (request.is_last()) count_served(*target, request);
    return true;
}

// A round of writes and reads. They could have been system calls, which a stopped target does not hold up. So every
// store here can be cancelled, and a proxy can tell exactly how far we have come. False if it has served none.
[[gnu::flatten]] bool Inbound::serve_copies() noexcept {
    const std::uint32_t first = consumed_;
    Request request = next_slot().whole_request();

    const bool in_stream = next_slot().form.in_stream;
    const std::uint32_t limit = idle_looks_ != 0 && !in_stream ? 1 : requests_in_round;
    std::uint32_t bytes = 0;
    {
        end_.ours().served.count.store(first, std::memory_order_relaxed);
        const Hazard hazard(end_.ours(), request, false);
        const Cancellable guard = hazard.memory();
        if (!begin_delivery(*worker_.record, can_be_taken_over() ? tag_ | WorkerRecord::only_copying : tag_)) {
            end_delivery(*worker_.record);
            return false;
        }
        while (serve_copy(next_slot(), request, guard)) {
            bytes += request.length;
            if (++consumed_ - first == limit || bytes >= 2 * bytes_in_round || !has_request()) break;
            if (in_stream) prefetch(consumed_ + prefetch_distance, next_slot().uses_second_line());
            request = next_slot().whole_request();
        }
        // Pairs with the acquire in Outbound::attend().
        const bool is_told = consumed_ == first || guard.store(&channel_.consumed, consumed_);
        end_delivery(*worker_.record);
        if (rarely(!is_told)) acknowledge_late();
        // Pairs with the load in Outbound::withdraw_copies(): either that sees this, or the slow path sees its mark.
        if (consumed_ == first && request.is_plain_copy()) end_.ours().begun = first + 1;
    }
    if (consumed_ == first) {
        end_.ours().is_inspected.store(worker_.hooks != nullptr, std::memory_order_relaxed);
        return false;
    }
    idle_looks_ = 0;
    worker_.bytes_copied += bytes;
    end_.notify();
    if (in_stream && !has_request()) hold_off_.start(head_start_ns);
    return true;
}

// The requester has cancelled our copy, and may not have taken over.
void Inbound::acknowledge_late() noexcept {
    if (begin_delivery(*worker_.record, tag_)) channel_.consumed = consumed_;
    end_delivery(*worker_.record);
}

bool Inbound::can_be_taken_over() const noexcept {
    return Cancellable::is_restartable() && !end_.peer().is_self() &&
           end_.theirs().can_copy.load(std::memory_order_relaxed);
}

// A proxy could not find the receive that DC or XRC has taken.
bool Inbound::is_interruptible(const Request& request) const noexcept {
    return is_one_of<TransportType::rc, TransportType::uc>(request.transport) && can_be_taken_over();
}

// If this process is stopped while it copies the body, the requester may cancel that and serve the request itself.
Verdict Inbound::copy_long(const Request& request, const Slot& slot, std::byte* bytes) noexcept {
    const bool by_reference = slot.form.carriage == Carriage::by_reference;
    if (by_reference && (!end_.peer().can_copy() || !end_.peer().alive())) return {Syndrome::resend};
    Responder responder(worker_, request);
    if (const Verdict verdict = responder.admit(); !verdict.is_ack()) return verdict;
    const IoVector& memory = responder.memory();
    if (by_reference ? memory.any_indirect() : !memory.is_plain())
        return by_reference ? Verdict{Syndrome::resend} : responder.copy_and_commit(bytes);
    const IoSegment& last = *(memory.end() - 1);
    const std::size_t tail = fetches(request.operation) ? 0 : tail_length(address_of(last.address), last.length);
    int error = 0;
    {
        const Hazard hazard(end_.ours(), request, false);
        if (slot.is_recalled()) return {Syndrome::resend};
        const bool is_open = is_interruptible(request);
        if (is_open) {
            end_.ours().served.count.store(consumed_, std::memory_order_relaxed);
            channel_.consumed.store(consumed_,
                                    std::memory_order_release);  // Pairs with the acquire in Outbound::attend().
            worker_.record->delivering.store(tag_ | WorkerRecord::only_copying,
                                             std::memory_order_release);  // Pairs with Proxy::hold().
        }
        error = by_reference ? pull(request, memory, tail, slot.reference.address, hazard)
                             : copy_body(request, memory, tail, bytes, hazard);
        was_taken_over_ = is_open && !begin_delivery(*worker_.record, tag_);
        if (was_taken_over_) return {Syndrome::resend};
        if (hazard.is_cancelled()) return by_reference ? Verdict{Syndrome::resend} : responder.copy_and_commit(bytes);
    }
    if (error != 0 && by_reference) return {error == EINPROGRESS ? Syndrome::busy : Syndrome::resend};
    const std::byte* end = by_reference ? slot.reference.last_bytes.end() : bytes + request.length;
    const bool placed = error == 0 && (last.address == nullptr || tail == 0 ||
                                       try_copy<copy_in_order>(last.address + last.length - tail, end - tail, tail));
    return placed ? responder.commit() : responder.memory_gone();
}

// Straight from the requester's memory.
int Inbound::pull(const Request& request, const IoVector& memory, std::size_t tail, std::uint64_t source,
                  const Hazard& hazard) noexcept {
    int error = 0;
    for (const IoSegment* piece = memory.begin(); piece != memory.end() && error == 0; source += piece++->length) {
        const auto length = static_cast<std::uint32_t>(piece->length - (piece + 1 == memory.end() ? tail : 0));
        if (piece->address == nullptr) continue;
        error = shared_copy_.worth_asking(length)
                    ? shared_copy_.drive(hazard, qpn_of(request.destination), Direction::from_peer, piece->address,
                                         source, length)
                    : end_.copy(Direction::from_peer, piece->address, source, length);
    }
    return error;
}

}  // namespace anyverbs::nic::shm
