// Two hosts joined by a veth, in namespaces that vanish with this process and its children.
#pragma once

#include <array>

#include "support/processes.hpp"

namespace anyverbs::soak {

class Network {
public:
    static constexpr const char* interface = "eth0";

    // Moves the caller, which must have one thread. Throws if the system does not allow it, or has no `ip`.
    Network();
    void enter(unsigned host) const;

private:
    std::array<test::Descriptor, 2> hosts_;
};

}  // namespace anyverbs::soak
