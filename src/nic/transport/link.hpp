// What the engine asks of a link. A link moves requests and verdicts; it knows none of the verbs rules.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "nic/base/intrusive_list.hpp"
#include "nic/memory/key_record.hpp"
#include "nic/memory/pieces.hpp"
#include "nic/transport/request.hpp"
#include "nic/transport/responder_record.hpp"

namespace anyverbs::nic {

class Engine;
struct Ticket;

// Whatever hands work to routes. It is on at most one list: the engine's runnable ones, or those that wait for room.
class Sender : public ListLink<Sender> {
public:
    // Does what can be done now, up to a bound, and sees to it that the rest will be.
    virtual void run() noexcept = 0;
    // For a route that keeps no copy of a segment in flight: a part of its local memory. Explains a failure.
    virtual bool find_memory(const Ticket& ticket, std::uint32_t offset, std::uint32_t length,
                             Pieces& pieces) noexcept = 0;

protected:
    ~Sender() = default;
};

// No request is offered to a link in longer segments, which bounds the time for which one holds the engine's lock.
inline constexpr std::uint32_t max_segment = 1 << 20;

inline constexpr std::uint32_t max_at_once = 4096;

// Comes back with the verdict on a segment.
struct Ticket {
    std::uint32_t qpn;
    std::uint32_t epoch;
    std::uint32_t index;
    std::uint32_t psn;
    std::uint32_t offset;
    std::uint32_t length;
};

struct Transfer {
    Transfer(const Request& pattern, Sender& by, std::uint32_t its_epoch, std::uint32_t its_work,
             bool overtakes_nothing) noexcept
        : request(pattern), sender(by), epoch(its_epoch), work(its_work), alone(overtakes_nothing) {}

    [[nodiscard]] Ticket ticket() const noexcept {
        return {qpn_of(request.source), epoch, work, request.psn, request.offset, request.length};
    }

    Request request;  // The route lowers its length to what it has carried.
    Pieces local;     // The source, or the destination if the request fetches.
    Sender& sender;
    std::uint32_t epoch;
    std::uint32_t work;
    bool alone;  // The sender has nothing in flight, or promises no order.
};

enum class Carried : std::uint8_t {
    finished,     // It has taken effect, or is a datagram on its way.
    in_flight,    // A verdict will come, in order, through Requester::settle().
    when_alone,   // There is a better way for it, once nothing is in flight.
    when_roomy,   // The route has kept the sender, and will make it runnable.
    unreachable,  // Nothing is there.
    faulted,      // The local memory has been unmapped or protected since it was registered.
};

// The way to one destination.
class Route {
public:
    virtual Carried carry(Transfer& transfer) noexcept = 0;

protected:
    ~Route() = default;
};

// A route of the local link has quicker forms for a whole small message that lies in one piece. It may decline, having
// done nothing. The link defines them; they are not virtual, so that they can be inlined when the library is linked.
class LocalRoute : public Route {
public:
    // The RC send is then in flight, as `work` of that epoch.
    bool send_at_once(const Request& request, const std::byte* bytes, std::uint32_t epoch, std::uint32_t work) noexcept;
    // The same for a DC or SRD send.
    bool send_addressed_at_once(const Request& request, const std::byte* bytes, std::uint32_t epoch,
                                std::uint32_t work) noexcept;
    // The RC write, which is alone, is then finished.
    bool write_at_once(const Request& request, const std::byte* bytes) noexcept;

protected:
    ~LocalRoute() = default;
};

// Whether a peer that has left us work must wake our NIC thread. The bits above these count the thread's sleeps, so
// that each peer wakes it once for each.
enum class Attention : std::uint32_t {
    asleep,  // It must.
    awake,   // The thread will look again before it sleeps.
    polled,  // The program is polling, and the thread looks once a tick in case it stops.
};
inline constexpr std::uint32_t attention_values = 4;
constexpr Attention attention_in(std::uint32_t word) noexcept { return Attention{word % attention_values}; }

// A program's poll may miss what has only just come, since it will poll again. The NIC thread and control calls may
// not.
enum class Look : std::uint8_t { quick, thorough };

// What has just been closed to peers. A member left at zero matches nothing.
struct Revoked {
    std::uint32_t qpn = 0;
    std::uint32_t key = 0;
    std::uint64_t address = 0;  // Of the key's memory.
    std::uint64_t length = 0;
    bool shared_queue = false;  // Any that XRC requests can name.

    [[nodiscard]] bool covers(std::uint32_t user_qpn, std::uint64_t used_address) const noexcept {
        return user_qpn == qpn || used_address - address < length;
    }
};

class Link {
public:
    virtual ~Link() = default;

    [[nodiscard]] virtual std::uint32_t node() const noexcept = 0;
    // The way to the process that owns a queue number, or null if there is none.
    LocalRoute* route_to(std::uint32_t number) noexcept {
        LocalRoute* known = known_route_to(number);
        return rarely(known == nullptr) ? connect(node_of(number)) : known;
    }
    [[nodiscard]] LocalRoute* known_route_to(std::uint32_t number) const noexcept { return routes_[node_of(number)]; }
    // Serves requests and delivers verdicts, a bounded number of each. False if there were none.
    virtual bool progress(Look look) noexcept = 0;

    virtual std::atomic<std::uint32_t>& attention() noexcept = 0;
    // Peers take the end of the calling thread for the end of this process.
    virtual void vouch_with_this_thread() noexcept = 0;

    virtual ResponderRecord& queue_pair_record(std::uint32_t index) noexcept = 0;
    virtual SharedQueueRecord& shared_queue_record(std::uint32_t index) noexcept = 0;
    struct ForeignRecord {
        std::shared_ptr<ResponderRecord> record;  // Null if the owner is gone...
        bool pending;                             // ...or has not answered yet.
    };
    virtual ForeignRecord foreign_record(std::uint32_t qpn) noexcept = 0;
    // As the process of that queue pair shows it, for an explanation.
    virtual std::optional<KeyRecord> foreign_key(std::uint32_t qpn, std::uint32_t key) noexcept = 0;

    virtual void publish(const KeyRecord& record) noexcept = 0;
    // These two return once no peer is still touching memory on the strength of what has been taken away.
    virtual void withdraw(const KeyRecord& record) noexcept = 0;
    virtual void revoke(const Revoked& revoked) noexcept = 0;
    // For a queue pair that has stopped: returns once nothing that it has sent can still take effect.
    virtual void recall(std::uint32_t qpn) noexcept = 0;
    // The share's serial number will not be used again.
    virtual void forget_share(std::uint32_t serial) noexcept = 0;

    // Introduces this process to all others that use multicast. Drops the engine's lock while it waits for them.
    virtual void meet_multicast_peers() = 0;
    virtual void count_member(const ibv_gid& group, int change) noexcept = 0;
    virtual Route& multicast_route() noexcept = 0;

    // As route_to(), but refuses if this process lacks the means to try.
    virtual LocalRoute* meet(std::uint32_t number) = 0;

protected:
    virtual LocalRoute* connect(std::uint32_t node) noexcept = 0;

    std::array<LocalRoute*, node_count> routes_{};
};

// The nodes that leave this remainder.
struct NodeChoice {
    std::uint32_t modulus = 1;
    std::uint32_t remainder = 0;
};

std::unique_ptr<Link> make_local_link(Engine& engine, NodeChoice nodes);

}  // namespace anyverbs::nic
