#include "nic/inspect/faults/late_datagram.hpp"

#include "nic/engine.hpp"
#include "nic/inspect/inspector.hpp"

namespace anyverbs::nic {

bool LateDatagram::keep(const Work& work, const Transfer& transfer) noexcept {
    work_ = work;
    request_ = transfer.request;
    return is_kept_ = transfer.local.gather(bytes_.data(), request_.length);
}

void LateDatagram::run() noexcept {
    if (!std::exchange(is_kept_, false)) return;
    Engine& nic = engine();
    QueuePair* owner = nic.find_queue_pair(qpn_of(request_.source));
    Route* route = owner != nullptr ? nic.route_to(*owner, work_.path, qpn_of(request_.destination)) : nullptr;
    if (route == nullptr) return;
    Transfer transfer(request_, *this, 0, 0, true);
    transfer.local.add(bytes_.data(), request_.length);
    is_kept_ = nic.inspector->pass_on(*owner, work_, *route, transfer) == Carried::when_roomy;
    if (nic.wire) nic.wire->flush();
}

}  // namespace anyverbs::nic
