// Records the messages of the connection manager within this host, as the management datagrams of a wire.
#pragma once

#include <memory>

#include "nic/cm/transport.hpp"

namespace anyverbs::nic {
class Core;
}

namespace anyverbs::nic::capture {

class File;

// As cm::make_local_transport().
std::unique_ptr<cm::Transport> make_recorded_transport(Core& core, File& file, cm::Receiver& receiver);

}  // namespace anyverbs::nic::capture
