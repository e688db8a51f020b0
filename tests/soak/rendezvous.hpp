// One end's dealings with the connection manager. End 0 listens and accepts, and end 1 connects. No call waits.
#pragma once

#include <netinet/in.h>

#include <cstdint>

#include "cm/ids.hpp"
#include "soak/board.hpp"

namespace anyverbs::soak {

class Rendezvous {
public:
    Rendezvous(const test::Device& device, const Lane& lane, unsigned end);

    [[nodiscard]] sockaddr_in address() const { return address_; }
    // Takes the queue pair to RTS. Returns whether the connection is established.
    bool connect(ibv_qp* qp, const Card& peer);
    [[nodiscard]] bool is_established() const { return established_; }
    // For a time at which neither end can have disconnected.
    void expect_connected();
    // One end disconnects, and the other answers. Returns whether this end has heard of the disconnection.
    bool disconnect();

private:
    void take_events();
    void handle(const rdma_cm_event& event);
    void accept();
    bool bring_to(ibv_qp_state state);
    // A call may fail only after a disturbance.
    bool succeeds(int result, const char* call) const;
    [[nodiscard]] rdma_conn_param parameters() const;
    [[nodiscard]] bool is_from_peer(const rdma_cm_event& event) const;

    const Lane& lane_;
    unsigned end_;
    std::uint64_t greeting_;  // The private data that this end sends.
    sockaddr_in address_;
    test::Events events_;
    test::Id listener_;
    test::Id id_;
    ibv_qp* qp_ = nullptr;
    std::uint32_t peers_qp_ = 0;
    bool established_ = false;
    bool has_called_disconnect_ = false;
    bool disconnected_ = false;
};

}  // namespace anyverbs::soak
