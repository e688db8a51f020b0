// Random choices that depend only on the seed and on what they are about, and so not on timing.
#pragma once

#include <cstdint>

namespace anyverbs::nic {

// SplitMix64.
constexpr std::uint64_t next_random(std::uint64_t& state) noexcept {
    std::uint64_t bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

constexpr std::uint64_t roll(std::uint64_t seed, std::uint64_t subject, std::uint64_t turn) noexcept {
    seed = next_random(seed) ^ subject;
    seed = next_random(seed) ^ turn;
    return next_random(seed);
}

}  // namespace anyverbs::nic
