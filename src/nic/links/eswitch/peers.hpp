// The processes that have flow rules, this one among them. A socket to each wakes it, and tells of its end.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <optional>
#include <string>

#include "nic/base/rendezvous.hpp"
#include "nic/links/eswitch/frame_ring.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::eswitch {

std::string door_name(std::uint32_t seat);

struct Peer {
    Peer(const Seat& own, std::uint32_t its_seat, std::uint32_t its_incarnation, Descriptor connected);

    [[nodiscard]] const RuleTable& rules() const noexcept { return *table.as<RuleTable>(); }

    std::uint32_t seat;
    std::uint32_t incarnation;
    Station& station;
    std::uint32_t host;
    Mapping table;
    RingWriter ring;
    Descriptor socket;  // Empty for this process.
    std::optional<Watch> watch;
    std::optional<std::uint32_t> woken_in;  // Its poll state, which changes with each sleep.
    // Since when a sender has waited for it to read more than so many frames.
    std::uint64_t awaited_since_ns = 0;
    std::uint32_t awaited_at = 0;
};

class Peers {
public:
    Peers(Worker& worker, const Seat& own) noexcept : worker_(worker), own_(own) {}

    // Refuses if this process lacks the means to meet a newcomer.
    void refresh() {
        if (rarely(own_.board.generation.load(std::memory_order_acquire) != generation_)) meet_all();
    }
    // Does not wait for the NIC thread to hear of it.
    void forget_the_dead() noexcept;
    // After writing to its ring.
    void wake(Peer& peer) noexcept {
        if (!is_polled(peer.station.poll_state.load(std::memory_order_relaxed))) wake_if_asleep(peer);
    }

    [[nodiscard]] auto begin() noexcept { return all_.begin(); }
    [[nodiscard]] auto end() noexcept { return all_.end(); }

private:
    [[gnu::cold]] void meet_all();
    void meet(std::uint32_t seat, std::uint32_t incarnation);
    void wake_if_asleep(Peer& peer) noexcept;

    Worker& worker_;
    const Seat& own_;
    std::uint32_t generation_ = 0;
    std::array<std::uint32_t, seats> tried_{};  // Incarnations.
    std::list<Peer> all_;
};

}  // namespace anyverbs::nic::eswitch
