// The medium of real networks: this process's share of UDP port 4791.
#pragma once

#include <cstdint>
#include <memory>

#include "nic/links/roce/medium.hpp"
#include "nic/transport/worker.hpp"

namespace anyverbs::nic::roce {

// The processes of a host share the port by taking seats at it. A process's nodes must be of its seat.
struct SeatedMedium {
    std::unique_ptr<Medium> medium;
    std::uint32_t seat;
};

SeatedMedium open_udp_medium(Worker& worker);

}  // namespace anyverbs::nic::roce
