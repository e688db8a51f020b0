// Connection management between hosts, by the standard messages on QP 1.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "nic/cm/transport.hpp"

namespace anyverbs::nic {
class Engine;
}
namespace anyverbs::nic::roce {
class RoceLink;
struct Ends;
struct Packet;
}  // namespace anyverbs::nic::roce

namespace anyverbs::nic::cm {

// It leaves ports, and the peers of this host, to `local`. A process has one at a time.
std::unique_ptr<Transport> make_wire_transport(std::unique_ptr<Transport> local, Engine& engine, Receiver& receiver);

// These two work in a process that has no ids too. `bytes` is the whole packet, for passing it on.
void take_management(roce::RoceLink& link, const roce::Ends& ends, const roce::Packet& packet,
                     std::span<const std::byte> bytes, bool forwarded);
// False unless the packet is a connection request, and some process listens for it.
bool pass_to_listener(roce::RoceLink& link, const roce::Ends& ends, std::span<const std::byte> bytes) noexcept;
void on_port_closed(const ibv_gid& host);
void disconnect_all_on_wire() noexcept;

}  // namespace anyverbs::nic::cm
