// Ids, events and the usual steps towards a connection.
#pragma once

#include <gtest/gtest.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <string>

#include "support/device.hpp"
#include "support/processes.hpp"
#include "support/work.hpp"

// For what docs/connection-manager.md promises and a kernel does otherwise, or only after minutes.
#define ONLY_ON_ANYVERBS() \
    if (!on_anyverbs()) GTEST_SKIP() << "this is particular to anyverbs"

namespace anyverbs::test {

bool on_anyverbs();

// The errno of a call that should return -1, or 0 if it succeeded.
inline int failure(int result) { return result == -1 ? errno : result; }

class Ip {
public:
    Ip(const std::string& host, std::uint16_t port = 0);  // NOLINT(google-explicit-constructor)
    [[nodiscard]] sockaddr* get() const { return reinterpret_cast<sockaddr*>(&storage_); }

private:
    mutable sockaddr_storage storage_{};  // librdmacm takes no const addresses.
};

// An IPv4 address of the first device.
std::string local_host();
// The address of the process at the other end of a test, which differs only when the suite has two hosts.
std::string peer_host();
std::string host_of(const sockaddr* address);
std::uint16_t port_of(rdma_cm_id* id);

struct Release {
    void operator()(rdma_cm_id* id) const { rdma_destroy_ep(id); }
    void operator()(rdma_cm_event* event) const { rdma_ack_cm_event(event); }
    void operator()(rdma_event_channel* channel) const { rdma_destroy_event_channel(channel); }
    void operator()(rdma_addrinfo* info) const { rdma_freeaddrinfo(info); }
};
using Id = std::unique_ptr<rdma_cm_id, Release>;
using Event = std::unique_ptr<rdma_cm_event, Release>;

// An event channel. Declare it before its ids.
class Events {
public:
    Events();
    [[nodiscard]] rdma_event_channel* get() const { return channel_.get(); }

    // Waits for the next event other than TIMEWAIT_EXIT, unless that is wanted, and gives up on the wrong type.
    Event expect(rdma_cm_event_type type, Here here = Here()) const;  // NOLINT(modernize-use-nodiscard)
    [[nodiscard]] bool stays_quiet() const { return !readable_within(a_while, channel_->fd); }

    [[nodiscard]] Id create(rdma_port_space space = RDMA_PS_TCP) const;
    [[nodiscard]] Id bound(const Ip& address, rdma_port_space space = RDMA_PS_TCP, Here here = Here()) const;
    [[nodiscard]] Id listener(const Ip& address = local_host(), rdma_port_space space = RDMA_PS_TCP) const;
    // An id that is ready to connect.
    [[nodiscard]] Id routed(const Ip& destination, rdma_port_space space = RDMA_PS_TCP) const;
    void resolve(rdma_cm_id* id, const Ip& destination) const;
    // The new id of the next request.
    [[nodiscard]] Id request(Here here = Here()) const;

    // Each tells or hears the port, and returns an established id with a queue pair.
    [[nodiscard]] Id serve(Channel& client, const std::string& host = local_host()) const;
    [[nodiscard]] Id dial(Channel& server, const std::string& host = peer_host()) const;

private:
    std::unique_ptr<rdma_event_channel, Release> channel_;
};

// Both ends of a request in one process, each with a channel of its own, and no queue pairs.
struct BothEnds {
    BothEnds();
    // Leaves the server's ESTABLISHED to be fetched.
    void accept() const;
    void establish() const;

    Events server;
    Events client;
    Id listener = server.listener();
    Id active = client.routed({local_host(), port_of(listener.get())});
    Id passive;
};

ibv_qp_init_attr queue_pair_for(ibv_qp_type type);
void create_queue_pair(rdma_cm_id* id, Here here = Here());
ibv_qp_attr attributes_of(ibv_qp* qp);
// For an id without a queue pair, whose number nobody will use.
rdma_conn_param* nominal_parameters();
rdma_conn_param carrying(Bytes private_data);
Bytes private_data_of(const Event& event);

// Sends one message each way, through the inline helpers, and checks both. Leaves nothing outstanding.
void exchange_messages(rdma_cm_id* id, Channel& peer);

}  // namespace anyverbs::test
