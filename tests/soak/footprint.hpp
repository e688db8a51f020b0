// What a process holds, and whether that has stayed flat.
#pragma once

#include <string>

#include "soak/board.hpp"

namespace anyverbs::soak {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

Footprint measure_footprint();
std::string describe(const Footprint& footprint);
bool is_flat(const Footprint& first, const Footprint& later, bool has_workers, bool has_random_keys);
bool is_rid_of_peers(const Footprint& fresh, const Footprint& later);

}  // namespace anyverbs::soak
