#include "nic/inspect/inspector.hpp"

#include "nic/engine.hpp"
#include "nic/inspect/capture.hpp"

namespace anyverbs::nic {

Inspector::Inspector(Engine& engine) {
    if (!engine.settings.pcap.empty()) capture_ = std::make_unique<Capture>(engine.settings.pcap);
}

Inspector::~Inspector() = default;

Carried Inspector::carry(QueuePair& owner, Work& work, Route& route, Transfer& transfer) noexcept {
    const Carried carried = route.carry(transfer);
    if (capture_ && carried <= Carried::in_flight) capture_->on_request(owner, work, transfer, carried);
    return carried;
}

void Inspector::on_verdict(const QueuePair& owner, const Work& work, const Ticket& ticket, Verdict verdict,
                           const std::byte* response) noexcept {
    if (capture_) capture_->on_verdict(owner, work, ticket, verdict, response);
}

void Inspector::leave_parent() noexcept {
    if (capture_) capture_->leave_parent();
}

}  // namespace anyverbs::nic
