// An endpoint's way back: from a completion to an event.
#include <sys/eventfd.h>

#include <algorithm>

#include "api/endpoint/queues.hpp"
#include "api/objection.hpp"
#include "api/waiting.hpp"

namespace anyverbs {

using namespace detail;

namespace {

constexpr std::size_t poll_batch = 64;

void ring(EndpointNode& node) noexcept {
    if (node.bell.get() >= 0 && !node.has_rung) node.has_rung = eventfd_write(node.bell.get(), 1) == 0;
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

void EndpointNode::note_refusal(std::uint64_t id, std::uint32_t queue_pair) {
    refusals.push_back({.wr_id = id, .status = IBV_WC_GENERAL_ERR, .qp_num = queue_pair});
    ring(*this);
}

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
