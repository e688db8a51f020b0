#include "nic/transport/frame_losses.hpp"

#include <cstring>
#include <optional>

#include "nic/base/held.hpp"
#include "nic/ethernet/headers.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {
namespace {

ShortText<20> text_of(const Mac& mac) noexcept {
    return ShortText<20>().add("{:02x}:{:02x}:{:02x}:{:02x}:{:02x}:{:02x}", mac[0], mac[1], mac[2], mac[3], mac[4],
                               mac[5]);
}

Line cause_of(const QpContext& queue_pair, FrameLoss loss, const Mac& destination) noexcept {
    const Device& device = queue_pair.device();
    const bool is_multicast = ethernet::is_multicast(destination);
    Line line;
    switch (loss) {
        case FrameLoss::too_long:
            return line.add("the port's MTU of {} allows {}. Send shorter frames", device.ethernet_mtu(),
                            ethernet::longest_frame_for(device.ethernet_mtu()));
        case FrameLoss::port_down: return line.add("the port is down");
        case FrameLoss::no_rule:
            line.add("no flow rule matches it. The receiver needs one that does, from ibv_create_flow");
            if (!is_multicast && destination != device.mac())
                line.add(", and a receiver on this port gets only multicast and what is sent to {}",
                         text_of(device.mac()).view());
            return line;
        case FrameLoss::cut_off: return line.add("a fault rule has cut its way");
        case FrameLoss::receiver_stalled: return line.add("its receiver has stopped taking frames. Is it stopped?");
        case FrameLoss::own_context:
            line.add("it was sent through the same ibv_context. Open the device again for the sender");
            if (device.caps().has_connectx_library)
                line.add(", or create the receiver with MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_{}",
                         is_multicast ? "MC" : "UC");
            return line;
        case FrameLoss::not_ready:
            return queue_pair.qp_kind() == QpKind::rss ? line.add("its work queue is not in IBV_WQS_RDY")
                                                       : line.add("the queue pair is not in RTR or RTS");
        case FrameLoss::none_posted: return line.add("no receive is posted. Post receives sooner");
    }
    return line;
}

}  // namespace

void explain_loss(const QpContext& queue_pair, FrameLoss loss, std::span<const std::byte> frame) noexcept {
    if (!queue_pair.is_first_of_its_kind(loss)) return;
    Mac destination{};
    std::memcpy(destination.data(), frame.data(), destination.size());
    // A receiver may well be sent frames that it does not want, or before it is ready.
    std::optional<Routine> routine;
    if (loss >= FrameLoss::own_context)
        routine.emplace(Setback{Setback::Recovery::receive, queue_pair.number(), queue_pair.traffic().receives});
    explain("qp {:#x}: a frame of {} bytes to {} is lost{}: {}", queue_pair.number(), frame.size(),
            text_of(destination).view(), routine ? "" : ", and completes all the same",
            cause_of(queue_pair, loss, destination).view());
}

}  // namespace anyverbs::nic
