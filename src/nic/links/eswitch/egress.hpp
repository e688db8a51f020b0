// The sender does the work of the switch and of the receivers' cards: it finds the ports that a frame reaches, and the
// rules that it matches there. So a frame goes only to the processes that get it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "nic/links/eswitch/peers.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::eswitch {

class Egress {
public:
    Egress(Worker& worker, Peers& peers);

    SendStatus transmit(Transfer& transfer) noexcept;
    // Makes senders runnable if a receiver that they wait for has caught up.
    void resume() noexcept {
        if (rarely(!waiting_.empty())) resume_if_roomy();
    }

private:
    struct Hit {
        // The port, the stage and the age of the group, in the order in which they are tried.
        std::uint64_t rank;
        std::uint64_t digest;
        Peer* peer;
        std::uint32_t slot;
        std::uint32_t serial;
        std::uint64_t delay_ns;
        std::uint8_t rail;
        std::uint8_t stage;
        bool is_egress;
        bool drops;
    };

    SendStatus send_segments(const QpContext& owner, Transfer& transfer, Offloads offloads);
    SendStatus send(const QpContext& owner, const IoVector& bytes, std::uint32_t length, const Request& request,
                    std::uint32_t offset);
    void match(const Device& from, const MatchKey& key);
    void keep_winners() noexcept;
    // False if a fault rule has left no receiver.
    bool cross_network(const Device& from) noexcept;
    bool must_wait_for(const Hit& hit) noexcept;
    void write(const QpContext& owner, const Hit& hit, std::span<const std::byte> frame) noexcept;
    [[gnu::noinline]] SendStatus hold(Sender& sender) noexcept;
    void resume_if_roomy() noexcept;

    Worker& worker_;
    Peers& peers_;
    std::uint32_t host_;    // Its row of the Topology.
    bool may_wait_ = true;  // These two are of the frame at hand.
    std::vector<Hit> hits_;
    IntrusiveList<Sender> waiting_;
    Timer retry_;
    alignas(cache_line) std::array<std::byte, ethernet::longest_frame> frame_{};
};

}  // namespace anyverbs::nic::eswitch
