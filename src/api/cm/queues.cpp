// An id's device, domain and queue pair.
#include <algorithm>

#include "api/cm/nodes.hpp"
#include "api/creation.hpp"

namespace anyverbs::cm {

using namespace detail;

namespace {

int destroy_own_queue_pair(ibv_qp* pair) {
    RawId& id = *static_cast<RawId*>(pair->qp_context);
    const std::lock_guard guard(id.channel->fetching);
    id.leave_groups();  // An attached queue pair cannot be destroyed.
    chosen_table()->rdma_destroy_qp(id.raw);
    return 0;
}

IdNode& node_with_queue_pair(const Id& id) {
    auto& node = node_of<IdNode>(id);
    if (id.raw()->qp == nullptr) fail("Id", EINVAL, "the id has no queue pair of its own. Call create_queue_pair()");
    return node;
}

CompletionQueue given_or_new(const CompletionQueue* given, const Device& device, std::uint32_t depth) {
    if (given != nullptr) return owner_of<CompletionQueue>(share<CompletionsNode>(*given));
    const std::uint32_t most = node_of<DeviceNode>(device).limits.max_cqe;
    return CompletionQueue(device, {.depth = std::clamp(depth, 1U, most)});
}

}  // namespace

std::vector<Device> devices() {
    int count = 0;
    const Table& table = verbs(Library::rdmacm);
    const std::unique_ptr<ibv_context*, void (*)(ibv_context**)> list(
        check("rdma_get_devices", table.rdma_get_devices(&count)), table.rdma_free_devices);
    std::vector<Device> result;
    result.reserve(count);
    for (int i = 0; i < count; ++i) result.push_back(owner_of<Device>(borrowed_device(list.get()[i])));
    return result;
}

Device Id::device() const {
    ibv_context* context = node_of<IdNode>(*this).id->raw->verbs;
    if (context == nullptr) {
        fail("Id", EINVAL, "the id has no device yet. Call resolve_address(), or bind() it to one address");
    }
    return owner_of<Device>(borrowed_device(context));
}

ProtectionDomain Id::domain() const {
    auto& node = node_of<IdNode>(*this);
    if (!node.domain) node.domain = shared_domain(device());
    return owner_of<ProtectionDomain>(node.domain);
}

QueuePair& Id::create_queue_pair(const QueuePairOptions& options, const ProtectionDomain* given_domain,
                                 const CompletionQueue* sends, const CompletionQueue* receives) {
    constexpr const char* call = "rdma_create_qp";
    auto& node = node_of<IdNode>(*this);
    if (raw()->qp != nullptr) fail(call, EINVAL, "the id has a queue pair already");
    const Device opened = device();
    const bool is_datagram = raw()->qp_type == IBV_QPT_UD;
    const QueuePairOptions plain{.transport = is_datagram ? Transport::ud : Transport::rc,
                                 .send_depth = options.send_depth,
                                 .receive_depth = options.receive_depth,
                                 .send_pieces = options.send_pieces,
                                 .receive_pieces = options.receive_pieces,
                                 .inline_size = options.inline_size,
                                 .shared_receives = options.shared_receives,
                                 .key = is_datagram ? RDMA_UDP_QKEY : 0U,
                                 .path = {.port = raw()->port_num},
                                 .mlx5_flags = is_datagram ? mlx5::CreateFlags::none : options.mlx5_flags};
    const auto protection = given_domain != nullptr ? share<DomainNode>(*given_domain) : share<DomainNode>(domain());
    if (protection->device->raw != opened.raw()) {
        fail(call, EINVAL, "the domain is of another opening of a device. Make it on Id::device()");
    }
    const SharedReceiveQueue* shared = options.shared_receives;
    CompletionQueue sent = given_or_new(sends, opened, options.send_depth);
    CompletionQueue received =
        given_or_new(receives, opened, shared != nullptr ? shared->attributes().max_wr : options.receive_depth);

    auto pair = std::make_shared<QueuePairNode>(share<DeviceNode>(opened));
    pair->needs.push_back(node.id);
    ibv_qp_init_attr_ex plan = plan_queue_pair(*pair, owner_of<ProtectionDomain>(protection), sent, received, plain);
    plan.qp_context = node.id.get();
    if (would_scatter(*pair) || plain.mlx5_flags != mlx5::CreateFlags::none) {
        // rdma_create_qp takes no flags of mlx5's. The connection manager moves whichever queue pair the id names.
        create_mlx5_queue_pair(*pair, plan);
        auto [attributes, mask] = attributes_for(State::init);
        check("ibv_modify_qp", verbs().ibv_modify_qp(pair->raw, &attributes, mask));
        raw()->qp = pair->raw;
    } else {
        check(call, verbs().rdma_create_qp(raw(), plan.pd, reinterpret_cast<ibv_qp_init_attr*>(&plan)));
    }
    pair->own(call, raw()->qp, destroy_own_queue_pair);
    finish_queue_pair(node.queue_pair, pair, plan.cap);

    node.domain = protection;
    node.sends = std::move(sent);
    node.receives = std::move(received);
    node.shared_receives =
        shared != nullptr ? owner_of<SharedReceiveQueue>(share<SharedReceivesNode>(*shared)) : SharedReceiveQueue();
    return node.queue_pair;
}

QueuePair& Id::queue_pair() const { return node_with_queue_pair(*this).queue_pair; }

CompletionQueue& Id::send_completions() const { return node_with_queue_pair(*this).sends; }

CompletionQueue& Id::receive_completions() const { return node_with_queue_pair(*this).receives; }

Posted Id::post(const Work& work) noexcept {
    if (raw() == nullptr) return {0, EBADF};
    return static_cast<IdNode&>(*Inside::node(*this)).queue_pair.post(work);
}

Posted Id::post(Receive receive) noexcept {
    if (raw() == nullptr) return {0, EBADF};
    auto& node = static_cast<IdNode&>(*Inside::node(*this));
    return node.shared_receives ? node.shared_receives.post(receive) : node.queue_pair.post(receive);
}

std::pair<ibv_qp_attr, int> Id::attributes_for(State state) const {
    rdma_cm_id* id = node_of<IdNode>(*this).id->raw;
    std::pair result{ibv_qp_attr{.qp_state = static_cast<ibv_qp_state>(state)}, 0};
    if (verbs().rdma_init_qp_attr(id, &result.first, &result.second) != 0) {
        refused("rdma_init_qp_attr", errno, "the id has had no request or response yet");
    }
    return result;
}

void Id::move_to(QueuePair& external, State goal) const {
    constexpr const char* call = "Id::move_to";
    const Device opened = device();
    const std::string& name = node_of<QueuePairNode>(external).device->info.name;
    if (name != opened.info().name) {
        fail(call, EINVAL, "the queue pair is on {}, but the id is on {}", name, opened.info().name);
    }
    if (goal < State::init || goal > State::ready_to_send) return external.move_to(goal);

    const bool is_datagram = raw()->qp_type == IBV_QPT_UD;
    State now = external.state();
    if (is_datagram || now > goal) external.move_to(now = State::reset);
    // Even from `init` that step is taken, since it brings the port, the partition and the peer's rights.
    const int first = now <= State::init ? IBV_QPS_INIT : static_cast<int>(now) + 1;
    for (int next = first; next <= static_cast<int>(goal); ++next) {
        if (is_datagram && next != IBV_QPS_INIT) {
            external.modify({.qp_state = static_cast<ibv_qp_state>(next)},
                            IBV_QP_STATE | (next == IBV_QPS_RTS ? IBV_QP_SQ_PSN : 0));
        } else {
            const auto [attributes, mask] = attributes_for(static_cast<State>(next));
            external.modify(attributes, mask);
        }
    }
}

}  // namespace anyverbs::cm
