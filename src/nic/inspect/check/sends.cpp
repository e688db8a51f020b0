#include "nic/inspect/check/sends.hpp"

#include <algorithm>

#include "nic/inspect/check/buffers.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/check/digest.hpp"
#include "nic/inspect/check/peers.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/transport/diagnosis.hpp"

namespace anyverbs::nic::check {
namespace {

constexpr std::uint32_t most_watched = 32;  // So that the receiver of a long burst need not wait for all of it.
constexpr std::uint32_t timeouts_forgiven = 4;
constexpr std::uint32_t most_doublings = 12;

// Nothing if some of it is not plain memory or is not there, or if --chaos has sent it ahead and left it empty.
[[gnu::always_inline]] inline std::optional<std::uint64_t> digest_of(Work& work, const QueuePair& owner) noexcept {
    if (work.length == 0) return std::nullopt;
    std::uint64_t digest = 0;
    for (const ibv_sge& entry : buffers_of(owner, work)) {
        if (entry.length == 0) continue;
        const std::byte* bytes = owner.worker().keys.find(entry, owner.pdn(), 0);
        if (bytes == nullptr || !add_to_digest(digest, bytes, entry.length)) return std::nullopt;
    }
    return digest;
}

}  // namespace

[[gnu::always_inline]] inline Sends::Queue* Sends::find(const QueuePair& owner) noexcept {
    if (recent_ != nullptr && recent_->owner == &owner) return recent_;
    const auto found = queues_.find(&owner);
    return found != queues_.end() ? recent_ = &found->second : nullptr;
}

[[gnu::always_inline]] inline Sends::Posted* Sends::find(Queue& queue, std::uint32_t position) noexcept {
    if (queue.posted.empty()) return nullptr;
    const std::uint32_t offset = position - queue.posted.front().position;
    return offset < queue.posted.size() && queue.posted[offset].position == position ? &queue.posted[offset] : nullptr;
}

void Sends::on_posted(QueuePair& owner, std::uint32_t first) {
    SendQueue& sends = owner.send_queue();
    if (first == sends.posted()) return;
    checker_.regions.catch_up();
    Queue* queue = find(owner);
    if (queue == nullptr) {
        std::uint32_t& owed = checker_.overruns.owed_to(static_cast<CompletionQueue&>(owner.send_completions()));
        queue = &queues_[&owner];
        queue->owner = &owner;
        queue->owed = &owed;
        queue->fetches = queue->fenced = first;
    }
    if (!queue->linked()) working_.push_back(*queue);
    // We see neither the call that has written to a ring, nor when the program reads the completion.
    const bool from_ring = sends.at(first).is(Work::from_ring);
    const Stack* stack = from_ring ? nullptr : checker_.stacks.here();
    for (std::uint32_t position = first; position != sends.posted(); ++position) {
        Work& work = sends.at(position);
        // On EFA, one that never ends keeps all later ones behind it.
        if (queue->posted.size() > 4 * sends.capacity()) drop_oldest(*queue);
        if (!queue->posted.push({})) throw std::bad_alloc();
        // Filled in place: copying it would wait for the narrow stores that had just made it.
        Posted& posted = queue->posted[queue->posted.size() - 1];
        posted.wr_id = work.wr_id;
        posted.stack = stack;
        posted.turn = turn_;
        posted.position = position;
        posted.signalled = work.signalled;
        posted.polled = from_ring;
        if (work.signalled && !from_ring) checker_.overruns.check_sge(owner, ++*queue->owed, stack);
        const auto is_ahead = [&](std::uint32_t end) {
            return end - queue->posted.front().position - 1 < queue->posted.size();
        };
        if (work.fenced && is_ahead(queue->fetches)) queue->fenced = queue->fetches;
        if (fetches(work.operation) || work.operation == Operation::copy) {
            queue->fetches = position + 1;
            if (from_ring || work.is(Work::wqe)) checker_.landings.lose_track();
        }
        if (!owner.can_send()) continue;
        if (const auto source = queue->fences.on_posted(checker_.findings, owner, work, position, stack)) {
            queue->sources.insert_or_assign(position, *source);
            posted.needs_fence = true;
        }
        const auto buffers = buffers_of(owner, work);
        if (buffers.empty()) continue;

        for (const ibv_sge& entry : buffers)
            checker_.regions.check_sge(entry, fetches(work.operation) ? "a read or an atomic" : "a send or a write",
                                       stack);
        if (fetches(work.operation)) {
            if (!from_ring && !work.is(Work::wqe)) claim_buffers(*queue, work, posted);
        } else if (posted.needs_fence ||
                   (!is_ahead(queue->fenced) && checker_.findings.wants(FindingKind::buffer_changed))) {
            // Behind a fence, it may send what an earlier read brings.
            posted.digest = digest_of(work, owner);
        }
        posted.watched = unwatched_ == 0;
        unwatched_ -= posted.watched ? 0 : 1;
        any_watched_ |= posted.watched;
    }
}

void Sends::claim_buffers(Queue& queue, Work& work, Posted& posted) {
    posted.arrivals = queue.owner->record().position;
    posted.first_claim = queue.claims_ended + static_cast<std::uint32_t>(queue.claims.size());
    for (const ibv_sge& entry : work.sges()) {
        const auto claim = checker_.landings.claim(entry, 0, entry.length);
        if (!claim) continue;
        if (!queue.claims.push(*claim)) throw std::bad_alloc();
        ++posted.claims;
    }
}

// Before the fetch starts, the program cannot have seen its bytes arrive.
void Sends::check_claims(Queue& queue, const Work& work, const Posted& posted) noexcept {
    const QueuePair& owner = *queue.owner;
    const bool peer_was_idle = is_point_to_point(owner.transport()) && posted.arrivals == owner.record().position;
    for (std::uint32_t i = 0; i != posted.claims; ++i) {
        const Landings::Claim& claim = queue.claims[posted.first_claim - queue.claims_ended + i];
        const Change change = checker_.landings.change_in(claim, claim.entry.length);
        if (change == Change::none || (change == Change::by_program_or_peer && !peer_was_idle)) continue;
        const bool is_certain = change == Change::by_program;
        checker_.findings.add(
            is_certain ? Severity::error : Severity::advice, FindingKind::buffer_changed, {{"posted", posted.stack}},
            "qp {:#x}: the buffer at {:#x} of the {} with wr_id {} changed before the NIC had filled it. Hardware may "
            "leave either's bytes there, or a mix. {} for the completion, or use another buffer",
            owner.number(), claim.entry.addr, name_of(work.operation), wr_id_text(posted.wr_id).view(),
            is_certain ? "Wait" : "Unless another connection's peer wrote them, wait");
    }
}

[[gnu::always_inline]] inline void Sends::drop_oldest(Queue& queue) noexcept {
    Posted& oldest = queue.posted.front();
    retire(queue, oldest, false);
    for (; oldest.claims != 0; --oldest.claims, ++queue.claims_ended, queue.claims.pop())
        checker_.landings.release(queue.claims.front().start);
    if (oldest.needs_fence) queue.sources.erase(oldest.position);
    queue.posted.pop();
}

void Sends::stop_watching(bool by_program) noexcept {
    ++turn_;
    if (!std::exchange(any_watched_, false)) return;
    timeouts_ = by_program ? 0 : timeouts_ + 1;
    if (timeouts_ > timeouts_forgiven) unwatched_ = 1U << std::min(timeouts_ - timeouts_forgiven, most_doublings);
}

bool Sends::may_start(QueuePair& owner, Work& work, std::uint32_t position, bool alone) noexcept {
    Queue* queue = find(owner);
    if (queue == nullptr) return true;
    Posted* posted = find(*queue, position);
    if (posted != nullptr && !posted->started) {
        if (posted->watched && posted->turn == turn_ && owner.send_queue().posted() - position <= most_watched)
            return false;
        if (posted->claims != 0 && !posted->was_refused) check_claims(*queue, work, *posted);
        queue->fences.on_started(position);
        posted->started = true;
        posted->arrivals = arrivals_at(owner);
        posted->unmappings = unmappings_;
        if (posted->was_refused) {
            for (const ibv_sge& entry : buffers_of(owner, work))
                checker_.regions.check_sge(entry, "a request that is sent again", posted->stack);
        }
        if ((posted->watched || posted->turn != turn_) && posted->digest &&
            digest_of(work, owner).value_or(*posted->digest) != *posted->digest) {
            report_change(Severity::error, *queue, work, *posted, "the NIC had read it");
            posted->digest.reset();
        }
    }
    compare_with_peer(*queue, work, posted != nullptr ? posted->stack : nullptr, alone);
    return true;
}

// A peer that writes to our memory by itself still advances the sequence number.
std::uint64_t Sends::arrivals_at(const QueuePair& owner) const noexcept { return arrivals_ + owner.record().position; }

void Sends::on_verdict(const QueuePair& owner, const Work& work, std::uint32_t position, Verdict verdict) noexcept {
    Queue* queue = find(owner);
    if (queue == nullptr) return;
    Posted* posted = find(*queue, position);
    // The peer has not taken it, so its buffer will be read again.
    if (posted != nullptr && !verdict.is_ack() && is_reliable(owner.transport())) {
        if (posted->started && posted->unmappings != unmappings_) posted->digest.reset();
        posted->started = posted->watched = false;
        posted->was_refused = true;
        posted->turn = turn_ - 1;
    }
    // The peer's records may not have been within reach when the work started.
    compare_with_peer(*queue, work, posted != nullptr ? posted->stack : nullptr, false);
}

[[gnu::always_inline]] inline void Sends::compare_with_peer(Queue& queue, const Work& work, const Stack* posted,
                                                            bool alone) noexcept {
    if (!queue.peer_compared) queue.peer_compared = compare_connection(checker_, *queue.owner, posted, alone);
    if (!queue.depth_compared && fetches(work.operation))
        queue.depth_compared = compare_read_depth(checker_, *queue.owner, posted);
}

void Sends::on_polled(const Completion& completion) noexcept {
    auto* owner = static_cast<QueuePair*>(checker_.core.queues.find_qp(completion.wc.qp_num));
    if (owner == nullptr || !owner->send_queue().owns(completion) || completion.origin.slots == 0) return;
    Queue* queue = find(*owner);
    if (queue == nullptr) return;
    const bool succeeded = completion.wc.status == IBV_WC_SUCCESS;
    std::uint32_t left = completion.origin.slots;
    // EFA completes in any order. Of several with one wr_id, the program cannot tell which, and we take the oldest.
    const bool unordered = !owner->requester().keeps_order();
    for (std::size_t i = 0; left != 0 && i != queue->posted.size(); ++i) {
        Posted& posted = queue->posted[i];
        if (posted.polled || (unordered && posted.wr_id != completion.wc.wr_id)) continue;
        retire(*queue, posted, succeeded);
        --left;
    }
    while (!queue->posted.empty() && queue->posted.front().polled) drop_oldest(*queue);
}

[[gnu::always_inline]] inline void Sends::retire(Queue& queue, Posted& posted, bool succeeded) noexcept {
    if (std::exchange(posted.polled, true)) return;
    *queue.owed -= posted.signalled ? 1 : 0;
    const SendQueue& sends = queue.owner->send_queue();
    if (posted.needs_fence && succeeded && posted.digest && sends.posted() - posted.position <= sends.capacity()) {
        // If the fetch has brought the bytes that were there already, as in a benchmark, no harm is done.
        Work& work = sends.at(posted.position);
        const bool differs = digest_of(work, *queue.owner).value_or(*posted.digest) != *posted.digest;
        return report_unfenced(differs ? Severity::error : Severity::advice, queue, work, posted);
    }
    // If a message has come since, it may be the peer's reply. A later read may fill the same buffer, in good order.
    if (!succeeded || !posted.digest || !posted.started || posted.unmappings != unmappings_ ||
        queue.fetches - posted.position - 1 < sends.posted() - posted.position ||
        posted.arrivals != arrivals_at(*queue.owner) || sends.posted() - posted.position > sends.capacity())
        return;
    Work& work = sends.at(posted.position);
    // The answer to a DC or SRD request may be a write that leaves no trace.
    const bool is_certain =
        posted.signalled && (!is_addressed(queue.owner->transport()) || queue.owner->transport() == TransportType::ud);
    if (digest_of(work, *queue.owner).value_or(*posted.digest) != *posted.digest)
        report_change(is_certain ? Severity::error : Severity::advice, queue, work, posted,
                      "its completion, or a later one, was polled");
}

void Sends::report_change(Severity severity, Queue& queue, Work& work, const Posted& posted,
                          const char* when) noexcept {
    if (posted.needs_fence) return report_unfenced(severity, queue, work, posted);
    const ibv_sge first = buffers_of(*queue.owner, work).front();
    checker_.findings.add(
        severity, FindingKind::buffer_changed, {{"posted", posted.stack}},
        "qp {:#x}: the buffer at {:#x} of the {} with wr_id {} changed before {}. Hardware may send the old bytes, the "
        "new ones, or a mix. {} for the completion, use another buffer, or set IBV_SEND_INLINE",
        queue.owner->number(), first.addr, name_of(work.operation), wr_id_text(posted.wr_id).view(), when,
        severity == Severity::error ? "Wait" : "Unless the peer has told you that it has the data, wait");
}

void Sends::report_unfenced(Severity severity, Queue& queue, const Work& work, const Posted& posted) noexcept {
    const Fences::Fetch& source = queue.sources.find(posted.position)->second;
    checker_.findings.add(
        severity, FindingKind::missing_fence,
        {{"posted", posted.stack}, {"the earlier work was posted", source.posted}},
        "qp {:#x}: the {} with wr_id {} sends from the buffer that the {} with wr_id {} had yet to fill. Hardware does "
        "not wait for those bytes. Set IBV_SEND_FENCE on the later request, or wait for the completion of the earlier",
        queue.owner->number(), name_of(work.operation), wr_id_text(posted.wr_id).view(), name_of(source.operation),
        wr_id_text(source.wr_id).view());
}

void Sends::forget(const QueuePair& owner) noexcept {
    auto gone = queues_.extract(&owner);
    if (!gone) return;
    while (!gone.mapped().posted.empty()) drop_oldest(gone.mapped());
    recent_ = nullptr;
}

void Sends::on_loss(const Loss& loss) {
    // What the peer has already acknowledged is not outstanding. News of an unmapping may come from inside a requester.
    if (loss.is_deregistration) checker_.core.control.catch_up();
    // What is mapped there next is no change to a buffer.
    unmappings_ += loss.is_deregistration ? 0 : 1;
    IntrusiveList<Queue> round;
    round.take(working_);
    while (Queue* listed = round.pop_front()) {
        Queue& queue = *listed;
        queue.owner->requester().for_each_unfinished([&](Work& work, std::uint32_t position) {
            if (!queue.linked()) working_.push_back(queue);
            Posted* posted = find(queue, position);
            if (posted == nullptr || std::ranges::none_of(buffers_of(*queue.owner, work), [&](const ibv_sge& part) {
                    return loss.touches(checker_.core.keys, part);
                }))
                return;
            posted->digest.reset();
            if (!loss.is_deregistration && posted->started && !fetches(work.operation)) return;
            checker_.findings.add(Severity::error, FindingKind::region_in_use,
                                  {{"posted", posted->stack}, loss.place(), {"registered", loss.registered}},
                                  "qp {:#x}: {} takes away memory of lkey {:#x} while the {} with wr_id {} still uses "
                                  "it. Poll its completion first",
                                  queue.owner->number(), loss.call, loss.key, name_of(work.operation),
                                  wr_id_text(work.wr_id).view());
        });
    }
}

}  // namespace anyverbs::nic::check
