// An RC queue pair made by DevX commands, and driven by loads and stores on its rings.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "mlx5/devx.hpp"
#include "soak/queues.hpp"

namespace anyverbs::soak {

class DevxQueues final : public Queues {
public:
    DevxQueues(const test::Device& device, const Plan& plan);

    void describe(Card& card) const override;
    bool connect(const Card& peer) override;
    void post(const Operation& operation, test::Pieces pieces, test::Remote remote, bool fenced) override;
    void post_receive(ibv_sge place, std::uint32_t slot) override;
    std::size_t poll(std::span<ibv_wc> completions) override;
    void move_to(ibv_qp_state state) override;
    void destroy_queue_pairs() override { qp_.reset(); }

private:
    [[nodiscard]] ibv_wc translate(const test::Cqe& cqe) const;

    const test::Device& device_;
    const Plan& plan_;
    test::Devx<mlx5dv_devx_uar> uar_;
    test::DevxCq cq_;
    std::vector<std::uint32_t> operations_;                   // By the block of the ring at which each starts.
    std::array<std::uint32_t, Plan::devx_receives> slots_{};  // By the entry of the receive ring.
    std::optional<test::DevxQp> qp_;
};

}  // namespace anyverbs::soak
