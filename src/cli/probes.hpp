// Experiments that make the system calls of the local link's routes, each in child processes.
#pragma once

#include "cli/child.hpp"

namespace anyverbs::cli {

// Passes a memfd over an abstract socket and checks that both ends map the same memory.
Outcome probe_shared_ring();

// Finds a shared mapping in /proc/self/maps and opens its file again.
Outcome probe_reopening();

// Writes and reads a sibling's memory. Yama treats siblings as strangers, as it does a client and its server.
Outcome probe_direct_copy(bool with_ptracer);

Outcome probe_thread();

// Connects a queue pair of the real software NIC to itself. The NIC explains a failure on stderr.
Outcome probe_queue_pair();

}  // namespace anyverbs::cli
