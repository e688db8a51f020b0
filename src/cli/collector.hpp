// The process that adds up the counts of a run, and writes the lines of --counters.
#pragma once

#include <string_view>

#include "cli/sockets.hpp"

namespace anyverbs::cli {

inline constexpr std::string_view collector_name = "anyverbs-count";

// Starts a collector that answers on `listener`, as no child that wait() would see. It lives at least as long as this
// process, and as long as anybody has the connection that is returned.
OpenFile start_collector(OpenFile listener);

}  // namespace anyverbs::cli
