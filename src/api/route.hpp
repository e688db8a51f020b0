// From a Path and an Address to what the verbs call an address vector.
#pragma once

#include "anyverbs/verbs/address.hpp"

namespace anyverbs::detail {

// The local end of a path, as the device has it now.
struct LocalEnd {
    LocalEnd(const Device& device, const Path& chosen);

    [[nodiscard]] ibv_ah_attr route_to(const Address& peer) const;

    Path path;
    ibv_port_attr port;
    GidEntry source;
};

// Whether it stands for an IPv4 address.
bool is_ipv4(const Gid& gid);

}  // namespace anyverbs::detail
