#include "nic/inspect/faults/late_datagram.hpp"

#include "nic/inspect/inspector.hpp"

namespace anyverbs::nic {

bool LateDatagram::keep(const Work& work, const Transfer& transfer) noexcept {
    work_ = work;
    request_ = transfer.request;
    return is_kept_ = transfer.local.gather(bytes_.data(), request_.length);
}

void LateDatagram::run() noexcept {
    if (!std::exchange(is_kept_, false)) return;

    QpContext* owner = inspector_.core().queues.find_qp(qpn_of(request_.source));
    Route* route =
        owner != nullptr ? owner->worker().route_to(*owner, work_.path, qpn_of(request_.destination)) : nullptr;
    if (route == nullptr) return;
    Transfer transfer(request_, *this, 0, 0, true);
    transfer.local.add(bytes_.data(), request_.length);
    is_kept_ = inspector_.pass_on(*owner, work_, *route, transfer) == SendStatus::when_roomy;
    if (owner->worker().wire) owner->worker().wire->flush();
}

}  // namespace anyverbs::nic
