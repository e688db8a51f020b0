// What one end of a session has on the NIC: a region, with its layout, and the queues that use it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "soak/board.hpp"
#include "soak/memory.hpp"
#include "soak/queues.hpp"
#include "soak/rendezvous.hpp"

namespace anyverbs::soak {

class Connection {
public:
    // Bytes after the longest message, which nothing may write.
    static constexpr std::uint32_t margin = 16;

    Connection(const Adapter& device, const Lane& lane, unsigned end);

    [[nodiscard]] Card card() const;
    // Neither this nor disconnect() waits. Each is called until it returns true.
    bool connect(const Card& peer);
    void expect_connected();
    // Unless it insists, it does not stay for the connection manager's answer.
    bool disconnect(bool insists, Tally& tally);

    void post(const Operation& operation, bool fenced);
    void post_receive(std::uint32_t slot);
    [[nodiscard]] Queues& queues() const { return *queues_; }

    void join_hub();
    [[nodiscard]] bool has_joined() const { return has_joined_; }
    void deregister() { region_.reset(); }
    void remap(Remap how) { memory_.undergo(how); }
    [[nodiscard]] bool has_lost_window() const { return memory_.has_lost_window(); }
    [[nodiscard]] test::Bytes successor() const { return memory_.successor(); }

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
    [[nodiscard]] std::uint64_t iova_of(test::Bytes part) const { return iova_ + (part.data() - memory().data()); }

    const Plan& plan_;
    std::size_t stride_;
    std::size_t buffers_;
    Memory memory_;
    std::uint64_t iova_;  // What the NIC calls the first byte, wherever the memory has moved since.
    test::Owned<ibv_mr> region_;
    std::uint32_t local_key_ = 0;
    std::optional<Rendezvous> rendezvous_;
    std::unique_ptr<Queues> queues_;
    test::Remote peers_window_{};
    bool has_joined_ = false;
};

}  // namespace anyverbs::soak
