// What the connection state machine needs from a link: ports, and delivery that is reliable and in order.
// Everything here runs under the control lock.
#pragma once

#include <cstdint>
#include <memory>

#include "nic/cm/address.hpp"
#include "nic/cm/message.hpp"

namespace anyverbs::nic::cm {

// Another connection manager. Messages already sent to it are delivered even after the last reference has gone.
class Peer {
public:
    virtual ~Peer() = default;
    virtual void send(const Message& message) noexcept = 0;
    // Hands over now what has arrived from it.
    virtual void catch_up() = 0;
};

class Receiver {
public:
    virtual ~Receiver() = default;
    virtual void received(const std::shared_ptr<Peer>& peer, const Message& message) = 0;
    // Comes after the peer's last message.
    virtual void lost(const Peer& peer) = 0;
    // It has left a message unanswered for too long.
    virtual void timed_out(const Peer& peer) = 0;
    [[nodiscard]] virtual bool is_connected(const Peer& peer) const noexcept = 0;
};

struct Service {
    rdma_port_space space;
    Address address;
};

enum class PortUse : std::uint8_t {
    exclusive,
    shared,    // With other shared bindings, until one listens.
    outgoing,  // Only ever the source of a connection.
};

// Holds a port for as long as it lives.
class Binding {
public:
    virtual ~Binding() = default;
    [[nodiscard]] virtual std::uint16_t port() const noexcept = 0;
    virtual void listen(bool ipv6_only) = 0;
    // Promises never to listen, which may make the port cheaper to hold.
    virtual void turn_outgoing() noexcept = 0;
};

struct Contact {
    std::shared_ptr<Peer> peer;  // Null if nobody listens.
    bool remembered;             // It listened earlier, and may have given the port up since.
};

class Transport {
public:
    virtual ~Transport() = default;
    // Port 0 picks a free one.
    virtual std::unique_ptr<Binding> bind(const Service& service, PortUse use, bool ipv6_only) = 0;
    // Never answers with `outdated` from memory.
    virtual Contact reach(const Service& service, const Peer* outdated) = 0;
    // Drops every peer, and tells neither it nor the receiver.
    virtual void drop_peers() noexcept = 0;
};

}  // namespace anyverbs::nic::cm
