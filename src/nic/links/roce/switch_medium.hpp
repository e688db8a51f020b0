// The medium between simulated hosts: a switch that loses and delays packets only where a fault rule says so.
#pragma once

#include "nic/links/roce/medium.hpp"
#include "nic/transport/worker.hpp"

namespace anyverbs::nic::roce {

SeatedMedium open_switch_medium(Worker& worker);

}  // namespace anyverbs::nic::roce
