// The Ethernet switch. No process is the switch: it is memory that all the processes of a fabric share.
#pragma once

#include <memory>

#include "nic/transport/frame_switch.hpp"
#include "nic/transport/worker.hpp"

namespace anyverbs::nic::eswitch {

// With all workers, of which this is the first. Refuses if there is no seat.
std::unique_ptr<FrameSwitch> open(Worker& worker);

}  // namespace anyverbs::nic::eswitch
