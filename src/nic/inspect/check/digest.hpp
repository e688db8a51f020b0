// Tells whether bytes have changed. It has to run several times as fast as a copy, and need not withstand an attacker.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "nic/base/fault_guard.hpp"

namespace anyverbs::nic::check {

// For a given digest, no two words give the same result.
[[gnu::always_inline]] inline std::uint64_t mix(std::uint64_t digest, std::uint64_t word) noexcept {
    const std::uint64_t product = (digest ^ word) * 0x9e3779b97f4a7c15;
    return product ^ product >> 29;
}

void add_unguarded(std::uint64_t* digest, const std::byte* bytes, std::size_t length) noexcept;

// False if the bytes are not there.
[[gnu::always_inline]] inline bool add_to_digest(std::uint64_t& digest, const std::byte* bytes,
                                                 std::size_t length) noexcept {
    std::array<std::uint64_t, 4> words;
    if (length - 1 >= sizeof words || length % 8 != 0) return survives<add_unguarded>(&digest, bytes, length);
    if (!survives_word_copy(reinterpret_cast<std::byte*>(words.data()), bytes, length)) return false;
    for (std::size_t i = 0; i != length / 8; ++i) digest = mix(digest, words[i]);
    return true;
}

}  // namespace anyverbs::nic::check
