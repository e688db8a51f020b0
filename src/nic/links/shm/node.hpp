// This process among the others of its host: its node numbers, its file, and its connections to them.
#pragma once

#include <linux/futex.h>

#include <atomic>
#include <bitset>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "nic/base/rendezvous.hpp"
#include "nic/links/shm/inbound.hpp"
#include "nic/links/shm/introductions.hpp"
#include "nic/links/shm/outbound.hpp"
#include "nic/links/shm/shm_link.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::shm {

class Node;

// The nodes that leave this remainder.
struct NodeChoice {
    std::uint32_t modulus = 1;
    std::uint32_t remainder = 0;
};

// A connection that we have made to a node, with the channels of all our workers to it.
struct Outgoing {
    Outgoing(Node& own, Descriptor socket, std::uint32_t to);

    std::uint32_t node;
    PeerProcess peer;
    NodeRecords* records = nullptr;  // Null until it has been met, and if its directory could not be mapped.
    std::vector<std::unique_ptr<Outbound>> channels;
};

// One that a peer has made to us.
struct Incoming {
    Incoming(Node& own, Descriptor socket);

    std::uint32_t node = 0;
    PeerProcess peer;
    Introduction welcome{peer, {}};
    std::vector<std::unique_ptr<Inbound>> channels;
    std::unordered_set<std::uint32_t> lent_shares;
};

// Any worker may read it. What changes it needs all workers.
class Node final : public Fabric {
public:
    Node(Core& core, NodeChoice choice);

    ForeignRecord foreign_record(std::uint32_t qpn) noexcept override;
    std::optional<KeyRecord> foreign_key(std::uint32_t qpn, std::uint32_t key) noexcept override;
    [[nodiscard]] Directory& directory() noexcept override { return file_.directory(); }
    std::uint32_t claim_node() override;
    void meet(Worker& from, std::uint32_t qpn) override;
    bool meet_multicast_peers() override;
    void forget_share(std::uint32_t serial) noexcept override;

    // Peers take the end of the calling thread for the end of this process.
    void vouch_with_this_thread() noexcept;
    // Before the workers' links go.
    void close_connections() noexcept;

    [[nodiscard]] std::uint32_t number() const noexcept { return core_.queues.node(); }
    [[nodiscard]] OwnFile& file() noexcept { return file_; }
    [[nodiscard]] Introductions& introductions() noexcept { return introductions_; }
    // The nodes that may have members of the group.
    [[nodiscard]] std::bitset<node_count> members_of(const ibv_gid& group) const noexcept;

    // Null if nobody has that node.
    Outgoing* connect(std::uint32_t node);
    Outbound& open_channel(Outgoing& connection, ShmLink& from, std::uint32_t first_qpn);
    // From any worker. Meets a peer whose answer has come, or with `by_force` one that has not answered, if it can.
    void hurry(Outgoing& connection, bool by_force) noexcept;

    std::atomic<unsigned> wide_rings{0};
    ProxyTurns proxy_turns;

private:
    friend Outgoing;
    friend Incoming;

    struct Listener {
        Descriptor socket;
        std::optional<Watch> watch;
    };

    void listen();
    void accept();
    // From any worker. `pending` if it cannot be tried now.
    Outgoing* reach(std::uint32_t node, bool& pending) noexcept;
    bool on_message(Outgoing& connection, const Message& message, const Descriptor& file) noexcept;
    bool on_message(Incoming& connection, const Message& message, const Descriptor& file) noexcept;
    void attach_channel(Incoming& connection, const Message& hello, const Descriptor& file);
    void lend_share(Incoming& connection, const Message& wish) const;
    void close(Outgoing& connection) noexcept;
    void close(Incoming& connection) noexcept;

    Core& core_;
    NodeChoice choice_;
    Rendezvous rendezvous_;
    OwnFile file_;
    CounterMemory::Sharing counters_{core_.counters, file_.place_of_counters()};
    Introductions introductions_;
    robust_list_head robust_head_{};
    robust_list robust_entry_{};
    std::list<Listener> listeners_;
    Timer accept_retry_;
    std::unordered_map<std::uint32_t, Outgoing> outgoing_;
    std::unordered_map<const Incoming*, std::unique_ptr<Incoming>> incoming_;
    Descriptor multicast_mark_;
    std::vector<std::uint32_t> awaited_;
};

}  // namespace anyverbs::nic::shm
