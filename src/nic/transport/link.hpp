// What a worker asks of a link. A link moves requests and verdicts, and asks the responder's rules for each verdict.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "nic/base/intrusive_list.hpp"
#include "nic/memory/io_vector.hpp"
#include "nic/protocol/key_record.hpp"
#include "nic/protocol/request.hpp"
#include "nic/protocol/responder_record.hpp"
#include "nic/protocol/work.hpp"

namespace anyverbs::nic {

class QpContext;
struct Cookie;

// Whatever hands work to routes. It is on at most one list: its worker's runnable ones, or those that wait for room.
class Sender : public ListLink<Sender> {
public:
    // Does what can be done now, up to a bound, and sees to it that the rest will be.
    virtual void run() noexcept = 0;
    // For a route that keeps no copy of a segment in flight: a part of its local memory. Explains a failure.
    virtual bool find_memory(const Cookie& cookie, std::uint32_t offset, std::uint32_t length,
                             IoVector& iov) noexcept = 0;

protected:
    ~Sender() = default;
};

// No request is offered to a link in longer segments, which bounds the time for which one holds a worker's lock.
inline constexpr std::uint32_t max_segment = 1 << 20;

// Comes back with the verdict on a segment.
struct Cookie {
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

    [[nodiscard]] Cookie cookie() const noexcept {
        return {qpn_of(request.source), epoch, work, request.psn, request.offset, request.length};
    }

    Request request;  // The route lowers its length to what it has carried.
    IoVector local;   // The source, or the destination if the request fetches.
    Sender& sender;
    std::uint32_t epoch;
    std::uint32_t work;
    bool alone;                 // The sender has nothing in flight, or promises no order.
    bool has_company = false;   // The program does not wait for each request before it posts the next.
    bool is_duplicate = false;  // Nobody will try it again, so it should go even where others would wait.
};

enum class SendStatus : std::uint8_t {
    finished,     // It has taken effect, or is a datagram on its way.
    in_flight,    // A verdict will come, in order, through Requester::settle().
    when_alone,   // There is a better way for it, once nothing is in flight.
    when_roomy,   // The route has kept the sender, and will make it runnable.
    unreachable,  // Nothing is there.
    lost,         // The hooks have dropped this try.
    faulted,      // The local memory has been unmapped or protected since it was registered.
};

// The way to one destination.
class Route {
public:
    virtual SendStatus transmit(Transfer& transfer) noexcept = 0;

protected:
    ~Route() = default;
};

// One of a batch of RC writes, or of reads, that have the same rkey.
struct BatchEntry {
    std::byte* local;
    std::uint64_t remote_address;
    std::uint32_t length;
};

inline constexpr std::size_t most_in_batch = 64;

class LocalRoute;

// A route that is kept for the next request. It is empty again once the route has gone.
class RouteCache : public ListLink<RouteCache> {
public:
    [[nodiscard]] LocalRoute* get() const noexcept { return route_; }
    void keep(LocalRoute& route) noexcept;
    void reset() noexcept {
        route_ = nullptr;
        unlink();
    }

private:
    LocalRoute* route_ = nullptr;
};

// A route of the local link has quicker forms for a whole small message that lies in one piece. It may decline, having
// done nothing. The link defines them; they are not virtual, so that they can be inlined when the library is linked.
class LocalRoute : public Route {
public:
    // A slot that has the bytes of a request, and is not yet shown to the peer.
    struct Staged {
        void* slot;  // Null if the route declines.
        std::uint32_t index;
        std::uint32_t outstanding;
    };

    // For the cookie. References, so that each is loaded only where it is stored.
    struct Holder {
        const std::uint32_t& qpn;
        const std::uint32_t& epoch;
        const std::uint32_t& index;
        const std::uint32_t& psn;
    };

    // Three steps, so that the caller has to keep little across each. After the second the request is in flight.
    // `pattern` has the connection's fields, and those of the destination if it is addressed.
    template <ShortForm form>
    Staged stage(const std::byte* bytes, std::uint32_t length, std::uint32_t key) noexcept;
    template <ShortForm form>
    void send(Staged staged, const Request& pattern, const ShortWork& work, const Holder& holder) noexcept;
    void notify(ShortForm form) noexcept;

    // The RC write, which is alone, is then finished.
    bool write_fast(const Request& request, const std::byte* bytes) noexcept;
    // Whether writes or reads with that rkey would now take a system call each.
    bool wants_batch(std::uint32_t key, bool has_company) noexcept;
    // For a sender that has nothing in flight. Gives how many of them are finished, and moves the PSN past those.
    std::size_t copy_batch(Request& request, std::span<const BatchEntry> batch) noexcept;

protected:
    virtual ~LocalRoute() {
        while (RouteCache* cache = caches_.first()) cache->reset();
    }

private:
    friend class RouteCache;
    IntrusiveList<RouteCache> caches_;
};

inline void RouteCache::keep(LocalRoute& route) noexcept {
    route_ = &route;
    route.caches_.push_back(*this);
}

// A program's poll may miss what has only just come, since it will poll again. The NIC thread and control calls may
// not.
enum class PollMode : std::uint8_t { quick, thorough };

// What has just been closed to peers. A member left at zero matches nothing.
struct Revoked {
    std::uint32_t qpn = 0;
    std::uint32_t key = 0;
    std::uint64_t address = 0;  // Of the key's memory.
    std::uint64_t length = 0;
    bool shared_queue = false;      // Any that XRC requests can name.
    bool keeps_connection = false;  // The queue pair will go on from the same sequence number.
    std::uint64_t since_ns = now_ns();

    [[nodiscard]] bool covers(std::uint32_t user_qpn, std::uint64_t used_address) const noexcept {
        return user_qpn == qpn || used_address - address < length;
    }
};

// One worker's use of one medium. All of it needs that worker's lock, and none of it waits for a peer.
class Link {
public:
    virtual ~Link() = default;

    // The way to a queue pair at the end of a path, or null. That of an unreliable one serves only until the next call.
    virtual Route* route(const QpContext& from, const Path& path, std::uint32_t qpn) noexcept = 0;
    // Serves requests and delivers verdicts, a bounded number of each. False if there were none.
    virtual bool progress(PollMode mode) noexcept = 0;
    // Sends what routes have been given, and any answer that is owed.
    virtual void flush() noexcept {}
    // The errno with which the system has lately refused to send, or zero.
    [[nodiscard]] virtual int last_send_error() const noexcept { return 0; }
    // Whether the program is polling, so that the NIC thread need not hear of every packet.
    virtual void set_polled(bool /*polled*/) noexcept {}

    // These two are called again until they are true: no peer is still acting on what has been closed, and nothing
    // that the queue pair sent before that time can still take effect.
    virtual bool revoke(const Revoked& /*revoked*/) noexcept { return true; }
    virtual bool recall(std::uint32_t qpn, std::uint64_t since_ns) noexcept = 0;
    // For a queue pair that has stopped receiving, and for one that is being reset or destroyed.
    virtual void release_receives(std::uint32_t /*qpn*/) noexcept {}
    virtual void forget_peer(std::uint32_t /*qpn*/) noexcept {}

    // These two count their calls.
    virtual void join(const ibv_gid& group) = 0;
    virtual void leave(const ibv_gid& group) noexcept = 0;
    // The process is ending, and no kernel will tell its peers.
    virtual void say_goodbye() noexcept {}
};

// The fast path's way into the link between the processes of a host. As with LocalRoute, that link defines these.
class LocalLink : public Link {
public:
    // As progress().
    bool poll(PollMode mode) noexcept;
    // Null unless it is sure to be the route that route() would give from now on.
    [[nodiscard]] LocalRoute* known_route_to(std::uint32_t qpn) const noexcept;
    // Whether more messages may have arrived than there are receives. The first is quicker, and more often wrong.
    [[nodiscard]] bool may_outnumber(std::uint32_t receives) const noexcept;
    [[nodiscard]] bool outnumbers(std::uint32_t receives) noexcept;
    // A proxy has served some of its channels.
    void after_proxy() noexcept;
};

}  // namespace anyverbs::nic
