// What /sys/class/infiniband/NAME/ports/1/counters shows.
#pragma once

#include <cstdint>

namespace anyverbs::nic {

class Device;
class Registry;

struct PortCounters {
    std::uint64_t sent_bytes = 0;  // Of payload, as are the next.
    std::uint64_t received_bytes = 0;
    std::uint64_t sent_packets = 0;
    std::uint64_t received_packets = 0;
};

// Without a lock. The traffic of the device's port, over all processes of this site. The NIC need not have started.
PortCounters port_counters(Registry& registry, const Device& device);

}  // namespace anyverbs::nic
