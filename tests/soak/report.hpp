// The counts of a run.
#pragma once

#include <cstdint>
#include <string>

#include "soak/board.hpp"

namespace anyverbs::soak {

struct Deeds;

std::uint64_t total_operations(const Tally& tally);

// Prints them, and throws if a type or a route was never used. `counters` has the lines that --counters wrote.
void report(const Tally& tally, const Deeds& deeds, const std::string& counters, bool on_two_hosts);

}  // namespace anyverbs::soak
