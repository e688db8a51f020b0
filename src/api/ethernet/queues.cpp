// Work queues and RSS, and the polling of completions that tell of frames.
#include <net/if.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <vector>

#include "anyverbs/ethernet.hpp"
#include "api/creation.hpp"
#include "api/ethernet/multi_packet.hpp"
#include "api/objection.hpp"

namespace anyverbs {

using namespace detail;

int CompletionQueue::poll_frames(std::span<Completion> into) noexcept {
    auto* queue = reinterpret_cast<ibv_cq_ex*>(raw());
    MultiPacketRing* ring = static_cast<CompletionsNode&>(*Inside::node(*this)).multi_packet.get();
    ibv_poll_cq_attr attributes{};
    if (const int error = into.empty() ? ENOENT : ibv_start_poll(queue, &attributes))
        return error == ENOENT ? 0 : -error;
    std::size_t count = 0;
    do {
        auto& wc = reinterpret_cast<ibv_wc&>(into[count]);
        wc = {.wr_id = queue->wr_id, .status = queue->status, .qp_num = ibv_wc_read_qp_num(queue)};
        if (wc.status != IBV_WC_SUCCESS) {
            wc.vendor_err = ibv_wc_read_vendor_err(queue);
        } else if (wc.opcode = ibv_wc_read_opcode(queue); wc.opcode == IBV_WC_RECV) {
            wc.byte_len = ibv_wc_read_byte_len(queue);
            wc.wc_flags = ibv_wc_read_wc_flags(queue) | Inside::of_frame;
            wc.imm_data = ibv_wc_read_flow_tag(queue);
            wc.pkey_index = ibv_wc_read_cvlan(queue);
        }
        if (ring != nullptr) ring->describe(wc);
    } while (++count != into.size() && ibv_next_poll(queue) == 0);
    ibv_end_poll(queue);
    return static_cast<int>(count);
}

namespace ethernet {
namespace {

constexpr std::size_t repeated_table = 256;
constexpr std::array<std::uint8_t, 40> usual_key{0x6d, 0x5a, 0x56, 0xda, 0x25, 0x5b, 0x0e, 0xc2, 0x41, 0x67,
                                                 0x25, 0x3d, 0x43, 0xa3, 0x8f, 0xb0, 0xd0, 0xca, 0x2b, 0xcb,
                                                 0xae, 0x7b, 0x30, 0xb4, 0x77, 0xcb, 0x2d, 0xa3, 0x80, 0x30,
                                                 0xf2, 0x0c, 0x6a, 0x42, 0xb7, 0x3b, 0xbe, 0xac, 0x01, 0xfa};

int move_queue(ibv_wq* queue, ibv_wq_state state) noexcept {
    ibv_wq_attr change{.attr_mask = IBV_WQ_ATTR_STATE, .wq_state = state};
    return ibv_modify_wq(queue, &change);
}

// A table may keep the queue after its owner has gone, so the owner stops it.
struct WorkQueueNode : Node {
    static constexpr const char* name = "WorkQueue";
    ~WorkQueueNode() override {
        if (raw == nullptr || !may_destroy()) return;
        before_waiting();
        if (move_queue(raw, IBV_WQS_RESET) != 0) take_cause();
    }

    std::shared_ptr<Child<ibv_wq>> queue;
    ibv_wq* raw = nullptr;
    WorkQueueOptions options;
    std::shared_ptr<MultiPacketRing> ring;
};

std::uint32_t log_of(const char* name, std::uint32_t value) {
    if (!std::has_single_bit(value)) fail("WorkQueue", EINVAL, "{} is {}, but must be a power of two", name, value);
    return std::countr_zero(value);
}

ibv_wq* create_multi_packet(const DeviceNode& device, const CompletionsNode& completions,
                            const WorkQueueOptions& options, ibv_wq_init_attr& attributes) {
    require_mlx5("mlx5dv_create_wq", device, "multi-packet receive queues");
    if (!completions.has_frames || completions.is_used)
        fail("WorkQueue", EINVAL, "a multi-packet queue needs a new completion queue of its own, made with `frames`");
    if (options.pieces != 1)
        fail("WorkQueue", EINVAL, "pieces is {}, but a multi-packet queue takes 1", options.pieces);
    mlx5dv_wq_init_attr extra{MLX5DV_WQ_INIT_ATTR_MASK_STRIDING_RQ,
                              {log_of("stride_size", options.stride_size), log_of("strides", options.strides), 0}};
    return verbs().mlx5dv_create_wq(device.raw, &attributes, &extra);
}

// Each stride may hold a frame, and so make a completion.
void make_room_for_strides(const DeviceNode& device, const CompletionQueue& completions, std::uint64_t strides) {
    check_limit("WorkQueue", "depth times strides", strides, device.limits.max_cqe, "its completion queue");
    if (strides > completions.depth())
        check("ibv_resize_cq", verbs().ibv_resize_cq(completions.raw(), static_cast<int>(strides)));
}

std::shared_ptr<Child<ibv_rwq_ind_table>> make_table(const std::shared_ptr<DeviceNode>& device,
                                                     std::span<const WorkQueue* const> queues) {
    constexpr const char* call = "ibv_create_rwq_ind_table";
    if (queues.empty() || std::ranges::count(queues, nullptr) != 0)
        fail(call, EINVAL, "RSS needs at least one work queue, and no null");
    auto table = std::make_shared<Child<ibv_rwq_ind_table>>(device);
    for (const WorkQueue* queue : queues) table->needs.push_back(node_of<WorkQueueNode>(*queue).queue);
    std::vector<ibv_wq*> entries(
        std::has_single_bit(queues.size()) ? queues.size() : std::max(repeated_table, std::bit_ceil(queues.size())));
    for (std::size_t i = 0; i != entries.size(); ++i) entries[i] = queues[i % queues.size()]->raw();
    ibv_rwq_ind_table_init_attr attributes{static_cast<std::uint32_t>(std::countr_zero(entries.size())), entries.data(),
                                           0};
    table->own(call, ibv_create_rwq_ind_table(device->raw, &attributes), ibv_destroy_rwq_ind_table);
    return table;
}

// Zeros if it has none.
Mac mac_of_interface(std::uint32_t index) {
    Mac found{};
    ifreq request{};
    const int socket = ::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (socket < 0) refused("socket", errno);
    if (if_indextoname(index, &request.ifr_name[0]) != nullptr && ioctl(socket, SIOCGIFHWADDR, &request) == 0)
        std::memcpy(found.data(), &request.ifr_hwaddr.sa_data[0], found.size());
    close(socket);
    return found;
}

}  // namespace

// A port of the software NIC may have no interface of its own, but can resolve its own GID.
Mac mac(const Device& device, int port) {
    constexpr const char* call = "ethernet::mac";
    if (device.port(port).link_layer != IBV_LINK_LAYER_ETHERNET)
        fail(call, EOPNOTSUPP, "port {} of {} is not on Ethernet{}", port, device.info().name,
             device.info().software ? ". Set ANYVERBS_LINK=ethernet" : "");
    ibv_gid_entry entry{};
    check("ibv_query_gid_ex", verbs()._ibv_query_gid_ex(device.raw(), port, 0, &entry, 0, sizeof entry));
    if (!device.info().software) return mac_of_interface(entry.ndev_ifindex);
    Mac found{};
    ibv_ah_attr own{.grh = {.dgid = entry.gid}, .is_global = 1, .port_num = static_cast<std::uint8_t>(port)};
    check(call, -verbs().ibv_resolve_eth_l2_from_gid(device.raw(), &own, found.data(), nullptr));
    return found;
}

WorkQueue::WorkQueue(const ProtectionDomain& domain, const CompletionQueue& completions,
                     const WorkQueueOptions& options) {
    auto node = std::make_shared<WorkQueueNode>();
    auto queue = std::make_shared<Protected<ibv_wq>>(share<DomainNode>(domain));
    const DeviceNode& device = *queue->device;
    auto& sink = node_of<CompletionsNode>(completions);
    const std::uint32_t flags = (options.strips_vlan ? IBV_WQ_FLAGS_CVLAN_STRIPPING : 0) |
                                (options.scatters_fcs ? IBV_WQ_FLAGS_SCATTER_FCS : 0);
    ibv_wq_init_attr attributes{.wq_type = IBV_WQT_RQ,
                                .max_wr = options.depth,
                                .max_sge = options.pieces,
                                .pd = domain.raw(),
                                .cq = completions.raw(),
                                .comp_mask = IBV_WQ_INIT_ATTR_FLAGS,
                                .create_flags = flags};
    const bool has_strides = options.stride_size != 0 || options.strides != 0;
    ibv_wq* made =
        has_strides ? create_multi_packet(device, sink, options, attributes) : ibv_create_wq(device.raw, &attributes);
    queue->own("ibv_create_wq", made, ibv_destroy_wq);
    if (has_strides) make_room_for_strides(device, completions, std::uint64_t{attributes.max_wr} * options.strides);
    depend<CompletionsNode>(*queue, completions);
    check("ibv_modify_wq", move_queue(made, IBV_WQS_RDY));
    if (has_strides)
        sink.multi_packet = node->ring = std::make_shared<MultiPacketRing>(made, options.stride_size, options.strides);
    node->options = options;
    node->options.depth = attributes.max_wr;
    node->options.pieces = attributes.max_sge;
    node->queue = queue;
    node->raw = made;
    give(*this, node);
}

Posted WorkQueue::post(std::span<Receive> batch) noexcept {
    if (raw() == nullptr) return {0, EBADF};
    if (batch.empty()) return {};
    ibv_recv_wr* next = Inside::link(batch);
    MultiPacketRing* ring = static_cast<WorkQueueNode&>(*Inside::node(*this)).ring.get();
    int error = ring == nullptr ? ibv_post_wq_recv(raw(), next, &next) : 0;
    while (ring != nullptr && next != nullptr && (error = ring->post(*next)) == 0) next = next->next;
    if (error == 0) return {batch.size()};
    const std::size_t accepted = Inside::index(batch, next);
    return error == EMSGSIZE
               ? object(accepted, {error, "a multi-packet receive is one piece of at least strides times stride_size"})
               : Posted{accepted, error};
}

const WorkQueueOptions& WorkQueue::options() const { return node_of<WorkQueueNode>(*this).options; }

void WorkQueue::reset() {
    const auto& node = node_of<WorkQueueNode>(*this);
    before_waiting();
    const auto cycle = [this] {
        check("ibv_modify_wq", move_queue(raw(), IBV_WQS_RESET));
        check("ibv_modify_wq", move_queue(raw(), IBV_WQS_RDY));
    };
    node.ring ? node.ring->start_over(cycle) : cycle();
}

RssQueuePair::RssQueuePair(const ProtectionDomain& domain, std::span<const WorkQueue* const> queues,
                           const RssOptions& options) {
    auto node = std::make_shared<QueuePairNode>(node_of<DomainNode>(domain).device);
    const auto table = make_table(node->device, queues);
    node->needs.push_back(table);
    node->options = {
        .transport = Transport::raw_packet, .path = {.port = options.port}, .mlx5_flags = options.mlx5_flags};
    std::array key = options.key.value_or(usual_key);
    ibv_qp_init_attr_ex attributes{
        .qp_type = IBV_QPT_RAW_PACKET,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
        .pd = depend<DomainNode>(*node, domain),
        .rwq_ind_tbl = table->raw,
        .rx_hash_conf = {IBV_RX_HASH_FUNC_TOEPLITZ, key.size(), key.data(),
                         static_cast<std::uint32_t>(options.fields)}};
    options.mlx5_flags != mlx5::CreateFlags::none ? create_mlx5_queue_pair(*node, attributes)
                                                  : create_standard_queue_pair(*node, attributes);
    give(*this, node);
}

}  // namespace ethernet
}  // namespace anyverbs
