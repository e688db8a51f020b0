// The verbs objects of one end of a session. It hides how the six types are created, connected and addressed.
#pragma once

#include <cstdint>

#include "soak/board.hpp"
#include "soak/memory.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::soak {

class Connection {
public:
    // Bytes after the longest message, which nothing may write.
    static constexpr std::uint32_t margin = 16;

    Connection(const test::Device& device, const Plan& plan, unsigned end);

    [[nodiscard]] Card card() const;
    void connect(const Card& peer);

    void post(const Operation& operation, bool fenced);
    void post_receive(std::uint32_t slot);
    [[nodiscard]] ibv_cq* completions() const { return cq_.get(); }
    [[nodiscard]] ibv_comp_channel* channel() const { return channel_.get(); }

    void deregister() { region_.reset(); }
    void remap(Remap how) { memory_.undergo(how); }
    [[nodiscard]] bool has_lost_window() const { return memory_.has_lost_window(); }
    [[nodiscard]] test::Bytes successor() const { return memory_.successor(); }
    void move_to(ibv_qp_state state);
    void destroy_queue_pairs();

    [[nodiscard]] test::Bytes memory() const { return memory_.bytes(); }
    [[nodiscard]] test::Bytes window() const { return memory_.bytes(0, plan_.window); }
    [[nodiscard]] test::Bytes after_window() const { return memory_.bytes(plan_.window, margin); }
    [[nodiscard]] test::Bytes all_buffers() const { return memory_.bytes(buffers_, plan_.depth * stride_); }
    // Where an operation takes its bytes from, or puts what it fetches.
    [[nodiscard]] test::Bytes buffer(std::uint32_t index) const { return slot(index % plan_.depth); }
    [[nodiscard]] test::Bytes receive_buffer(std::uint32_t number) const { return slot(plan_.depth + number); }

private:
    [[nodiscard]] test::Bytes slot(std::uint32_t number) const {
        return memory_.bytes(buffers_ + number * stride_, stride_);
    }
    [[nodiscard]] ibv_qp* receiver() const { return target_ ? target_.get() : qp_.get(); }
    [[nodiscard]] test::Pieces pieces(test::Bytes bytes, std::uint32_t split) const;
    void create_queue_pairs();
    void create_xrc();
    void bring_up(ibv_qp* qp, ibv_qp_type type, const test::Address& peer);

    const test::Device& device_;
    const Plan& plan_;
    test::Options options_;
    std::size_t stride_;
    std::size_t buffers_;
    Memory memory_;
    test::Owned<ibv_mr> region_;
    std::uint32_t local_key_;
    test::Owned<ibv_comp_channel> channel_;
    test::Owned<ibv_cq> cq_;
    test::Owned<ibv_xrcd> xrc_domain_;
    test::Owned<ibv_srq> srq_;
    test::Owned<ibv_ah> ah_;
    test::Owned<ibv_qp> qp_;
    test::Owned<ibv_qp> target_;  // XRC and DC receive through a queue pair of their own.
    Card peer_{};
};

}  // namespace anyverbs::soak
