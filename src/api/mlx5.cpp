#include "anyverbs/vendors/mlx5.hpp"

#include "api/beyond_cpu.hpp"
#include "api/creation.hpp"

namespace anyverbs {

using namespace detail;

namespace {

struct KeyNode : Protected<mlx5dv_mkey> {
    static constexpr const char* name = "IndirectKey";
    using Protected::Protected;

    std::uint16_t entries = 0;
    std::uint64_t size = 0;
    std::optional<BeyondCpu> mark;

    void resize(std::uint64_t bytes) {
        size = bytes;
        mark.emplace(raw->lkey, 0, bytes);
    }
};

bool is_mlx5(const DeviceNode& device) {
    return verbs().has(Library::mlx5) && verbs().mlx5dv_is_supported(device.raw->device);
}

std::uint64_t standard_operations(const QueuePairNode& node) {
    if (node.options.transport == Transport::raw_packet) return IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_TSO;
    std::uint64_t operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    if (node.options.transport == Transport::ud) return operations;
    operations |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_SEND_WITH_INV |
                  IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_BIND_MW;
    if (node.options.transport == Transport::uc) return operations;
    operations |= IBV_QP_EX_WITH_RDMA_READ;
    if (node.device->limits.atomic_cap == IBV_ATOMIC_NONE) return operations;
    return operations | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
}

// posting.cpp unpacks it.
Work layout_work(KeyNode& key, Inside::Kind kind, const void* entries, std::size_t count, std::uint32_t rounds,
                 Access access) {
    const bool interleaved = kind == Inside::Kind::interleaved_layout;
    if (count == 0 || rounds == 0) fail(KeyNode::name, EINVAL, "a layout needs at least one entry and one round");
    check_limit(KeyNode::name, interleaved ? "the number of strides, plus one," : "the number of pieces",
                count + (interleaved ? 1 : 0), key.entries, "max_entries");
    if ((access & (Access::remote_write | Access::remote_atomic)) != Access::none)
        access = access | Access::local_write;

    Work work;
    Inside::extra(work.inlined()).kind = kind;
    ibv_send_wr& request = Inside::request(work);
    request.opcode = IBV_WR_DRIVER1;
    request.sg_list = static_cast<ibv_sge*>(const_cast<void*>(entries));
    request.num_sge = static_cast<int>(count);
    request.wr.atomic = {reinterpret_cast<std::uintptr_t>(key.raw), rounds, 0, static_cast<std::uint32_t>(access)};
    return work;
}

}  // namespace

void detail::require_mlx5(const char* call, const DeviceNode& device, const char* feature) {
    if (device.info.name.starts_with("mlx5")) verbs(Library::mlx5);  // Says so if only the library is missing.
    if (is_mlx5(device)) return;
    fail(call, EOPNOTSUPP, "{} has no {}: that needs an mlx5 device. {}", device.info.name, feature,
         remedy_for_kind(device));
}

bool detail::would_scatter(const QueuePairNode& node) {
    const Transport transport = node.options.transport;
    return (transport == Transport::rc || transport == Transport::uc || transport == Transport::dc_target) &&
           is_mlx5(*node.device);
}

void detail::create_mlx5_queue_pair(QueuePairNode& node, ibv_qp_init_attr_ex& attributes) {
    constexpr const char* call = "mlx5dv_create_qp";
    const QueuePairOptions& options = node.options;
    const bool is_initiator = options.transport == Transport::dc_initiator;
    const bool is_target = options.transport == Transport::dc_target;
    require_mlx5(call, *node.device, is_initiator || is_target ? "DC transport" : "mlx5_flags or mlx5_send_ops");

    mlx5::CreateFlags flags = options.mlx5_flags;
    if (would_scatter(node) && !has(flags, mlx5::CreateFlags::allow_scatter_to_cqe)) {
        flags = flags | mlx5::CreateFlags::disable_scatter_to_cqe;
    }
    mlx5dv_qp_init_attr extra{.create_flags = static_cast<std::uint32_t>(flags),
                              .send_ops_flags = static_cast<std::uint64_t>(options.mlx5_send_ops)};
    if (extra.create_flags != 0) extra.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS;
    if (extra.send_ops_flags != 0) extra.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS;
    if (is_initiator || is_target) {
        extra.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_DC;
        extra.dc_init_attr.dc_type = is_target ? MLX5DV_DCTYPE_DCT : MLX5DV_DCTYPE_DCI;
        if (is_target) extra.dc_init_attr.dct_access_key = options.key;
    }
    if (is_initiator || (extra.send_ops_flags != 0 && !is_target)) {
        attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attributes.send_ops_flags = node.operations = standard_operations(node);
    }

    ibv_qp* made = verbs().mlx5dv_create_qp(node.device->raw, &attributes, &extra);
    if (const int error = errno; made == nullptr) {
        refused(call, error,
                fmt::format("{} makes no {} queue pair of this size with mlx5_flags {:#x} and mlx5_send_ops {:#x}",
                            node.device->info.name, to_string(options.transport),
                            static_cast<std::uint32_t>(options.mlx5_flags), extra.send_ops_flags));
    }
    node.own(call, made, verbs().ibv_destroy_qp);
    if (node.operations == 0) return;
    node.builders = check("ibv_qp_to_qp_ex", verbs().ibv_qp_to_qp_ex(made));
    node.mlx5_builders = check("mlx5dv_qp_ex_from_ibv_qp_ex", verbs().mlx5dv_qp_ex_from_ibv_qp_ex(node.builders));
}

namespace mlx5 {

bool is_supported(const Device& device) { return is_mlx5(node_of<DeviceNode>(device)); }

Capabilities capabilities(const Device& device) {
    require_mlx5("mlx5dv_query_device", node_of<DeviceNode>(device), "mlx5 capabilities");
    // The library fills in, and keeps the bits of, only what the device has.
    mlx5dv_context answer{.comp_mask = MLX5DV_CONTEXT_MASK_TUNNEL_OFFLOADS | MLX5DV_CONTEXT_MASK_DYN_BFREGS |
                                       MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS | MLX5DV_CONTEXT_MASK_DCI_STREAMS |
                                       MLX5DV_CONTEXT_MASK_WR_MEMCPY_LENGTH};
    check("mlx5dv_query_device", verbs().mlx5dv_query_device(device.raw(), &answer));
    return {.flags = answer.flags,
            .tunnel_offloads = answer.tunnel_offloads_caps,
            .max_dynamic_doorbells = answer.max_dynamic_bfregs,
            .lag_ports = answer.num_lag_ports,
            .log_max_dc_streams = answer.dci_streams_caps.max_log_num_concurent,
            .max_memcpy_length = answer.max_wr_memcpy_length};
}

IndirectKey::IndirectKey(const ProtectionDomain& domain, std::uint16_t max_entries) {
    auto node = std::make_shared<KeyNode>(share<DomainNode>(domain));
    require_mlx5("mlx5dv_create_mkey", *node->device, "indirect keys");
    mlx5dv_mkey_init_attr attributes{domain.raw(), MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, max_entries};
    node->own("mlx5dv_create_mkey", verbs().mlx5dv_create_mkey(&attributes), verbs().mlx5dv_destroy_mkey);
    node->entries = attributes.max_entries;
    give(*this, node);
}

Work IndirectKey::list(std::span<const Slice> pieces, Access access) {
    auto& key = node_of<KeyNode>(*this);
    Work work = layout_work(key, Inside::Kind::list_layout, pieces.data(), pieces.size(), 1, access);
    key.resize(Pieces(pieces).length());
    return work;
}

Work IndirectKey::interleave(std::span<const Stride> strides, std::uint32_t rounds, Access access) {
    auto& key = node_of<KeyNode>(*this);
    Work work = layout_work(key, Inside::Kind::interleaved_layout, strides.data(), strides.size(), rounds, access);
    std::uint64_t round = 0;
    for (const Stride& stride : strides) {
        // The library would drop the upper bits in silence.
        check_limit(KeyNode::name, "a stride's length plus skip", std::uint64_t{stride.first.length} + stride.skip,
                    UINT16_MAX, "mlx5");
        round += stride.first.length;
    }
    key.resize(round * rounds);
    return work;
}

std::uint64_t IndirectKey::size() const { return node_of<KeyNode>(*this).size; }

Slice IndirectKey::slice(std::uint64_t offset, std::uint64_t length) const {
    return {offset, static_cast<std::uint32_t>(part(offset, length, size(), UINT32_MAX)), raw()->lkey};
}

RemoteBuffer IndirectKey::remote(std::uint64_t offset, std::uint64_t length) const {
    return {offset, part(offset, length, size(), rest), raw()->rkey};
}

}  // namespace mlx5
}  // namespace anyverbs
