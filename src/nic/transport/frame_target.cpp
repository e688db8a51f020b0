#include "nic/transport/frame_target.hpp"

#include <set>

#include "nic/transport/frame_losses.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {
namespace {

class OwnQueue final : public FrameQueue {
public:
    explicit OwnQueue(QpContext& owner) noexcept
        : FrameQueue(owner.own_receives(), owner.receive_completions(), owner.held_receive(),
                     {owner.options().frames.strips_vlan, owner.options().frames.scatters_fcs}),
          owner_(owner) {}

private:
    [[nodiscard]] std::uint32_t number() const noexcept override { return owner_.number(); }
    [[nodiscard]] bool is_ready() const noexcept override { return accepts_requests(owner_.state()); }
    void fail(bool has_overrun) noexcept override {
        owner_.fail(has_overrun ? std::optional(IBV_EVENT_QP_FATAL) : std::nullopt);
    }

    QpContext& owner_;
};

}  // namespace

FrameTarget::FrameTarget(QpContext& owner)
    : owner_(owner), own_queue_(std::make_unique<OwnQueue>(owner)), table_{own_queue_.get()} {}

FrameTarget::FrameTarget(QpContext& owner, std::span<FrameQueue* const> table, const ibv_rx_hash_conf& hash)
    : owner_(owner),
      table_(table.begin(), table.end()),
      hash_(std::make_unique<ethernet::RssHash>(hash, table.size(), owner.options().frames.sees_tunnels)) {}

bool FrameTarget::deliver(std::span<const std::byte> frame, std::uint32_t tag, const void* sender) const noexcept {
    const ethernet::Headers headers(frame);
    if (rarely(sender == owner_.transport_domain())) {
        const FrameOptions& options = owner_.options().frames;
        const bool is_multicast = ethernet::is_multicast(headers.key.outer.destination_mac);
        if (!(is_multicast ? options.hears_own_multicast : options.hears_own_unicast))
            return explain_loss(owner_, FrameLoss::own_context, frame), true;
    }
    const std::uint32_t hash = hash_ ? hash_->of(headers) : 0;
    return table_[hash & (table_.size() - 1)]->place({owner_, frame, headers, tag, hash});
}

std::pair<std::uint32_t, std::uint32_t> FrameTarget::fill() const {
    std::pair<std::uint32_t, std::uint32_t> sum{};
    for (const FrameQueue* queue : std::set(table_.begin(), table_.end())) {
        sum.first += queue->receives().waiting();
        sum.second += queue->receives().depth();
    }
    return sum;
}

}  // namespace anyverbs::nic
