// Making triggered queue pairs, posting their receives and reading their completions.
#include "api/triggered/queues.hpp"

#include <cstdlib>
#include <cstring>

#include "anyverbs/vendors/efa.hpp"
#include "anyverbs/vendors/mlx5.hpp"
#include "api/creation.hpp"
#include "api/waiting.hpp"

namespace anyverbs {

using namespace detail;

namespace {

constexpr std::size_t record_spacing = 64;
constexpr const char* receiving = "triggered::QueuePair::receive";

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

triggered::CompletionQueue owner_of_ring(const triggered::QueuePair& pair, CompletionRing& ring, ibv_cq* raw) {
    triggered::CompletionQueue owner;
    Inside::set(owner, raw, {Inside::node(pair), &ring});
    return owner;
}

void read_arrival(const mlx5_cqe64& entry, ibv_wc& completion) noexcept {
    const unsigned kind = entry.op_own >> 4;
    const std::uint32_t source = be32toh(entry.flags_rqpn);
    completion.opcode = kind == MLX5_CQE_RESP_WR_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
    completion.wc_flags = (source >> 28 & 3) != 0 ? IBV_WC_GRH : 0;
    if (kind == MLX5_CQE_RESP_SEND_INV) {
        completion.wc_flags |= IBV_WC_WITH_INV;
        completion.invalidated_rkey = be32toh(entry.imm_inval_pkey);
    } else if (kind == MLX5_CQE_RESP_SEND) {
        completion.pkey_index = be32toh(entry.imm_inval_pkey) & 0xffff;
    } else {
        completion.wc_flags |= IBV_WC_WITH_IMM;
        completion.imm_data = entry.imm_inval_pkey;
    }
    completion.src_qp = source & 0xffffff;
    completion.sl = source >> 24 & 15;
    completion.slid = be16toh(entry.slid);
    completion.dlid_path_bits = entry.ml_path & 0x7f;
}

ibv_wc& inside(Completion& completion) noexcept { return const_cast<ibv_wc&>(completion.raw()); }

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

std::uint64_t ReceiveQueue::complete(std::uint16_t counter) noexcept {
    const std::uint32_t oldest = completed++;
    if (!is_shared) return ids[oldest & (ids.size() - 1)];
    reinterpret_cast<mlx5_wqe_srq_next_seg*>(entry(std::exchange(tail, counter)))->next_wqe_index = htobe16(counter);
    return ids[counter];
}

void CompletionRing::check_ours(const char* call) const {
    if (this == &pair->sends && pair->counters) [[unlikely]]
        fail(call, EBUSY, "the send queue has been handed over to kernels, which take its completions");
}

bool CompletionRing::take(ibv_wc& completion, bool only_claimed) noexcept {
    if (consumed != claimed ? ring::load(busy(consumed)) != 0 : only_claimed) return false;
    if (!entries.has(consumed)) return false;
    if (!pair->efa) {
        read_cqe(completion);
    } else if (pair->efa->complete(entries.owner_word(consumed), entries.size, completion)) {
        ++pair->receive_queue.completed;
    }
    if (claimed == consumed++) claimed = consumed;
    entries.consume_up_to(consumed);
    return true;
}

inline void CompletionRing::read_cqe(ibv_wc& completion) const noexcept {
    const auto& entry = reinterpret_cast<const mlx5_cqe64*>(entries.owner_word(consumed) + 1)[-1];
    completion = {.byte_len = be32toh(entry.byte_cnt), .qp_num = be32toh(entry.sop_drop_qpn) & 0xffffff};
    const unsigned kind = entry.op_own >> 4;
    if (kind == MLX5_CQE_REQ || kind == MLX5_CQE_REQ_ERR) {
        pair->send_queue.complete(be16toh(entry.wqe_counter), completion);
    } else {
        completion.wr_id = pair->receive_queue.complete(be16toh(entry.wqe_counter));
        read_arrival(entry, completion);
    }
    if (kind == MLX5_CQE_REQ_ERR || kind == MLX5_CQE_RESP_ERR) [[unlikely]] {
        const auto* bytes = reinterpret_cast<const std::uint8_t*>(&entry);
        const Status status = triggered::status_of(bytes[offsetof(mlx5_err_cqe, syndrome)]);
        completion = {.wr_id = completion.wr_id,
                      .status = status == Status::success ? IBV_WC_GENERAL_ERR : static_cast<ibv_wc_status>(status),
                      .opcode = completion.opcode,
                      .vendor_err = bytes[offsetof(mlx5_err_cqe, vendor_err_synd)],
                      .qp_num = completion.qp_num};
    }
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

Status status_of(std::uint32_t syndrome) noexcept {
    if (syndrome >= ring::efa::status_mark) return efa_status_of(syndrome - ring::efa::status_mark);
    switch (syndrome) {
        case 0: return Status::success;
        case MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR: return Status::local_length_error;
        case MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR: return Status::local_operation_error;
        case MLX5_CQE_SYNDROME_LOCAL_PROT_ERR: return Status::local_protection_error;
        case MLX5_CQE_SYNDROME_WR_FLUSH_ERR: return Status::flushed;
        case MLX5_CQE_SYNDROME_MW_BIND_ERR: return Status::bind_error;
        case MLX5_CQE_SYNDROME_BAD_RESP_ERR: return Status::bad_response;
        case MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR: return Status::local_access_error;
        case MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR: return Status::remote_invalid_request;
        case MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR: return Status::remote_access_error;
        case MLX5_CQE_SYNDROME_REMOTE_OP_ERR: return Status::remote_operation_error;
        case MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR: return Status::retries_exceeded;
        case MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR: return Status::rnr_retries_exceeded;
        case MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR: return Status::remote_abort;
        default: return Status::general_error;
    }
}

std::size_t CompletionQueue::poll(std::span<Completion> into) {
    auto& ring = node_of<CompletionRing>(*this);
    ring.check_ours("triggered::CompletionQueue::poll");
    std::size_t count = 0;
    while (count < into.size() && ring.take(inside(into[count]), false)) ++count;
    return count;
}

std::optional<Completion> CompletionQueue::try_next(Timeout timeout) {
    Completion completion{};
    if (!ring::await(std::max(timeout, no_wait).count(), [&] { return poll({&completion, 1}) != 0; })) return {};
    return completion;
}

Completion CompletionQueue::next(Timeout timeout) {
    return or_timeout("triggered::CompletionQueue::next", try_next(timeout));
}

std::size_t CompletionQueue::retire(std::span<Completion> into) {
    auto& ring = node_of<CompletionRing>(*this);
    std::size_t count = 0;
    while (count < into.size() && ring.take(inside(into[count]), true)) ++count;
    return count;
}

std::size_t CompletionQueue::retire() {
    std::size_t count = 0;
    for (Completion completion{}; retire({&completion, 1}) != 0; ++count) completion.check();
    return count;
}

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

std::uint32_t QueuePair::number() const { return node_of<TriggeredNode>(*this).pair.number(); }

Address QueuePair::address() const { return node_of<TriggeredNode>(*this).pair.address(); }

const QueuePairOptions& QueuePair::options() const { return node_of<TriggeredNode>(*this).options; }

State QueuePair::state() const { return node_of<TriggeredNode>(*this).pair.state(); }

Placement QueuePair::placement() const { return node_of<TriggeredNode>(*this).words->placement(); }

std::uint32_t QueuePair::shared_queue() const {
    if (options().transport != Transport::xrc_target) fail(TriggeredNode::name, EINVAL, "it is not an XRC target");
    return node_of<TriggeredNode>(*this).shared_receives.number();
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
