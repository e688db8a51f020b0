// What each fuzz target defines. fuzzer.cpp makes a libFuzzer program of it, and replay_test.cpp an ordinary test.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace anyverbs::fuzz {

using Input = std::vector<std::uint8_t>;

inline void insist(bool holds, const char* rule) {
    if (!holds) throw std::logic_error(std::string("not true: ") + rule);
}

// Throws if a rule is broken.
void run(std::span<const std::uint8_t> input);
std::vector<Input> seeds();

}  // namespace anyverbs::fuzz
