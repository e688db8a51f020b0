// Posting to triggered queue pairs from the host, and what they say of themselves.
#include "api/triggered/queues.hpp"

namespace anyverbs {

using namespace detail;

namespace {

constexpr const char* receiving = "triggered::QueuePair::receive";

triggered::CompletionQueue owner_of_ring(const triggered::QueuePair& pair, CompletionRing& ring, ibv_cq* raw) {
    triggered::CompletionQueue owner;
    Inside::set(owner, raw, {Inside::node(pair), &ring});
    return owner;
}

}  // namespace

void ReceiveQueue::check(const Pieces& into) const {
    constexpr const char* call = receiving;
    if (posted - completed == depth) [[unlikely]] {
        if (depth == 0) fail(call, EOPNOTSUPP, "the queue pair has no receive queue");
        fail(call, ENOMEM, "the queue is full, with a receive_depth of {}. Poll or retire receives()", depth);
    }
    if (into.slices().size() > most_pieces) [[unlikely]]
        fail(call, EINVAL, "it has {} pieces, and receive_pieces is {}", into.slices().size(), most_pieces);
}

void ReceiveQueue::post(const Pieces& into, std::uint64_t id) {
    const std::uint32_t index = is_shared ? head : posted & (ids.size() - 1);
    auto* unit = reinterpret_cast<ring::Unit*>(entry(index)) + (is_shared ? 1 : 0);
    for (const Slice& piece : into.slices()) {
        if (piece.length >= ring::inline_data) [[unlikely]]
            fail(receiving, EMSGSIZE, "a piece has {} bytes, and must be below 2 GiB", piece.length);
        if (piece.length != 0) *unit++ = ring::pointer(piece.address, piece.length, piece.key);
    }
    if (reinterpret_cast<std::byte*>(unit) != entry(index + 1)) *unit = ring::pointer(0, 0, MLX5_INVALID_LKEY);
    if (is_shared) head = be16toh(reinterpret_cast<mlx5_wqe_srq_next_seg*>(entry(index))->next_wqe_index);
    ids[index] = id;
    ring::store_through(record, htobe32(++posted & 0xffff));
}

// Its two values are not known until it is fired.
SendQueue::Chain TriggeredNode::prepare_on_efa(const char* call, std::span<const Work> chain) {
    send_queue.check_open(call);
    const std::uint32_t begin = efa->prepare(call, chain);
    return {begin, efa->prepared, 0, efa->ring.doorbell, 0};
}

void TriggeredNode::check_turn(const char* call, std::uint32_t from, std::uint32_t begin, Executor next) const {
    if (const auto id = efa ? efa->find_unfired(from, begin) : send_queue.find_unfired(from, begin)) [[unlikely]] {
        fail(call, EINVAL,
             "sends must fire in the order prepared, and work {} on queue pair {:#x} is still in another list. Fire or "
             "clear that first",
             *id, send_ring().queue_pair);
    }
    if (next != executor && !has_rung_all()) [[unlikely]] {
        fail(call, EBUSY, "an earlier send of queue pair {:#x} waits on another stream. Synchronize that first",
             send_ring().queue_pair);
    }
}

namespace triggered {

std::uint32_t QueuePair::number() const { return node_of<TriggeredNode>(*this).pair.number(); }

Address QueuePair::address() const { return node_of<TriggeredNode>(*this).pair.address(); }

const QueuePairOptions& QueuePair::options() const { return node_of<TriggeredNode>(*this).options; }

State QueuePair::state() const { return node_of<TriggeredNode>(*this).pair.state(); }

Placement QueuePair::placement() const { return node_of<TriggeredNode>(*this).words->placement(); }

std::uint32_t QueuePair::shared_queue() const {
    if (options().transport != Transport::xrc_target) fail(TriggeredNode::name, EINVAL, "it is not an XRC target");
    return node_of<TriggeredNode>(*this).shared_receives.number();
}

CompletionQueue QueuePair::sends() const {
    auto& node = node_of<TriggeredNode>(*this);
    if (node.options.send_depth == 0) fail(TriggeredNode::name, EOPNOTSUPP, "it has no send queue");
    return owner_of_ring(*this, node.sends, node.send_completions.raw());
}

CompletionQueue QueuePair::receives() const {
    auto& node = node_of<TriggeredNode>(*this);
    if (node.options.receive_depth == 0) fail(TriggeredNode::name, EOPNOTSUPP, "it has no receive queue");
    return owner_of_ring(*this, node.receives, node.receive_completions.raw());
}

void QueuePair::receive(const Pieces& into, std::uint64_t id) {
    auto& node = node_of<TriggeredNode>(*this);
    node.receive_queue.check(into);
    if (!node.efa) return node.receive_queue.post(into, id);
    node.efa->receive(into, id);
    ++node.receive_queue.posted;
}

void QueuePair::post(std::span<const Work> chain) {
    constexpr const char* call = "triggered::QueuePair::post";
    auto& node = node_of<TriggeredNode>(*this);
    const SendQueue::Chain written = node.prepare(call, chain);
    try {
        node.check_turn(call, node.fired(), written.begin, calling_thread);
    } catch (const Error&) {
        node.withdraw(written.begin, written.end);
        node.trim();
        throw;
    }
    std::uint32_t entries = node.efa ? node.efa->produced : 0;
    for (std::uint32_t index = written.begin; node.efa && index != written.end; ++index) {
        for (const Operation& store : node.efa->stores_of(index, entries++))
            ring::store_through(static_cast<std::uint64_t*>(store.address), store.value);
    }
    entries &= 0xffff;
    node.mark_fired(written.end, calling_thread);
    ring::store(node.send_ring().record, node.efa ? htobe32(entries) : written.record);
    ring::fence();
    if (node.efa) return ring::store_through(reinterpret_cast<std::uint32_t*>(written.doorbell), entries);
    ring::store_through(written.doorbell, written.first_bytes);
}

}  // namespace triggered
}  // namespace anyverbs
