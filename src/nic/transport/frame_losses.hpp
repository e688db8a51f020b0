// Ethernet loses frames in silence. A queue pair explains the first loss of each kind.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace anyverbs::nic {

class QpContext;

enum class FrameLoss : std::uint8_t {
    // Of the sender.
    too_long,
    port_down,
    no_rule,
    cut_off,
    receiver_stalled,
    // Of the queue pair that a rule has given it to.
    own_context,
    not_ready,
    none_posted,
};

// Of the frame it reads only the length and the destination.
[[gnu::cold, gnu::noinline]] void explain_loss(const QpContext& queue_pair, FrameLoss loss,
                                               std::span<const std::byte> frame) noexcept;

}  // namespace anyverbs::nic
