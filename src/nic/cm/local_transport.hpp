// Connection management between the processes of one machine, over Unix sockets. They may be on two simulated hosts.
#pragma once

#include <memory>

#include "nic/base/reactor.hpp"
#include "nic/base/timers.hpp"
#include "nic/cm/transport.hpp"
#include "settings/settings.hpp"

namespace anyverbs::nic::cm {

// The reactor must be open whenever the result is asked to listen or to reach a peer.
std::unique_ptr<Transport> make_local_transport(const settings::Settings& settings, Reactor& reactor,
                                                TimerQueue& timers, Receiver& receiver);

}  // namespace anyverbs::nic::cm
