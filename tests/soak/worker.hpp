// A process whose threads take turns at its ends of the lanes, and which forks as they do.
#pragma once

#include <cstdint>

#include "soak/board.hpp"

namespace anyverbs::soak {

// Returns when the run is over. On a violation it says so and ends the process.
void work(Board& board, unsigned post, std::uint64_t seed);

}  // namespace anyverbs::soak
