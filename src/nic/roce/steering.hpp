// Which process of a host a packet is for. Each has a seat, which is a part of its queue and connection numbers.
#pragma once

#include <linux/filter.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "nic/profile.hpp"

namespace anyverbs::nic::roce {

inline constexpr std::uint32_t seats = 128;
inline constexpr std::uint32_t common_seat = 0;  // Every process reads it: a connection request names only a port.

constexpr std::uint32_t seat_of(std::uint32_t number) noexcept { return node_of(number) % seats; }

std::string seat_mailbox(std::uint32_t seat);

// The same rule twice: for us, on a UDP payload, and for the kernel, which picks a socket by it.
std::uint32_t seat_for(std::span<const std::byte> packet) noexcept;
std::span<const sock_filter> steering_program() noexcept;

}  // namespace anyverbs::nic::roce
