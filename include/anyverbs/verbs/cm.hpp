// The RDMA connection manager: queue pairs that find each other by IP address and port.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "anyverbs/verbs/queue_pair.hpp"

struct rdma_cm_id;
struct rdma_event_channel;

namespace anyverbs {

struct SocketAddress {
    std::string host;  // Numeric. Empty if there is no address yet.
    std::uint16_t port = 0;

    bool operator==(const SocketAddress&) const = default;
};

// "127.0.0.1:7471" or "[::1]:7471".
std::string to_string(const SocketAddress& address);

namespace cm {

// The open devices that ids use. Objects for an id must be made on these, not on those of Device::open().
std::vector<Device> devices();

// The values are those of rdma_port_space. `tcp` is for RC and `udp` for UD.
enum class PortSpace { ipoib = 0x0002, tcp = 0x0106, udp = 0x0111, ib = 0x013f };

// The values are those of rdma_cm_event_type.
enum class EventType {
    address_resolved,
    address_error,
    route_resolved,
    route_error,
    connect_request,
    connect_response,
    connect_error,
    unreachable,
    rejected,
    established,
    disconnected,
    device_removal,
    multicast_join,
    multicast_error,
    address_change,
    timewait_exit,
};

std::string to_string(EventType type);

struct Parameters {
    // At most 56 bytes to connect and 196 to accept; for UD, 180 and 136. It may arrive padded with zeros.
    std::vector<std::byte> private_data{};
    // Reads and atomics in flight towards us and from us. 255 is the most that the device and the request allow.
    std::uint8_t responder_resources = 255;
    std::uint8_t initiator_depth = 255;
    std::uint8_t retries = 7;
    std::uint8_t rnr_retries = 7;  // 7 is for ever.
    // The number of an external queue pair, for an id that has none of its own.
    std::uint32_t queue_pair = 0;
};

struct Event;
class EventChannel;

// An id made with a channel is event-driven: each step starts, returns, and ends with an event there. Its timeouts are
// unused. One made without is synchronous: each step waits, and throws if it fails. After ETIMEDOUT, or with `no_wait`
// (which never throws that), the step goes on and try_finish() waits for it.
//
// A host is a name or a numeric address; looking a name up blocks. An empty destination is this machine.
class Id : public Owner<rdma_cm_id> {
public:
    Id() = default;
    explicit Id(PortSpace space);
    explicit Id(const EventChannel& channel, PortSpace space = PortSpace::tcp);

    // The passive side. An empty host is every IPv4 address, and port 0 is any free port.
    void bind(std::string_view host, std::uint16_t port);
    void listen(int backlog = 128);
    // Synchronous only: the id of the next request. Its last_event() is the request.
    Id next_request(Timeout timeout = forever);
    std::optional<Id> try_next_request(Timeout timeout = no_wait);
    void accept(const Parameters& parameters = {}, Timeout timeout = forever);
    void reject(Bytes private_data = {});

    // The active side. Each resolution gives up after 2 seconds. bind() first to choose the source.
    void resolve_address(std::string_view host, std::uint16_t port, Timeout timeout = forever);
    void resolve_route(Timeout timeout = forever);
    void connect(const Parameters& parameters = {}, Timeout timeout = forever);

    // Flushes the id's own queue pair and tells the peer, who must disconnect too. Does not wait.
    void disconnect();

    // UD. The id's own queue pair is attached to the group unless `send_only`.
    void join_multicast(std::string_view group, bool send_only = false, Timeout timeout = forever);
    void leave_multicast(std::string_view group);

    // Synchronous only. Whether the step under way has ended; throws if it failed.
    bool try_finish(Timeout timeout = no_wait);
    // The event that ended the latest step: the peer's private data, or where to send datagrams.
    [[nodiscard]] const Event& last_event() const;
    // An event that no step waits for, such as `disconnected`.
    std::optional<Event> try_next_event(Timeout timeout = no_wait);
    // Of the id's channel: readable while an event waits.
    [[nodiscard]] int descriptor() const;

    // The id's own queue pair, which the connection manager moves through its states. The port space decides its
    // transport, and only the depths, sizes, shared_receives and for RC mlx5_flags of `options` count. What is not
    // given is made.
    QueuePair& create_queue_pair(const QueuePairOptions& options = {}, const ProtectionDomain* domain = nullptr,
                                 const CompletionQueue* sends = nullptr, const CompletionQueue* receives = nullptr);
    // These throw EINVAL until there is one. The references last until the id is closed.
    [[nodiscard]] QueuePair& queue_pair() const;
    [[nodiscard]] CompletionQueue& send_completions() const;
    [[nodiscard]] CompletionQueue& receive_completions() const;

    // For an external queue pair: takes it to `state`, by way of those between, with the attributes of this connection.
    // The passive side does so before accept(); the active side after `connect_response`, and then calls establish().
    void move_to(QueuePair& external, State state) const;
    // The attributes and mask of one such step, for QueuePair::modify().
    [[nodiscard]] std::pair<ibv_qp_attr, int> attributes_for(State state) const;
    void establish();

    // These need a device, which an id gets from resolving, from a request, or from binding to one address.
    [[nodiscard]] Device device() const;
    // Another owner of its queue pair's domain; or, before there is one, of the domain that the device's ids share.
    [[nodiscard]] ProtectionDomain domain() const;
    // Named for what the peer may do.
    [[nodiscard]] MemoryRegion register_for_messages(MutableBytes memory) const { return {domain(), memory}; }
    [[nodiscard]] MemoryRegion register_for_read(MutableBytes memory) const {
        return {domain(), memory, Access::local_write | Access::remote_read};
    }
    [[nodiscard]] MemoryRegion register_for_write(MutableBytes memory) const {
        return {domain(), memory, Access::local_write | Access::remote_write};
    }

    // To the id's own queue pair; a receive goes to its shared receive queue if it has one.
    Posted post(const Work& work) noexcept;
    Posted post(Receive receive) noexcept;

    [[nodiscard]] SocketAddress local_address() const;
    [[nodiscard]] SocketAddress peer_address() const;
    [[nodiscard]] PortSpace port_space() const;

    // Set these before binding or resolving.
    void set_reuse_address(bool on);
    void set_type_of_service(std::uint8_t value);
    void set_ack_timeout(std::uint8_t exponent);
};

// A copy of an event, which has been acknowledged.
struct Event {
    EventType type{};
    int status = 0;  // A negative errno, or for `rejected` the transport's reason.
    const rdma_cm_id* id =
        nullptr;            // The raw() of the id that it is about, to compare with: for a request, the listener.
    Id request;             // Of a `connect_request`: the new id. Dropping it rejects the request.
    Parameters parameters;  // The peer's.

    // For UD, after `established` or `multicast_join`: where to send.
    ibv_ah_attr route{};
    std::uint32_t number = 0;
    std::uint32_t key = 0;
    [[nodiscard]] AddressHandle destination(const ProtectionDomain& domain) const {
        return {domain, route, number, key};
    }

    // Throws if it reports a failure: ECONNREFUSED for `rejected`.
    void check() const;
};

class EventChannel : public Owner<rdma_event_channel> {
public:
    static EventChannel open();

    Event next_event(Timeout timeout = forever);
    std::optional<Event> try_next_event(Timeout timeout = no_wait);
    // Readable while an event waits.
    [[nodiscard]] int descriptor() const;
};

}  // namespace cm
}  // namespace anyverbs
