// The queues of one end of a session. Behind this are verbs objects, the rings of DevX, or a raw packet queue pair.
#pragma once

#include <cstdint>
#include <span>

#include "soak/board.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::soak {

// A device, with what all the sessions of a process share on it.
struct Adapter : test::Device {
    explicit Adapter(Nic nic) : Device(static_cast<int>(nic)), hub(create_cq(1)) {}

    test::Owned<ibv_cq> hub;  // Sessions that are joined to it are thereby joined to each other.
};

// Receives have the identifiers from here on, since a failed completion has no opcode to tell them by.
inline constexpr std::uint64_t first_receive_id = std::uint64_t{1} << 32;

class Queues {
public:
    Queues() = default;
    Queues(const Queues&) = delete;
    Queues& operator=(const Queues&) = delete;
    virtual ~Queues() = default;

    // Fills in where the peer finds these queues.
    virtual void describe(Card& card) const = 0;
    // Never waits, and is called until it returns true.
    virtual bool connect(const Card& peer) = 0;

    virtual void post(const Operation& operation, test::Pieces pieces, test::Remote remote, bool fenced) = 0;
    virtual void post_receive(ibv_sge place, std::uint32_t slot) = 0;
    virtual std::size_t poll(std::span<ibv_wc> completions) = 0;
    // Asks for an event, and returns the descriptor that will announce it, or -1 if there are no events.
    virtual int arm() { return -1; }
    virtual void take_event() {}
    // Makes the NIC put the worker of these queues in one group with that of the hub. Only verbs can.
    virtual void join_hub() {}

    virtual void move_to(ibv_qp_state state) = 0;
    virtual void destroy_queue_pairs() = 0;
};

}  // namespace anyverbs::soak
