// Has the kernel find the next hop to another host, as it does for a RoCE card before it accepts an address.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "settings/network.hpp"

namespace anyverbs::nic::roce {

// Without any lock, since it may take a second. Gives the hop limit of the route, or refuses as Linux does.
std::uint8_t find_neighbour(const settings::Interface& interface, const ibv_gid& host);

}  // namespace anyverbs::nic::roce
