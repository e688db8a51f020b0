// What the engine asks of the link to other hosts. All of it needs the engine's lock.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "nic/transport/link.hpp"

namespace anyverbs::nic {

class QueuePair;

class Wire {
public:
    virtual ~Wire() = default;

    // Null if there is no memory. The route of an unreliable queue pair serves only until the next call.
    virtual Route* route(const QueuePair& owner, const Path& path, std::uint32_t destination_qpn) noexcept = 0;
    // Sends what routes have been given, and any answer that is owed.
    virtual void flush() noexcept = 0;
    virtual bool progress(Look look) noexcept = 0;
    // Whether the program is polling, so that the NIC thread need not hear of every packet.
    virtual void set_polled(bool polled) noexcept = 0;

    // For a queue pair that has stopped sending, has stopped receiving, or is being reset or destroyed.
    virtual void forget_requests(std::uint32_t qpn) noexcept = 0;
    virtual void release_receives(std::uint32_t qpn) noexcept = 0;
    virtual void forget_peer(std::uint32_t qpn) noexcept = 0;

    // These two count their calls.
    virtual void join(const ibv_gid& group) = 0;
    virtual void leave(const ibv_gid& group) noexcept = 0;

    // The process is ending, and no kernel will tell its peers.
    virtual void say_goodbye() noexcept = 0;
};

// The processes of a host share a port by taking seats at it. A process's node must be one of its seat's.
struct SeatedWire {
    std::unique_ptr<Wire> wire;
    NodeChoice nodes;
};
SeatedWire make_wire(Engine& engine);

}  // namespace anyverbs::nic
