// Which process of a host a packet is for. Each has a seat, which is a part of its queue and connection numbers.
#pragma once

#include <linux/filter.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "nic/protocol/caps.hpp"

namespace anyverbs::nic::roce {

inline constexpr std::uint32_t seats = 128;
inline constexpr std::uint32_t common_seat = 0;  // Every process reads it: a connection request names only a port.

constexpr std::uint32_t seat_of(std::uint32_t number) noexcept { return node_of(number) % seats; }

// The attributes of the connection manager's messages that are not steered by their receiver's id in its usual place.
inline constexpr std::uint32_t cm_request = 0x10;
inline constexpr std::uint32_t cm_datagram_request = 0x17;
inline constexpr std::uint32_t cm_datagram_reply = 0x18;

std::string seat_mailbox(std::uint32_t seat);

// The same rule twice: for us, on a UDP payload, and for the kernel, which picks a socket by it.
std::uint32_t seat_for(std::span<const std::byte> packet) noexcept;
std::span<const sock_filter> steering_program() noexcept;

}  // namespace anyverbs::nic::roce
