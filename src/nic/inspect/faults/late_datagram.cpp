#include "nic/inspect/faults/late_datagram.hpp"

#include "nic/inspect/inspector.hpp"

namespace anyverbs::nic {

namespace {

std::uint32_t length_with_header(const Request& request) noexcept {
    return request.length +
           (request.transport == TransportType::raw ? Offloads::in(request.immediate).header_length : 0);
}

}  // namespace

bool LateDatagram::can_keep(const Work& work, const Request& request) noexcept {
    if (request.transport != TransportType::raw) return work.remote_queue != multicast_qpn;
    return Offloads::in(request.immediate).mss == 0 && length_with_header(request) <= ethernet::longest_frame;
}

bool LateDatagram::keep(const Work& work, const Transfer& transfer) noexcept {
    work_ = work;
    request_ = transfer.request;
    return is_kept_ = transfer.local.gather(bytes_.data(), length_with_header(request_));
}

void LateDatagram::run() noexcept {
    if (!std::exchange(is_kept_, false)) return;

    QpContext* owner = inspector_.core().queues.find_qp(qpn_of(request_.source));
    if (owner == nullptr) return;
    Route* route = request_.transport == TransportType::raw
                       ? owner->worker().frames.get()
                       : owner->worker().route_to(*owner, work_.path, qpn_of(request_.destination));
    if (route == nullptr) return;
    Transfer transfer(request_, *this, 0, 0, true);
    transfer.local.add(bytes_.data(), length_with_header(request_));
    is_kept_ = inspector_.pass_on(*owner, work_, *route, transfer) == SendStatus::when_roomy;
    if (owner->worker().wire) owner->worker().wire->flush();
}

}  // namespace anyverbs::nic
