// Builds packets, and gathers them into bursts that the kernel takes in one call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "nic/base/zeroed_array.hpp"
#include "nic/links/roce/medium.hpp"
#include "nic/links/roce/packet.hpp"
#include "nic/memory/io_vector.hpp"
#include "nic/transport/counters.hpp"

namespace anyverbs::nic::roce {

class Outbox {
public:
    Outbox(Medium& medium, Counters& counters) : medium_(medium), counters_(counters) {}

    // The payload is packet.payload, or else the start of `memory`. False, with nothing added, if that has gone.
    bool add(const Addresses& addresses, const Packet& packet, const IoVector* memory = nullptr) noexcept;
    void send() noexcept;
    [[nodiscard]] bool is_empty() const noexcept { return count_ == 0; }

private:
    static constexpr std::size_t longest_burst = 65000;     // With its IP and UDP headers, within a datagram's 65,535.
    static constexpr std::size_t room = 2 * longest_burst;  // Small enough to stay in the cache.

    [[nodiscard]] bool extends_last(const Addresses& addresses, std::uint32_t seat, std::size_t size) const noexcept;

    Medium& medium_;
    Counters& counters_;
    const bool needs_icrc_ = medium_.needs_icrc();
    ZeroedArray<std::byte> bytes_{room};
    std::size_t used_ = 0;
    std::array<Burst, 32> bursts_{};
    std::size_t count_ = 0;
    std::uint32_t last_seat_ = 0;
};

}  // namespace anyverbs::nic::roce
