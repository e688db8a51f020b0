// Fills and checks the memory of a simulated pair.
#pragma once

#include <cstdint>
#include <cstring>
#include <random>
#include <span>

namespace anyverbs::simulation {

inline void fill(std::span<std::byte> bytes, std::uint64_t seed) {
    std::minstd_rand random(seed + 1);
    for (std::size_t at = 0; at < bytes.size(); at += 61) bytes[at] = static_cast<std::byte>(random());
    if (!bytes.empty()) bytes.back() = static_cast<std::byte>(seed | 1);
}

inline bool same(const std::byte* a, const std::byte* b, std::size_t length) { return std::memcmp(a, b, length) == 0; }

inline std::uint64_t word_at(const std::byte* place) {
    std::uint64_t word = 0;
    std::memcpy(&word, place, sizeof word);
    return word;
}

}  // namespace anyverbs::simulation
