// The medium of real networks: this process's share of UDP port 4791.
#pragma once

#include "nic/links/roce/medium.hpp"
#include "nic/transport/worker.hpp"

namespace anyverbs::nic::roce {

SeatedMedium open_udp_medium(Worker& worker);

}  // namespace anyverbs::nic::roce
