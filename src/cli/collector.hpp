// The process that adds up the counts of a run, and writes the lines of --counters.
#pragma once

#include <sys/types.h>

#include "cli/sockets.hpp"

namespace anyverbs::cli {

// Starts a collector that answers on `listener`, as no child that wait() would see. It lives at least as long as this
// process, and as long as anybody has the connection that is returned.
OpenFile start_collector(OpenFile listener);

// Whether this process has children, and all are the collectors of nested runs. A subreaper adopts those.
bool has_only_collectors_left();

}  // namespace anyverbs::cli
