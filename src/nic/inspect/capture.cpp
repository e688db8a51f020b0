#include "nic/inspect/capture.hpp"

#include <algorithm>

#include "nic/inspect/capture/segment.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic {

void Capture::on_request(const QpContext& owner, const Work& work, const Transfer& transfer,
                         SendStatus status) noexcept {
    if (!records(owner, work)) return;
    const Cookie cookie = transfer.cookie();
    capture::Segment segment(file_, owner, work, cookie);
    segment.record_request(transfer.request);
    if (status == SendStatus::finished && is_reliable(owner.transport()))
        segment.record_acceptance(nullptr, messages_of(owner, cookie));
}

void Capture::on_verdict(const QpContext& owner, const Work& work, const Cookie& cookie, Verdict verdict,
                         const std::byte* response) noexcept {
    // The later outcomes come from the link, and not from the responder.
    const bool answered = verdict.syndrome != Syndrome::dropped && verdict.syndrome < Syndrome::timed_out;
    if (!answered || !is_reliable(owner.transport()) || !records(owner, work)) return;
    capture::Segment segment(file_, owner, work, cookie);
    if (verdict.is_ack()) {
        segment.record_acceptance(response, messages_of(owner, cookie));
    } else {
        segment.record_refusal(verdict, messages_of(owner, cookie));
    }
}

void Capture::on_frame(std::span<const std::byte> frame) noexcept {
    const auto turn = take_turn();
    if (!file_.has_stopped()) std::ranges::copy(frame, file_.add(turn, frame.size()).begin());
}

// What goes to the network or to the Ethernet switch is recorded there, as it is.
bool Capture::records(const QpContext& owner, const Work& work) const noexcept {
    if (owner.transport() == TransportType::raw) return false;
    const Path& path = is_addressed(owner.transport()) ? work.path : owner.path();
    return !file_.has_stopped() && path.destination != wire_port && !(path.multicast && owner.device().is_on_wire());
}

std::uint32_t& Capture::messages_of(const QpContext& owner, const Cookie& cookie) noexcept {
    Completed& completed = completed_[owner.core().queues.place_of(cookie.qpn)];
    if (completed.epoch != cookie.epoch) completed = {cookie.epoch, 0};
    return completed.messages;
}

}  // namespace anyverbs::nic
