// Keeps the ports that are on the wire in step with their interface, and raises the events that a RoCE card would.
#pragma once

#include <list>
#include <optional>

#include "nic/base/descriptor.hpp"
#include "nic/base/reactor.hpp"
#include "nic/objects/registry.hpp"
#include "settings/network.hpp"

namespace anyverbs::nic {

// All of it needs the control lock.
class InterfaceWatch {
public:
    explicit InterfaceWatch(Registry& registry) noexcept : registry_(registry) {}

    // Between these two, the NIC thread hears of each change.
    void start();
    void stop() noexcept;
    void catch_up() noexcept;

private:
    void follow(Device& device);

    Registry& registry_;
    std::list<settings::Interface> states_;  // Each that it has been in, since readers take no lock.
    Descriptor notices_;
    std::optional<Watch> watch_;
};

}  // namespace anyverbs::nic
