// Connection management between the processes of one host, over Unix sockets.
#pragma once

#include <memory>
#include <string_view>

#include "nic/base/reactor.hpp"
#include "nic/base/timers.hpp"
#include "nic/cm/transport.hpp"

namespace anyverbs::nic::cm {

// The reactor must be open whenever the result is asked to listen or to reach a peer.
std::unique_ptr<Transport> make_local_transport(std::string_view fabric, Reactor& reactor, TimerQueue& timers,
                                                Receiver& receiver);

}  // namespace anyverbs::nic::cm
