// A connectionless endpoint, in which one call is one work request. docs/endpoint.md is its reference.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "anyverbs/verbs/address.hpp"
#include "anyverbs/verbs/work.hpp"

namespace anyverbs {

enum class EndpointType : std::uint8_t {
    reliable,  // SRD on EFA, and DC on mlx5. Each message arrives at most once, in no promised order.
    datagram,  // UD on any device. Messages may be lost, and there are no reads or writes.
};

struct EndpointLimits {
    static constexpr std::uint32_t max_pieces = 2;  // Of a send. A read or write has one.

    Transport transport = Transport::ud;  // srd, dc_target or ud
    std::uint32_t max_message = 0;
    std::uint32_t max_read = 0;  // These two are 0 where there is no such operation.
    std::uint32_t max_write = 0;
    std::uint32_t max_inline = 0;
    std::uint32_t max_depth = 0;  // Of send_depth.
    std::uint32_t max_receive_pieces = max_pieces;
    bool rnr_retries = false;  // Whether EndpointOptions::rnr_retries can be changed.
    std::uint32_t max_receive_depth = 0;
};

// Throws EOPNOTSUPP, with the reason, if the device cannot have that type.
EndpointLimits endpoint_limits(const Device& device, EndpointType type, std::uint8_t port = 1);

// All that a peer needs to reach an endpoint.
struct EndpointAddress {
    static constexpr std::size_t serialized_size = 32;

    Transport transport = Transport::srd;  // As in EndpointLimits.
    Gid gid{};
    std::uint16_t lid = 0;
    std::uint32_t number = 0;        // Of the queue pair that takes messages.
    std::uint32_t write_number = 0;  // Of the one that takes writes with an immediate; 0 if that is the same.
    std::uint32_t key = 0;
    bool names_senders = false;  // DC: messages to it must say whom they are from.

    // The same bytes on every machine. parse() throws EBADMSG for anything else.
    [[nodiscard]] std::array<std::byte, serialized_size> serialize() const noexcept;
    static EndpointAddress parse(Bytes bytes);
    bool operator==(const EndpointAddress&) const = default;
};

std::string to_string(const EndpointAddress& address);

// A place in an AddressTable.
using Peer = std::uint64_t;
inline constexpr Peer unknown_peer = UINT64_MAX;

// The peers of one or more endpoints. Change it only while no other thread uses it or them.
class AddressTable : public Owner<ibv_pd> {
public:
    AddressTable() = default;
    explicit AddressTable(const ProtectionDomain& domain, EndpointType type = EndpointType::reliable,
                          const Path& path = {});

    // Takes the lowest free place, and sends nothing. An address that is there already keeps its place.
    Peer insert(const EndpointAddress& address);
    // Operations that are under way to it still end, perhaps as failures.
    void remove(Peer peer);
    [[nodiscard]] EndpointAddress address(Peer peer) const;
    [[nodiscard]] std::size_t size() const;
};

// The values are libfabric's completion flags.
enum class OperationKind : std::uint64_t {
    read = 0x104,
    write = 0x204,
    receive = 0x402,
    send = 0x802,
    remote_write = 0x2004,  // A peer's write with an immediate.
};

std::string to_string(OperationKind kind);

// All that the endpoint remembers of an operation. Lend it from the post until the event, to one operation at a time.
// Derive from it to keep state of your own.
struct OperationContext {
    OperationKind kind{};
    Peer peer = unknown_peer;
};

struct OperationOptions {
    OperationContext* context = nullptr;       // Without one, success is only counted. Failure always gives an event.
    std::optional<std::uint32_t> immediate{};  // For the peer's event, of a send or write.
    bool inlined = false;  // The bytes of a send or write are copied during the call, and need no key.
    bool more = false;     // Holds it back, for one doorbell with the next that lacks this.
};

struct EndpointEvent {
    OperationContext* context = nullptr;
    OperationKind kind{};
    Peer peer = unknown_peer;  // The destination, or the sender if the table has it.
    std::uint32_t length = 0;  // Of what arrived.
    std::optional<std::uint32_t> immediate{};
    Status status = Status::success;
    std::uint32_t vendor_status = 0;

    [[nodiscard]] bool ok() const noexcept { return status == Status::success; }
};

struct OperationCount {
    std::uint64_t succeeded = 0;
    std::uint64_t failed = 0;
};

struct EndpointOptions {
    std::uint32_t send_depth = 256;  // Sends, reads and writes under way, to all peers together.
    std::uint32_t receive_depth = 256;
    std::uint8_t rnr_retries = 7;   // When the peer has no receive posted; 7 is for ever.
    bool names_senders = true;      // Whether events say who sent a message. On DC that adds 8 bytes to each.
    std::uint32_t initiators = 64;  // DC: the most peers with operations under way. Each is made when first needed.
    // Whether a peer's write with an immediate consumes one of your receives. That saves a queue pair.
    bool writes_take_receives = false;
};

// One thread at a time may use it. Closing it, or exit(), gives the sends, reads and writes under way 2 seconds to end,
// and says on standard error if they do not. Once close() returns, the device has finished with its contexts and
// memory.
class Endpoint : public Owner<ibv_qp> {
public:
    Endpoint() = default;
    // It has the table's domain, type and path.
    explicit Endpoint(const AddressTable& peers, const EndpointOptions& options = {});

    [[nodiscard]] const EndpointAddress& address() const;
    [[nodiscard]] const EndpointLimits& limits() const;

    // These never wait. False means that there is no room: poll, and try again. A wrong peer or size throws. Either
    // way nothing was started. What was started ends exactly once, and the endpoint never repeats it.
    [[nodiscard]] bool send(Peer peer, const Pieces& from, const OperationOptions& options = {});
    [[nodiscard]] bool write(Peer peer, const Slice& from, const RemoteBuffer& to,
                             const OperationOptions& options = {});
    [[nodiscard]] bool read(Peer peer, const Slice& into, const RemoteBuffer& from,
                            const OperationOptions& options = {});
    [[nodiscard]] bool receive(const Pieces& into, OperationContext* context, bool more = false);
    // An inlined send with no context.
    [[nodiscard]] bool inject(Peer peer, Bytes message, std::optional<std::uint32_t> immediate = {}) {
        return send(peer, Slice::unregistered(message), {.immediate = immediate, .inlined = true});
    }
    // Hands the device all that `more` holds back. So does a call that finds no room.
    void flush();

    // Takes the events that are there, and returns how many.
    [[nodiscard]] std::size_t poll(std::span<EndpointEvent> into);
    // These poll for 50 microseconds and then sleep. A failure is returned like any other event.
    EndpointEvent next(Timeout timeout = forever);
    std::optional<EndpointEvent> try_next(Timeout timeout = no_wait);
    // For event loops: arm(), poll again, and only if that finds nothing sleep until descriptor() is readable.
    void arm();
    [[nodiscard]] int descriptor() const;

    // The operations that polling has seen end, with a context or without.
    [[nodiscard]] OperationCount count(OperationKind kind) const;
    // A sentence that names both ends, and for a failure its usual causes.
    [[nodiscard]] std::string describe(const EndpointEvent& event) const;
};

}  // namespace anyverbs
