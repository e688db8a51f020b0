#include "nic/inspect/capture.hpp"

#include "nic/inspect/capture/segment.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic {

void Capture::on_request(const QpContext& owner, const Work& work, const Transfer& transfer, Carried carried) noexcept {
    if (!records(owner, work)) return;
    const Ticket ticket = transfer.ticket();
    capture::Segment segment(file_, owner, work, ticket);
    segment.record_request(transfer.request);
    if (carried == Carried::finished && is_reliable(owner.transport()))
        segment.record_acceptance(nullptr, messages_of(owner, ticket));
}

void Capture::on_verdict(const QpContext& owner, const Work& work, const Ticket& ticket, Verdict verdict,
                         const std::byte* response) noexcept {
    // The later outcomes come from the link, and not from the responder.
    const bool answered = verdict.outcome != Outcome::dropped && verdict.outcome < Outcome::timed_out;
    if (!answered || !is_reliable(owner.transport()) || !records(owner, work)) return;
    capture::Segment segment(file_, owner, work, ticket);
    if (verdict.accepted()) {
        segment.record_acceptance(response, messages_of(owner, ticket));
    } else {
        segment.record_refusal(verdict, messages_of(owner, ticket));
    }
}

// What goes to the network is recorded there, as it is.
bool Capture::records(const QpContext& owner, const Work& work) const noexcept {
    const Path& path = is_addressed(owner.transport()) ? work.path : owner.path();
    return !file_.has_stopped() && path.destination != wire_port && !(path.multicast && owner.device().is_on_wire());
}

std::uint32_t& Capture::messages_of(const QpContext& owner, const Ticket& ticket) noexcept {
    Completed& completed = completed_[owner.core().queues.place_of(ticket.qpn)];
    if (completed.epoch != ticket.epoch) completed = {ticket.epoch, 0};
    return completed.messages;
}


}  // namespace anyverbs::nic
