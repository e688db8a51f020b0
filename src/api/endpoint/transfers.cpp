// An endpoint's data path: from a call to a work request, and from a completion to an event.
#include <infiniband/mlx5dv.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>

#include "api/beyond_cpu.hpp"
#include "api/endpoint/queues.hpp"
#include "api/objection.hpp"
#include "api/waiting.hpp"

namespace anyverbs {

using namespace detail;

namespace {

constexpr std::size_t poll_batch = 64;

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

void ring(EndpointNode& node) noexcept {
    if (node.bell.get() >= 0 && !node.has_rung) node.has_rung = eventfd_write(node.bell.get(), 1) == 0;
}

void note_refusal(EndpointNode& node, std::uint64_t id, std::uint32_t queue_pair) {
    node.refusals.push_back({.wr_id = id, .status = IBV_WC_GENERAL_ERR, .qp_num = queue_pair});
    ring(node);
}

[[gnu::always_inline]] inline void end_transmit(EndpointNode& node, Lane& lane, bool ok,
                                                EndpointEvent& event) noexcept {
    if (event.kind == OperationKind::receive) [[unlikely]]
        event.kind = OperationKind::send;
    --lane.under_way;
    --node.sends_under_way;
    if (!ok) node.note_failure(lane, event.status);
    if (lane.stopped) [[unlikely]]
        node.restart_if_drained(lane);
}

void describe_remote_write(const EndpointNode& node, const ibv_wc& completion, EndpointEvent& event) noexcept {
    event.kind = OperationKind::remote_write;
    event.length = event.ok() ? completion.byte_len : 0;
    event.peer = event.ok() && node.options.names_senders ? node.peers->sender_of(completion, nullptr) : unknown_peer;
}

// A receive has no peer yet, so what its context holds there is the place of its header.
[[gnu::always_inline]] inline void end_receive(EndpointNode& node, const ibv_wc& completion, bool ok,
                                               EndpointEvent& event) noexcept {
    const std::byte* header = nullptr;
    const Peer place = std::exchange(event.peer, unknown_peer);
    if (node.reads_headers) {
        const std::uint32_t inside = place < node.options.receive_depth ? place : 0;  // The caller could write to it.
        header = &node.headers[node.header_offset(inside)];
        node.free_headers.push_back(inside);
    }
    --node.receives_under_way;
    event.kind = OperationKind::receive;
    if (ok && completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
        describe_remote_write(node, completion, event);
    } else if (ok) {
        event.length = completion.byte_len - std::min(completion.byte_len, node.header_size);
        if (node.options.names_senders) event.peer = node.peers->sender_of(completion, header);
    } else if (!node.is_dc) {
        node.note_failure(*node.recent, event.status);
    }
    if (node.recent->stopped && !node.is_dc) [[unlikely]]
        node.restart_if_drained(*node.recent);
}

// With `Usual` it is a success, and not a peer's write.
template <bool Usual>
[[gnu::always_inline]] inline bool finish_as(EndpointNode& node, const ibv_wc& completion,
                                             EndpointEvent& event) noexcept {
    const bool ok = Usual || completion.status == IBV_WC_SUCCESS;
    recall(completion.wr_id, event);
    event.status = ok ? Status::success : static_cast<Status>(completion.status);
    event.vendor_status = ok ? 0 : completion.vendor_err;
    event.length = 0;
    event.immediate.reset();
    if (!ok) node.failures[node.failure_count++ % node.failures.size()] = {event.context, completion};

    // The device is believed where it says which queue this was: a caller may have lent one context to both.
    const bool arrived = ok ? (completion.opcode & IBV_WC_RECV) != 0
                            : event.kind == OperationKind::receive || event.kind == OperationKind::remote_write;
    if (Lane* lane = arrived ? nullptr : node.lane_of(completion.qp_num)) {
        end_transmit(node, *lane, ok, event);
        if (event.context == &node.unconfirmed) [[unlikely]] {
            lane->cause = event.status;
            lane->vendor_cause = event.vendor_status;
            return false;
        }
        if (!ok && lane->cause != Status::success) {
            event.status = std::exchange(lane->cause, Status::success);
            event.vendor_status = lane->vendor_cause;
        }
    } else {
        if (ok && (completion.wc_flags & IBV_WC_WITH_IMM) != 0) event.immediate = be32toh(completion.imm_data);
        if (completion.wr_id == remote_write_id) [[unlikely]] {
            if (event.status != Status::flushed) node.await_remote_write();
            describe_remote_write(node, completion, event);
        } else {
            end_receive(node, completion, ok, event);
        }
    }
    OperationCount& count = node.counted_as(event.kind);
    ++(ok ? count.succeeded : count.failed);
    return event.context != nullptr || !ok || event.kind == OperationKind::remote_write;
}

[[gnu::noinline]] bool finish_unusual(EndpointNode& node, ibv_wc completion, EndpointEvent& event) noexcept {
    if (InlinedWrite::is_its(completion.wr_id)) {
        node.free_inlined_writes.push_back(reinterpret_cast<InlinedWrite*>(completion.wr_id - 2));
        completion.wr_id = node.free_inlined_writes.back()->id;
    }
    return finish_as<false>(node, completion, event);
}

// False if the caller is not to hear of it.
[[gnu::always_inline]] inline bool finish(EndpointNode& node, const ibv_wc& completion, EndpointEvent& event) noexcept {
    if (completion.status != IBV_WC_SUCCESS || completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM ||
        InlinedWrite::is_its(completion.wr_id)) [[unlikely]]
        return finish_unusual(node, completion, event);
    return finish_as<true>(node, completion, event);
}

[[gnu::noinline]] std::size_t take_refusals(EndpointNode& node, std::span<EndpointEvent> into) {
    std::size_t count = 0;
    for (; count < into.size() && !node.refusals.empty(); node.refusals.pop_front()) {
        if (finish_unusual(node, node.refusals.front(), into[count])) ++count;
    }
    return count;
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
            note_refusal(*this, held_work[i].raw().wr_id, lane.number);
        }
    }
    held_work.clear();
    held_sends.clear();
}

void EndpointNode::flush_receives() {
    if (held_requests.empty()) return;
    const Posted posted = is_dc ? message_receives.post(held_requests) : recent->pair.post(held_requests);
    for (std::size_t i = posted.count; i < held_requests.size(); ++i) {
        note_refusal(*this, held_receives[i].id, address.number);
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

std::size_t Endpoint::poll(std::span<EndpointEvent> into) {
    auto& node = node_of<EndpointNode>(*this);
    std::size_t count = node.refusals.empty() ? 0 : take_refusals(node, into);
    std::array<Completion, poll_batch> batch;
    while (count < into.size()) {
        const std::size_t wanted = std::min(into.size() - count, batch.size());
        const int taken = node.completions.poll({batch.data(), wanted});
        if (taken < 0 && count == 0) [[unlikely]]
            refused("Endpoint::poll", EIO, "the completion queue has failed. Close the endpoint");
        EndpointEvent* event = &into[count];
        for (const Completion& one : std::span(batch.data(), std::max(taken, 0))) {
            if (finish(node, one.raw(), *event)) ++event;
        }
        count = event - into.data();
        if (taken != static_cast<int>(wanted)) break;
    }
    return count;
}

EndpointEvent Endpoint::next(Timeout timeout) { return or_timeout("Endpoint::next", try_next(timeout)); }

std::optional<EndpointEvent> Endpoint::try_next(Timeout timeout) {
    EndpointEvent event;
    if (poll({&event, 1}) != 0) return event;
    if (timeout <= no_wait) return std::nullopt;
    auto& node = node_of<EndpointNode>(*this);
    const Deadline deadline(timeout);
    while (const std::optional<Completion> completion = node.completions.try_next(deadline.left())) {
        if (finish(node, completion->raw(), event)) return event;
    }
    return std::nullopt;
}

void Endpoint::arm() {
    auto& node = node_of<EndpointNode>(*this);
    if (eventfd_t rings = 0; node.has_rung) node.has_rung = eventfd_read(node.bell.get(), &rings) != 0;
    node.completions.arm();
}

int Endpoint::descriptor() const {
    auto& node = node_of<EndpointNode>(*this);
    if (node.poller.get() < 0) {
        node.bell = make_bell();
        node.poller = make_poller({node.completions.descriptor(), node.bell.get()});
        if (!node.refusals.empty()) ring(node);
    }
    return node.poller.get();
}

OperationCount Endpoint::count(OperationKind kind) const { return node_of<EndpointNode>(*this).counted_as(kind); }

std::string Endpoint::describe(const EndpointEvent& event) const {
    const auto& node = node_of<EndpointNode>(*this);
    const bool arrives = event.kind == OperationKind::receive || event.kind == OperationKind::remote_write;
    std::string text = fmt::format("{} at {}", to_string(event.kind), to_string(node.address));
    if (event.peer != unknown_peer) {
        const PeersNode::Entry* entry = node.peers->find(event.peer);
        text += fmt::format(" {} peer {} ({})", arrives || event.kind == OperationKind::read ? "from" : "to",
                            event.peer, entry != nullptr ? to_string(node.peers->address_of(*entry)) : "removed");
    }
    text += ": " + to_string(event.status);
    if (event.ok()) return text;
    const bool in_doubt = event.status == Status::flushed && !arrives;
    return fmt::format("{} (vendor status {}): {}", text, event.vendor_status,
                       in_doubt ? "it was cancelled by an earlier failure, and may or may not have taken effect"
                                : node.cause_of(event));
}

// Silent work has no context, and a write may have taken its status from the read that was to confirm it.
std::string EndpointNode::cause_of(const EndpointEvent& event) const {
    for (std::size_t age = 1; age <= std::min(failure_count, failures.size()); ++age) {
        const auto& [context, completion] = failures[(failure_count - age) % failures.size()];
        if ((context == event.context || context == &unconfirmed) &&
            static_cast<Status>(completion.status) == event.status)
            return cause_of_work(event.status, completion.qp_num, completion.wr_id);
    }
    return cause_of_work(event.status, UINT32_MAX, 0);
}

std::string to_string(OperationKind kind) {
    switch (kind) {
        case OperationKind::read: return "read";
        case OperationKind::write: return "write";
        case OperationKind::receive: return "receive";
        case OperationKind::send: return "send";
        case OperationKind::remote_write: return "remote_write";
    }
    return fmt::format("operation {:#x}", static_cast<std::uint64_t>(kind));
}

}  // namespace anyverbs
