#include "nic/assembly/interface_watch.hpp"

#include <linux/rtnetlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <exception>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/objects/context.hpp"

namespace anyverbs::nic {

void InterfaceWatch::start() {
    notices_ = Descriptor::checked(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE),
                                   "create a netlink socket");
    const sockaddr_nl groups{.nl_family = AF_NETLINK,
                             .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
    if (bind(notices_.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups) != 0)
        refuse_errno("listen for changes of the interface");
    watch_.emplace(registry_.core.reactor, notices_.get(), [this] {
        // What a notice says does not matter, nor that some have been lost.
        while (syscall(SYS_recvfrom, notices_.get(), nullptr, 0, 0, nullptr, nullptr) >= 0 || errno == ENOBUFS) {
        }
        catch_up();
    });
    catch_up();
}

void InterfaceWatch::stop() noexcept {
    watch_.reset();
    notices_ = {};
}

void InterfaceWatch::catch_up() noexcept {
    try {
        for (Device& device : registry_.core.devices) {
            if (device.interface() != nullptr) follow(device);
        }
    } catch (const std::exception& error) {
        warn("a change of the interface may have been missed: {}", error.what());
    }
}

void InterfaceWatch::follow(Device& device) {
    const settings::Interface& before = *device.interface();
    const settings::Interface now = look_again(before);
    if (now == before) return;
    const auto known = std::find(states_.begin(), states_.end(), now);
    device.set_interface(known != states_.end() ? *known : states_.emplace_back(now));
    if (device.caps().has_own_fabric) return;  // EFA's driver raises no event.
    if (now.addresses != before.addresses) registry_.raise_on_contexts(device, IBV_EVENT_GID_CHANGE);
    if (now.has_carrier != before.has_carrier && device.condition() == Condition::active)
        registry_.raise_on_contexts(device, now.has_carrier ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
}

}  // namespace anyverbs::nic
