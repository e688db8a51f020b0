// The invariant CRC, which ends a packet and covers its IP and UDP headers too.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace anyverbs::nic::roce {

inline constexpr std::size_t icrc_size = 4;

// The fields of those headers that routers leave alone. IPv4's "don't fragment" is set, as RoCEv2 demands.
struct Envelope {
    const ibv_gid& from;
    const ibv_gid& to;
    std::uint16_t source_port;
    std::uint16_t ipv4_id;
};

// `packet` is the UDP payload: a base header at least, and the ICRC or room for it.
void write_icrc(const Envelope& envelope, std::span<std::byte> packet) noexcept;

// A socket does not show the IPv4 id, so the envelope's is only a guess. If it is wrong, this is true when some id
// gives the packet's ICRC, which leaves a check of 16 bits.
bool has_valid_icrc(const Envelope& envelope, std::span<const std::byte> packet) noexcept;

}  // namespace anyverbs::nic::roce
