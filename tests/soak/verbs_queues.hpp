// Queues made by verbs. It hides how the six types are created, connected and addressed.
#pragma once

#include "soak/queues.hpp"
#include "soak/rendezvous.hpp"

namespace anyverbs::soak {

class VerbsQueues final : public Queues {
public:
    // With a rendezvous, the connection manager says how the queue pair is to be connected.
    VerbsQueues(const Adapter& device, const Plan& plan, Rendezvous* rendezvous);

    void describe(Card& card) const override;
    bool connect(const Card& peer) override;
    void post(const Operation& operation, test::Pieces pieces, test::Remote remote, bool fenced) override;
    void post_receive(ibv_sge place, std::uint32_t slot) override;
    std::size_t poll(std::span<ibv_wc> completions) override;
    int arm() override;
    void take_event() override;
    void join_hub() override;
    void move_to(ibv_qp_state state) override;
    void destroy_queue_pairs() override;

private:
    void create_queue_pairs();
    void create_xrc();
    void bring_up(ibv_qp* qp, ibv_qp_type type, const test::Address& peer);

    const Adapter& device_;
    const Plan& plan_;
    Rendezvous* rendezvous_;
    test::Options options_;
    test::Owned<ibv_td> thread_domain_;
    test::Owned<ibv_pd> parent_domain_;
    test::Owned<ibv_comp_channel> channel_;
    test::Owned<ibv_cq> cq_;
    test::Owned<ibv_xrcd> xrc_domain_;
    test::Owned<ibv_srq> srq_;
    test::Owned<ibv_ah> ah_;
    test::Owned<ibv_qp> qp_;
    test::Owned<ibv_qp> target_;  // XRC and DC receive through a queue pair of their own.
    test::Owned<ibv_qp> bridge_;  // It carries nothing, but uses both our completion queue and the hub.
    Card peer_{};
    bool armed_ = false;
};

}  // namespace anyverbs::soak
