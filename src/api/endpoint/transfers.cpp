// An endpoint's way out: from a call to a work request.
#include <infiniband/mlx5dv.h>

#include <cstring>

#include "api/beyond_cpu.hpp"
#include "api/endpoint/queues.hpp"
#include "api/objection.hpp"

namespace anyverbs {

using namespace detail;

namespace {

[[noreturn]] void fail_size(const char* call, const char* what, std::uint64_t length, std::uint64_t limit) {
    fail(call, EMSGSIZE, "{} bytes are more than the {} that {} can have here. See Endpoint::limits()", length, limit,
         what);
}

void check_context(const char* call, const OperationContext* context) {
    if (reinterpret_cast<std::uintptr_t>(context) % alignof(OperationContext) != 0) [[unlikely]]
        fail(call, EINVAL, "a context must be aligned to {} bytes", alignof(OperationContext));
}

// Appends the pieces that are not empty, and returns their length.
[[gnu::always_inline]] inline std::uint64_t gather(const char* call, const Pieces& pieces, std::uint32_t most,
                                                   Slice*& end) {
    const std::span<const Slice> slices = pieces.slices();
    if (slices.size() > most) [[unlikely]]
        fail(call, EINVAL, "{} pieces are more than the {} that it can have here", slices.size(), most);
    std::uint64_t length = 0;
    for (const Slice& slice : slices) {
        if (slice.length != 0) *end++ = slice;
        length += slice.length;
    }
    return length;
}

// What is held back must go now, or nothing would ever make room.
[[gnu::noinline]] bool no_room(EndpointNode& node) {
    node.flush_sends();
    node.flush_receives();
    return false;
}

[[gnu::noinline]] void hold(EndpointNode& node, Lane& lane, const Work& work) {
    HeldSend& held = node.held_sends.emplace_back();
    ibv_send_wr& request = Inside::request(node.held_work.emplace_back(work));
    held.lane = &lane;
    std::byte* copy = held.bytes.data();
    for (int i = 0; i < request.num_sge; ++i) {
        Slice& piece = held.pieces[i];
        piece = {request.sg_list[i].addr, request.sg_list[i].length, request.sg_list[i].lkey};
        if ((request.send_flags & IBV_SEND_INLINE) == 0 || piece.address == node.header_memory.address) continue;
        std::memcpy(copy, reinterpret_cast<const void*>(piece.address), piece.length);
        piece.address = reinterpret_cast<std::uintptr_t>(copy);
        copy += piece.length;
    }
    request.sg_list = reinterpret_cast<ibv_sge*>(held.pieces.data());
}

bool start(EndpointNode& node, Work& work, OperationKind kind, Peer peer, const PeersNode::Entry& entry,
           const OperationOptions& options, InlinedWrite* holder = nullptr) {
    Lane* lane = node.lane_to(entry);
    if (lane == nullptr) [[unlikely]]
        return no_room(node);
    const bool to_write_target = kind == OperationKind::write && options.immediate && entry.write_number != 0;
    work.to(borrowed(entry.handle), to_write_target ? entry.write_number : entry.number, entry.key);
    const std::uint64_t id = remember(options.context, kind, peer);
    if (holder != nullptr) holder->id = id;
    work.id(holder != nullptr ? reinterpret_cast<std::uintptr_t>(holder) + 2 : id);
    if (options.immediate) work.immediate(*options.immediate);

    const bool batched = options.more || !node.held_work.empty();
    if (batched) {
        hold(node, *lane, work);
    } else {
        lane->pair.post(work).check();
    }
    ++lane->under_way;
    ++node.sends_under_way;
    if (batched && !options.more) node.flush_sends();
    return true;
}

[[gnu::noinline]] bool start_batched_send(EndpointNode& node, std::span<const Slice> pieces, Peer peer,
                                          const PeersNode::Entry& entry, const OperationOptions& options) {
    Work work = Work::send(pieces);
    work.inlined(options.inlined || (pieces.empty() && !node.is_dc));  // As libfabric does on EFA.
    return start(node, work, OperationKind::send, peer, entry, options);
}

ibv_sge* entries_of(std::span<Slice> pieces) noexcept { return reinterpret_cast<ibv_sge*>(pieces.data()); }

// A lone send goes straight to verbs, with one of these two: making and checking a Work costs more than all the rest.
[[gnu::always_inline]] inline int post_datagram(Lane& lane, std::uint64_t id, std::span<Slice> pieces,
                                                const PeersNode::Entry& entry,
                                                const OperationOptions& options) noexcept {
    ibv_send_wr request;
    request.wr_id = id;
    request.next = nullptr;
    request.sg_list = entries_of(pieces);
    request.num_sge = static_cast<int>(pieces.size());
    request.opcode = options.immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
    request.send_flags = options.inlined || pieces.empty() ? IBV_SEND_SIGNALED | IBV_SEND_INLINE : IBV_SEND_SIGNALED;
    request.imm_data = htobe32(options.immediate.value_or(0));
    request.wr.ud = {entry.handle, entry.number, entry.key};
    ibv_send_wr* refused = nullptr;
    return ibv_post_send(lane.pair.raw(), &request, &refused);
}

[[gnu::always_inline]] inline int post_dc(Lane& lane, std::uint64_t id, std::span<Slice> pieces,
                                          const PeersNode::Entry& entry, const OperationOptions& options) noexcept {
    ibv_qp_ex* pair = lane.builders;
    ibv_wr_start(pair);
    pair->wr_id = id;
    pair->wr_flags = IBV_SEND_SIGNALED;
    options.immediate ? ibv_wr_send_imm(pair, htobe32(*options.immediate)) : ibv_wr_send(pair);
    mlx5dv_wr_set_dc_addr(lane.mlx5_builders, entry.handle, entry.number, entry.key);
    if (options.inlined) {
        // The signature and the message become one piece. Only here is a piece known to be memory that we can read.
        std::array<std::byte, signature_size + inline_limit> joined;
        std::size_t length = 0;
        for (const Slice& piece : pieces) {
            std::memcpy(&joined[length], reinterpret_cast<const void*>(piece.address), piece.length);
            length += piece.length;
        }
        ibv_wr_set_inline_data(pair, joined.data(), length);
    } else if (pieces.size() == 1) {
        ibv_wr_set_sge(pair, pieces[0].key, pieces[0].address, pieces[0].length);
    } else {
        ibv_wr_set_sge_list(pair, pieces.size(), entries_of(pieces));
    }
    return ibv_wr_complete(pair);
}

bool start_inlined_write(EndpointNode& node, Peer peer, const PeersNode::Entry& entry, const Slice& local,
                         const RemoteBuffer& remote, const OperationOptions& options) {
    if (node.is_dc) {
        Work work = Work::write(local, remote);
        return start(node, work.inlined(), OperationKind::write, peer, entry, options);
    }
    if (!node.inlined_region) {
        node.inlined_writes.resize(node.options.send_depth);
        node.free_inlined_writes.reserve(node.options.send_depth);
        node.inlined_region = MemoryRegion(
            node.peers->domain, {node.inlined_writes.data(), node.inlined_writes.size() * sizeof(InlinedWrite)});
        for (InlinedWrite& holder : node.inlined_writes) node.free_inlined_writes.push_back(&holder);
    }
    if (node.free_inlined_writes.empty()) return no_room(node);
    InlinedWrite& holder = *node.free_inlined_writes.back();
    std::memcpy(holder.bytes.data(), reinterpret_cast<const void*>(local.address), local.length);
    Work work = Work::write(node.inlined_region.slice({holder.bytes.data(), local.length}), remote);
    if (!start(node, work, OperationKind::write, peer, entry, options, &holder)) return false;
    node.free_inlined_writes.pop_back();
    return true;
}

bool start_transfer(const char* call, EndpointNode& node, OperationKind kind, Peer peer, const Slice& local,
                    const RemoteBuffer& remote, const OperationOptions& options) {
    const bool reads = kind == OperationKind::read;
    const std::uint32_t limit = reads ? node.limits.max_read : node.limits.max_write;
    if (limit == 0) {
        fail(call, EOPNOTSUPP, "{} has no {}s",
             node.limits.transport == Transport::ud ? "the datagram type" : "this EFA device", to_string(kind));
    }
    if (local.length > limit) fail_size(call, reads ? "a read" : "a write", local.length, limit);
    if (local.length > remote.length) {
        fail(call, EMSGSIZE, "the local buffer has {} bytes, and the remote one only {}", local.length, remote.length);
    }
    if (reads && options.inlined) fail(call, EINVAL, "only a send or write can be inlined");
    if (reads && options.immediate) fail(call, EINVAL, "only a send or write takes an immediate");
    check_context(call, options.context);
    const PeersNode::Entry& entry = node.peers->at(call, peer);
    if (options.inlined && local.length != 0) {
        if (local.length > node.limits.max_inline)
            fail_size(call, "an inlined write", local.length, node.limits.max_inline);
        if (BeyondCpu::has_any({&local, 1})) fail(call, inlined_beyond_cpu.error, "{}", inlined_beyond_cpu.cause);
        return start_inlined_write(node, peer, entry, local, remote, options);
    }

    // EFA wants one piece with a good key, even for no bytes. ConnectX would take an empty piece for 2 GiB.
    const Slice piece = local.length != 0 ? local : node.header_memory.slice(0, 0);
    const std::span pieces(&piece, local.length != 0 || !node.is_dc ? 1 : 0);
    Work work = reads ? Work::read(pieces, remote) : Work::write(pieces, remote);
    return start(node, work, kind, peer, entry, options);
}

[[gnu::noinline]] void hold_receive(EndpointNode& node, std::uint64_t id, const PieceList& pieces, std::size_t count) {
    const HeldReceive& held = node.held_receives.emplace_back(HeldReceive{id, pieces});
    node.held_requests.emplace_back(std::span(held.pieces.data(), count), id);
}

}  // namespace

void EndpointNode::confirm(OperationKind kind, Peer peer, const OperationOptions& given) {
    const PeersNode::Entry& entry = peers->at(name, peer);
    Work work = Work::read(std::span<const Slice>(), {});
    // The first request's immediate has chosen its target, which must be the read's too.
    PeersNode::Entry target = entry;
    if (kind == OperationKind::write && given.immediate && entry.write_number != 0) target.number = entry.write_number;
    start(*this, work, kind, peer, target, {.context = given.context, .more = given.more});
}

void EndpointNode::flush_sends() {
    for (std::size_t first = 0, end = 0; first < held_work.size(); first = end) {
        Lane& lane = *held_sends[first].lane;
        while (end < held_work.size() && held_sends[end].lane == &lane) ++end;
        const Posted posted = lane.pair.post(std::span(held_work).subspan(first, end - first));
        for (std::size_t i = first + posted.count; i < end; ++i) {
            note_refusal(held_work[i].raw().wr_id, lane.number);
        }
    }
    held_work.clear();
    held_sends.clear();
}

void EndpointNode::flush_receives() {
    if (held_requests.empty()) return;
    const Posted posted = is_dc ? message_receives.post(held_requests) : recent->pair.post(held_requests);
    for (std::size_t i = posted.count; i < held_requests.size(); ++i) {
        note_refusal(held_receives[i].id, address.number);
    }
    held_requests.clear();
    held_receives.clear();
    if (receives_stopped) stop_receives();
}

bool Endpoint::send(Peer peer, const Pieces& from, const OperationOptions& options) {
    constexpr const char* call = "Endpoint::send";
    auto& node = node_of<EndpointNode>(*this);
    const PeersNode::Entry& entry = node.peers->at(call, peer);
    PieceList pieces;
    Slice* end = pieces.data();
    if (entry.names_senders) *end++ = {node.header_memory.address, signature_size, node.header_memory.key};
    const std::uint64_t length = gather(call, from, EndpointLimits::max_pieces, end);
    const std::uint32_t limit = options.inlined ? node.limits.max_inline : node.limits.max_message;
    if (length > limit) [[unlikely]]
        fail_size(call, options.inlined ? "an inlined message" : "a message", length, limit);
    check_context(call, options.context);

    const std::span used(pieces.data(), end);
    if (options.inlined && ranges_beyond_cpu.load(std::memory_order_relaxed) != 0 && BeyondCpu::has_any(used))
        [[unlikely]]
        fail(call, inlined_beyond_cpu.error, "{}", inlined_beyond_cpu.cause);
    if (options.more || !node.held_work.empty()) return start_batched_send(node, used, peer, entry, options);
    Lane* lane = node.lane_to(entry);
    if (lane == nullptr) [[unlikely]]
        return no_room(node);
    const std::uint64_t id = remember(options.context, OperationKind::send, peer);
    const int error =
        node.is_dc ? post_dc(*lane, id, used, entry, options) : post_datagram(*lane, id, used, entry, options);
    Posted{.error = error}.check();
    ++lane->under_way;
    ++node.sends_under_way;
    return true;
}

bool Endpoint::write(Peer peer, const Slice& from, const RemoteBuffer& to, const OperationOptions& options) {
    return start_transfer("Endpoint::write", node_of<EndpointNode>(*this), OperationKind::write, peer, from, to,
                          options);
}

bool Endpoint::read(Peer peer, const Slice& into, const RemoteBuffer& from, const OperationOptions& options) {
    return start_transfer("Endpoint::read", node_of<EndpointNode>(*this), OperationKind::read, peer, into, from,
                          options);
}

bool Endpoint::receive(const Pieces& into, OperationContext* context, bool more) {
    constexpr const char* call = "Endpoint::receive";
    auto& node = node_of<EndpointNode>(*this);
    PieceList pieces;
    Slice* end = pieces.data() + (node.header_size != 0 ? 1 : 0);
    gather(call, into, node.limits.max_receive_pieces, end);
    check_context(call, context);
    if (node.receives_under_way == node.options.receive_depth || node.receives_stopped) [[unlikely]] {
        if (node.receives_stopped && node.fault) std::rethrow_exception(node.fault);
        return no_room(node);
    }

    const Peer place = node.reads_headers ? node.free_headers.back() : 0;
    if (node.header_size != 0) {
        pieces[0] = {node.header_memory.address + node.header_offset(place), node.header_size, node.header_memory.key};
    } else if (end == pieces.data() && !node.is_dc) {
        *end++ = node.header_memory.slice(0, 0);  // EFA takes no receive without a piece.
    }
    const std::size_t count = end - pieces.data();
    const std::uint64_t id = remember(context, OperationKind::receive, node.reads_headers ? place : unknown_peer);
    const bool batched = more || !node.held_requests.empty();
    if (batched) {
        hold_receive(node, id, pieces, count);
    } else {
        ibv_recv_wr request{.wr_id = id, .sg_list = entries_of(pieces), .num_sge = static_cast<int>(count)};
        ibv_recv_wr* refused = nullptr;
        const int error = node.is_dc ? ibv_post_srq_recv(node.message_receives.raw(), &request, &refused)
                                     : ibv_post_recv(raw(), &request, &refused);
        Posted{.error = error}.check();
    }
    ++node.receives_under_way;
    if (node.reads_headers) node.free_headers.pop_back();
    if (batched && !more) node.flush_receives();
    return true;
}

void Endpoint::flush() { no_room(node_of<EndpointNode>(*this)); }

}  // namespace anyverbs
