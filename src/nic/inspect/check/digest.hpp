// Tells whether bytes have changed. It has to run several times as fast as a copy, and need not withstand an attacker.
#pragma once

#include <cstddef>
#include <cstdint>

namespace anyverbs::nic::check {

// Use it through survives().
void add_to_digest(std::uint64_t* digest, const std::byte* bytes, std::size_t length) noexcept;

}  // namespace anyverbs::nic::check
