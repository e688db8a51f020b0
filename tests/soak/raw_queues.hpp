// A raw packet queue pair with its flow rule. It passes for UD: each frame's header carries the immediate data.
#pragma once

#include <array>
#include <cstdint>

#include "soak/queues.hpp"

namespace anyverbs::soak {

class RawQueues final : public Queues {
public:
    RawQueues(const test::Device& device, const Plan& plan, unsigned end);

    void describe(Card& card) const override { card.sender = card.receiver = device_.address(qp_->qp_num); }
    bool connect(const Card& peer) override;
    void post(const Operation& operation, test::Pieces pieces, test::Remote remote, bool fenced) override;
    void post_receive(ibv_sge place, std::uint32_t slot) override;
    std::size_t poll(std::span<ibv_wc> completions) override;
    void move_to(ibv_qp_state state) override { test::must(test::move_to(qp_.get(), state)); }
    void destroy_queue_pairs() override;

private:
    // Long enough that no frame is padded. All but the last four bytes are the same in each frame of an end.
    using Header = std::array<std::uint8_t, 64>;

    [[nodiscard]] Header header_from(unsigned end) const;

    const test::Device& device_;
    const Plan& plan_;
    Header own_header_;
    Header peers_header_;
    test::Region headers_;  // One for each send, and then one for each receive.
    test::Owned<ibv_cq> cq_;
    test::Owned<ibv_qp> qp_;
    test::Owned<ibv_flow> flow_;
};

}  // namespace anyverbs::soak
