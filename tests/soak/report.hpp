// What a run prints: its counts, or the state of a session that hangs.
#pragma once

#include <cstdint>
#include <string>

#include "soak/board.hpp"

namespace anyverbs::soak {

class Crew;
struct Deeds;

std::string describe_hang(const Lane& lane);

std::uint64_t total_operations(const Tally& tally);

// The name of a type, route or trait that no operation has used although the crew could, or else nothing.
std::string unused_kind(const Tally& tally, const Crew& crew);

// Prints them. `counters` has the lines that --counters wrote, and it throws if they show no mapped bytes.
void report(const Tally& tally, const Deeds& deeds, const std::string& counters);

}  // namespace anyverbs::soak
