// The receiving half of a raw packet queue pair: chooses the queue for each frame that a rule gives it.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "nic/ethernet/rss.hpp"
#include "nic/transport/frame_queue.hpp"

namespace anyverbs::nic {

class FrameTarget {
public:
    // One with its own receive queue, and one that spreads frames over a table whose size is a power of two.
    explicit FrameTarget(QpContext& owner);
    FrameTarget(QpContext& owner, std::span<FrameQueue* const> table, const ibv_rx_hash_conf& hash);

    // As FrameQueue::place(). `sender` is the transport domain that has sent it, if that is in this process.
    bool deliver(std::span<const std::byte> frame, std::uint32_t tag, const void* sender) const noexcept;
    // The receives that wait, and the places for them.
    [[nodiscard]] std::pair<std::uint32_t, std::uint32_t> fill() const;

private:
    QpContext& owner_;
    std::unique_ptr<FrameQueue> own_queue_;
    std::vector<FrameQueue*> table_;
    std::unique_ptr<ethernet::RssHash> hash_;
};

}  // namespace anyverbs::nic
