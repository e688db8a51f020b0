// Making, connecting and resetting triggered queue pairs.
#include <cstdlib>

#include "anyverbs/vendors/efa.hpp"
#include "anyverbs/vendors/mlx5.hpp"
#include "api/creation.hpp"
#include "api/triggered/queues.hpp"

namespace anyverbs {

using namespace detail;

namespace {

constexpr std::size_t record_spacing = 64;

bool is_target(Transport transport) { return transport == Transport::dc_target || transport == Transport::xrc_target; }

bool is_initiator(Transport transport) {
    return transport == Transport::dc_initiator || transport == Transport::xrc_initiator;
}

void check_wishes(const Device& device, const QueuePairOptions& options) {
    constexpr const char* call = TriggeredNode::name;
    if (!mlx5::is_supported(device) && !efa::is_supported(device)) {
        fail(call, EOPNOTSUPP, "{} does not give out its rings and doorbells: that needs an mlx5 device or an EFA. {}",
             device.info().name, remedy_for_kind(node_of<DeviceNode>(device)));
    }
    if (options.shared_receives != nullptr) fail(call, EINVAL, "it takes no shared_receives: a target makes its own");
    if (options.mlx5_send_ops != mlx5::SendOps::none) fail(call, EINVAL, "it takes no mlx5_send_ops");
    if (options.unsolicited_writes)
        fail(call, EINVAL, "with unsolicited_writes, peers could overrun its completion queue");
    if (has(options.mlx5_flags, mlx5::CreateFlags::allow_scatter_to_cqe)) {
        fail(call, EINVAL, "with allow_scatter_to_cqe a stream would find small payloads missing");
    }
    const char* signing = is_target(options.transport) ? "MLX5_SRQ_SIGNATURE" : "MLX5_QP_SIGNATURE";
    if (std::getenv(signing) != nullptr) fail(call, EOPNOTSUPP, "unset {}: no WQE is signed", signing);
}

// On hardware a thread domain brings a doorbell register that no other queue pair uses, while there are any left.
ProtectionDomain parent_of(const ProtectionDomain& domain, const std::shared_ptr<RingMemory>& memory) {
    ThreadDomain thread;
    try {
        thread = ThreadDomain(domain.device());
    } catch (const Error&) {
        return ProtectionDomain::parent(domain, nullptr, memory);
    }
    return ProtectionDomain::parent(domain, &thread, memory);
}

void export_object(mlx5dv_obj object, std::uint64_t type) {
    check("mlx5dv_init_obj", verbs().mlx5dv_init_obj(&object, type));
}

void open_completions(TriggeredNode& node, CompletionRing& ring, const anyverbs::CompletionQueue& queue) {
    mlx5dv_cq exported{};
    export_object({.cq = {queue.raw(), &exported}}, MLX5DV_OBJ_CQ);
    ring.entries = {static_cast<unsigned char*>(exported.buf), exported.dbrec, exported.cqe_cnt, exported.cqe_size};
    ring.block = &node.memory->holding(exported.buf);
    for (std::uint32_t index = 0; index < exported.cqe_cnt; ++index) {
        ring::store(ring.entries.owner_word(index), std::uint32_t{MLX5_CQE_INVALID} << 28 | ring::owner_bit);
    }
}

void open_shared_receives(TriggeredNode& node) {
    mlx5dv_srq exported{};
    export_object({.srq = {node.shared_receives.raw(), &exported}}, MLX5DV_OBJ_SRQ);
    node.receive_queue = {.start = static_cast<std::byte*>(exported.buf),
                          .record = exported.dbrec,
                          .stride = exported.stride,
                          .is_shared = true,
                          .ids = std::vector<std::uint64_t>(exported.tail + 1),
                          .head = exported.head,
                          .tail = exported.tail};
}

void open_work_queues(TriggeredNode& node, const Device& device) {
    mlx5dv_qp exported{};
    export_object({.qp = {node.pair.raw(), &exported}}, MLX5DV_OBJ_QP);
    node.receive_queue = {.start = static_cast<std::byte*>(exported.rq.buf),
                          .record = exported.dbrec + MLX5_RCV_DBR,
                          .stride = exported.rq.stride,
                          .ids = std::vector<std::uint64_t>(exported.rq.wqe_cnt)};
    if (exported.sq.wqe_cnt == 0) return;
    node.doorbell = device_pages(exported.bf.reg, 1, !device.info().software);
    node.record = &node.memory->holding(exported.dbrec);
    node.send_queue.open(
        {.units = static_cast<ring::Unit*>(exported.sq.buf),
         .record = exported.dbrec + MLX5_SND_DBR,
         .doorbell = static_cast<std::uint64_t*>(exported.bf.reg),
         .other_half = exported.bf.size / 8,
         .blocks = exported.sq.wqe_cnt,
         .depth = node.options.send_depth,
         .queue_pair = node.pair.number(),
         .format = node.options.transport == Transport::dc_initiator ? ring::Format::dc : ring::Format::rc},
        node.options, device.attributes().orig_attr.atomic_cap != IBV_ATOMIC_NONE);
}

// We keep to the depths that were asked for, so that the completion queues can never overrun.
void open_on_mlx5(TriggeredNode& node, const ProtectionDomain& domain, const XrcDomain* xrc_domain) {
    const Device device = domain.device();
    const ProtectionDomain parent = parent_of(domain, node.memory);
    const CompletionChannel channel(device);
    const auto completions = [&](std::uint32_t depth) {
        return anyverbs::CompletionQueue(device, {std::max(depth, 1U), &channel, 0, &parent});
    };
    node.send_completions = completions(node.options.send_depth);
    node.receive_completions = completions(node.options.receive_depth);
    open_completions(node, node.sends, node.send_completions);
    open_completions(node, node.receives, node.receive_completions);

    // A stream cannot copy a payload out of its CQE.
    node.options.mlx5_flags = node.options.mlx5_flags | mlx5::CreateFlags::disable_scatter_to_cqe;
    QueuePairOptions options = node.options;
    if (is_target(options.transport)) {
        node.shared_receives =
            SharedReceiveQueue(parent, {options.receive_depth, options.receive_pieces, xrc_domain,
                                        xrc_domain != nullptr ? &node.receive_completions : nullptr});
        open_shared_receives(node);
        options.shared_receives = &node.shared_receives;
        node.pair = xrc_domain != nullptr ? anyverbs::QueuePair(*xrc_domain, options)
                                          : anyverbs::QueuePair(domain, node.receive_completions, options);
    } else {
        node.pair = anyverbs::QueuePair(parent, node.send_completions, node.receive_completions, options);
        node.options.inline_size = node.pair.options().inline_size;
        open_work_queues(node, device);
    }
}

// EFA has no records. Ours tell only us how far streams and kernels have come.
void open_on_efa(TriggeredNode& node, const ProtectionDomain& domain) {
    const Device device = domain.device();
    node.record =
        node.memory->blocks.emplace_back(allocate_block(3 * record_spacing, triggered::Placement::host)).get();
    const auto record = [&](std::size_t place) {
        return reinterpret_cast<std::uint32_t*>(node.record->start + place * record_spacing);
    };
    const auto open = [&](std::size_t place, CompletionRing& ring, std::uint32_t depth) {
        anyverbs::CompletionQueue queue = efa_direct_queue(device, std::max(depth, 1U), nullptr);
        const newer::EfaCompletionRing found = efa_completion_ring(queue.raw());
        ring.entries = {reinterpret_cast<unsigned char*>(found.buffer),
                        record(place),
                        found.num_entries,
                        found.entry_size,
                        0,
                        true};
        node.efa_completions[place] =
            device_pages(found.buffer, std::size_t{found.num_entries} * found.entry_size, false);
        ring.block = node.efa_completions[place].get();
        return queue;
    };
    node.send_completions = open(0, node.sends, node.options.send_depth);
    node.receive_completions = open(1, node.receives, node.options.receive_depth);
    node.pair = anyverbs::QueuePair(domain, node.send_completions, node.receive_completions, node.options);
    node.efa = std::make_unique<EfaQueues>(domain, node.pair, node.options);
    node.efa->ring.record = record(2);
    node.doorbell = device_pages(node.efa->ring.doorbell, 1, !device.info().software);
}

int first_refusal(const QueuePairOptions& options) {
    if (options.send_depth == 0) return EOPNOTSUPP;
    return first_state_of(options.transport) == State::init ? ENOTCONN : 0;
}

void give_new(triggered::QueuePair& owner, const ProtectionDomain& domain, const XrcDomain* xrc_domain,
              QueuePairOptions options, triggered::Placement placement) {
    const Device device = domain.device();
    check_wishes(device, options);
    if (is_target(options.transport)) options.send_depth = 0;
    if (is_initiator(options.transport)) options.receive_depth = 0;
    const auto& found = node_of<DeviceNode>(device);
    check_limit(TriggeredNode::name, "send_depth", options.send_depth, found.limits.max_qp_wr, found.info.name);
    check_limit(TriggeredNode::name, "receive_depth", options.receive_depth, deepest_receive_queue(found),
                found.info.name);

    auto node = std::make_shared<TriggeredNode>();
    node->options = options;
    efa::is_supported(device) ? open_on_efa(*node, domain) : open_on_mlx5(*node, domain, xrc_domain);
    node->send_queue.refusal = first_refusal(options);
    node->receive_queue.depth = options.receive_depth;
    node->receive_queue.most_pieces = options.receive_pieces;

    // A card cannot pin gdrcopy's mapping, so of all a queue pair's memory only these can be in the GPU.
    const std::size_t flags = std::size_t{node->sends.entries.count} + node->receives.entries.count;
    node->words = node->memory->blocks.emplace_back(allocate_block(4 * flags, placement)).get();
    node->sends.flags = reinterpret_cast<std::uint32_t*>(node->words->start);
    node->receives.flags = node->sends.flags + node->sends.entries.count;
    for (CompletionRing* ring : {&node->sends, &node->receives}) {
        ring->pair = node.get();
        ring->claimants.resize(ring->entries.count);
    }
    Inside::set(owner, node->pair.raw(), node);
}

bool has_waits(const CompletionRing& queue) {
    for (std::uint32_t index = queue.consumed; index != queue.claimed; ++index) {
        if (ring::load(queue.busy(index)) != 0) return true;
    }
    return false;
}

// Kernels may have taken some, and have told only the record.
void drop_entries(CompletionRing& queue) {
    queue.consumed += (be32toh(ring::load(queue.entries.record)) - queue.consumed) & 0xffffff;
    while (queue.entries.has(queue.consumed)) ++queue.consumed;
    queue.claimed = queue.consumed;
    queue.entries.consume_up_to(queue.consumed);
}

}  // namespace

// The blocks are aligned to pages, and last as long as the parent domain.
void* RingMemory::allocate(std::size_t size, std::size_t /*alignment*/, std::uint64_t resource_type) noexcept {
    try {
        const auto add = [&](std::size_t bytes) {
            return blocks.emplace_back(allocate_block(std::max<std::size_t>(bytes, 1), triggered::Placement::host))
                .get();
        };
        if (resource_type != MLX5DV_RES_TYPE_DBR) return add(size)->start;
        if (records_ == nullptr) records_ = add(page_size());
        return records_->start + record_spacing * records_used_++;
    } catch (const std::exception&) {
        return nullptr;
    }
}

Block& RingMemory::holding(const void* inside) const {
    for (const auto& block : blocks) {
        if (inside >= block->start && inside < block->start + block->size) return *block;
    }
    fail(TriggeredNode::name, EOPNOTSUPP, "the provider did not take a ring from the parent domain's allocator");
}

namespace triggered {

QueuePair::QueuePair(const ProtectionDomain& domain, const QueuePairOptions& options, Placement placement) {
    if (options.transport == Transport::xrc_target)
        fail(TriggeredNode::name, EINVAL, "an XRC target needs an XrcDomain");
    give_new(*this, domain, nullptr, options, placement);
}

QueuePair::QueuePair(const ProtectionDomain& domain, const XrcDomain& xrc_domain, const QueuePairOptions& options,
                     Placement placement) {
    QueuePairOptions as_target = options;
    as_target.transport = Transport::xrc_target;
    give_new(*this, domain, &xrc_domain, as_target, placement);
}

void QueuePair::connect(const Address& peer) {
    auto& node = node_of<TriggeredNode>(*this);
    // Connecting again would pass through `reset`, and rewind the rings under us.
    constexpr const char* call = "triggered::QueuePair::connect";
    const State now = state();
    if (now == State::error) fail(call, EINVAL, "it is in error. Call reset() first");
    if (now > State::init && node_of<QueuePairNode>(node.pair).peer) {
        fail(call, EISCONN, "it has a peer already. Call reset() first");
    }
    node.pair.connect(peer);
    if (node.send_queue.refusal == ENOTCONN) node.send_queue.refusal = 0;
}

void QueuePair::abort() { node_of<TriggeredNode>(*this).pair.move_to(State::error); }

void QueuePair::reset() {
    constexpr const char* call = "triggered::QueuePair::reset";
    auto& node = node_of<TriggeredNode>(*this);
    const Transport transport = node.options.transport;
    if (transport == Transport::dc_target) fail(call, EINVAL, "a DC target cannot be reset, and outlives errors");
    const bool sends = node.options.send_depth != 0;
    if ((sends && !node.counters && (node.prepared() != node.fired() || !node.has_rung_all())) ||
        has_waits(node.sends) || has_waits(node.receives)) {
        fail(call, EBUSY,
             "a list or a stream still has some of its sends or waits. Clear the lists, call abort(), and synchronize");
    }
    node.pair.move_to(State::reset);
    node_of<QueuePairNode>(node.pair).peer.reset();
    // The receives of an XRC target are in a queue of their own, and stay.
    if (!node.receive_queue.is_shared) {
        drop_entries(node.sends);
        drop_entries(node.receives);
        node.efa ? node.efa->rewind() : node.send_queue.rewind();
        node.receive_queue.posted = node.receive_queue.completed = 0;
        if (node.receive_queue.record != nullptr) ring::store(node.receive_queue.record, 0U);
        if (sends) ring::store(node.send_ring().record, 0U);
    }
    node.counters.reset();
    node.executor = nobody;
    node.send_queue.refusal = first_refusal(node.options);
    node.pair.move_to(first_state_of(transport));
}

}  // namespace triggered
}  // namespace anyverbs
