// What lies behind an Endpoint: its queues, and the room in them.
#pragma once

#include <algorithm>
#include <bit>
#include <deque>
#include <exception>
#include <functional>

#include "api/endpoint/peers.hpp"
#include "api/lingering.hpp"
#include "api/waiting.hpp"

namespace anyverbs::detail {

inline constexpr std::uint32_t inline_limit = 32;
inline constexpr std::uint32_t signature_size = 8;

// A request's pieces, with room for a header before the caller's.
using PieceList = std::array<Slice, EndpointLimits::max_pieces + 1>;

// A send queue. SRD and UD have one for all peers. An error stops a DC initiator and flushes work that may or may not
// have arrived, which therefore cannot be sent again. So an initiator carries one peer's work at a time.
struct Lane {
    std::uint64_t peer = 0;  // DC: the mark of its latest peer, which no other running lane has.
    std::uint32_t number = 0;
    std::uint32_t under_way = 0;
    bool stopped = false;  // It takes no work until all that it has is polled, and it is restarted.
    // Why an unconfirmed request has failed. The read that confirms it ends next, and says only that it was flushed.
    Status cause = Status::success;
    std::uint32_t vendor_cause = 0;
    QueuePair pair;
    ibv_qp_ex* builders = nullptr;  // DC: those of `pair`.
    mlx5dv_qp_ex* mlx5_builders = nullptr;
};

// What a request that is held back refers to.
struct HeldSend {
    Lane* lane = nullptr;
    PieceList pieces;
    std::array<std::byte, inline_limit> bytes{};
};

struct HeldReceive {
    std::uint64_t id = 0;
    PieceList pieces;
};

// The id of a work request is the address of its context. With no context it is odd, and holds the same two facts.
inline std::uint64_t remember(OperationContext* context, OperationKind kind, Peer peer) noexcept {
    if (context == nullptr) return peer << 32U | static_cast<std::uint64_t>(kind) | 1U;
    *context = {kind, peer};
    return reinterpret_cast<std::uintptr_t>(context);
}

// EFA cannot inline a write, so its bytes wait in one of these. The id of its work request is the address of this,
// plus 2.
struct InlinedWrite {
    static bool is_its(std::uint64_t id) noexcept { return (id & 3U) == 2; }

    std::uint64_t id;
    std::array<std::byte, inline_limit> bytes;
};

// What the libfabric provider may add to an endpoint.
struct EndpointParts {
    // For a program that drives the rings itself. Nothing may then be posted or polled through the endpoint.
    const CompletionQueue* send_completions = nullptr;
    const CompletionQueue* receive_completions = nullptr;
    // Sees each SRD queue pair before it is ready.
    std::function<void(ibv_qp* pair, bool takes_only_writes)> on_made{};
};

Endpoint make_endpoint(const AddressTable& peers, const EndpointOptions& options, const EndpointParts& parts);

// Of the receives that the endpoint posts by itself, for peers' writes.
inline constexpr std::uint64_t remote_write_id = static_cast<std::uint64_t>(OperationKind::remote_write) | 1U;

inline void recall(std::uint64_t id, EndpointEvent& event) noexcept {
    if ((id & 1U) != 0) {
        event.context = nullptr;
        event.kind = static_cast<OperationKind>(id & 0xfffeU);
        event.peer = id >> 32U;
    } else {
        event.context = reinterpret_cast<OperationContext*>(id);
        event.kind = event.context->kind;
        event.peer = event.context->peer;
    }
}

inline AddressHandle borrowed(ibv_ah* handle) noexcept {
    AddressHandle owner;
    Inside::set(owner, handle, nullptr);
    return owner;
}

struct EndpointNode final : ParentsNode, Lingerer {
    static constexpr const char* name = "Endpoint";

    EndpointNode(std::shared_ptr<PeersNode> table, const EndpointOptions& chosen, const EndpointParts& parts);

    // Null if there is no room for another request to that peer.
    Lane* lane_to(const PeersNode::Entry& peer) {
        if (sends_under_way == options.send_depth) [[unlikely]]
            return nullptr;
        if (!recent->stopped && (!is_dc || recent->peer == peer.mark)) [[likely]]
            return recent;
        return find_lane(peer.mark);
    }
    // Null for the number of a DC target.
    Lane* lane_of(std::uint32_t number) noexcept {
        if (recent->number == number) [[likely]]
            return recent;
        const auto lane = std::ranges::find(lanes, number, &Lane::number);
        return lane != lanes.end() ? &*lane : nullptr;
    }
    OperationCount& counted_as(OperationKind kind) noexcept {
        return counts[std::countr_zero(static_cast<std::uint64_t>(kind) >> 8U) % counts.size()];
    }
    [[nodiscard]] std::size_t header_offset(std::uint64_t place) const noexcept {
        return signature_size + place * header_size;
    }

    // queues.cpp
    Lane* find_lane(std::uint64_t peer);
    Lane& add_lane(Transport transport, const EndpointParts& parts = {});
    [[nodiscard]] QueuePair dc_target(const SharedReceiveQueue& receives) const;
    void open_message_target();
    void open_write_target(const EndpointParts& parts);
    void await_remote_write() noexcept;
    void note_failure(Lane& lane, Status status) noexcept;
    void stop_receives() noexcept;
    void restart_if_drained(Lane& lane) noexcept;

    // closing.cpp
    ~EndpointNode() override;
    bool has_settled(Timeout waited) noexcept override;

    // transfers.cpp
    // ConnectX may acknowledge bytes that are not in memory yet, but answers a read only after what came before it. So
    // this follows a request that has the context `unconfirmed` with an empty read, whose end stands for both.
    void confirm(OperationKind kind, Peer peer, const OperationOptions& given);
    void flush_sends();
    void flush_receives();

    // events.cpp
    void note_refusal(std::uint64_t id, std::uint32_t queue_pair);
    [[nodiscard]] std::string cause_of(const EndpointEvent& event) const;

    const std::shared_ptr<PeersNode> peers;
    const EndpointLimits limits;
    EndpointOptions options;
    const bool is_dc;
    EndpointAddress address;

    // Our signature, and then the places where headers arrive: one for each receive if they are read, or one for all.
    std::uint32_t header_size = 0;
    bool reads_headers = false;
    std::vector<std::byte> headers;
    MemoryRegion header_region;
    Slice header_memory;
    std::vector<std::uint32_t> free_headers;

    // These three are made when they are first needed.
    std::vector<InlinedWrite> inlined_writes;
    std::vector<InlinedWrite*> free_inlined_writes;
    MemoryRegion inlined_region;

    CompletionQueue completions;
    SharedReceiveQueue message_receives;  // These three are for DC.
    SharedReceiveQueue write_receives;
    QueuePair message_target;
    // It has empty receives of ours, so that writes with an immediate take none of the caller's, and wait for a poll.
    QueuePair write_target;
    std::vector<Lane> lanes;  // They never move. Without DC, the one lane also receives.
    Lane* recent = nullptr;

    std::uint32_t sends_under_way = 0;
    std::uint32_t receives_under_way = 0;
    bool receives_stopped = false;
    std::exception_ptr fault;  // Why a lane could not be restarted.
    std::array<OperationCount, 8> counts{};
    OperationContext unconfirmed;
    std::array<std::pair<const OperationContext*, ibv_wc>, 16> failures{};  // A ring.
    std::size_t failure_count = 0;

    std::vector<Work> held_work;
    std::vector<HeldSend> held_sends;
    std::vector<Receive> held_requests;
    std::vector<HeldReceive> held_receives;
    std::deque<ibv_wc> refusals;  // The ends of what was held back, and which the device then would not take.
    // Made when the descriptor is first asked for: an epoll of that of `completions`, and of a bell for `refusals`.
    Descriptor poller;
    Descriptor bell;
    bool has_rung = false;

    // Of `sends_under_way`, those that closing has seen end; and the silent ones among them that failed.
    std::uint32_t ended_in_closing = 0;
    std::uint32_t failed_in_closing = 0;
};

}  // namespace anyverbs::detail
