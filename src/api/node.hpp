// What lies behind an owner. Nodes are shared, and each holds those that must outlast it.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "anyverbs/connection/batch.hpp"
#include "anyverbs/verbs/queue_pair.hpp"
#include "api/failure.hpp"
#include "api/forks.hpp"
#include "api/table.hpp"
#include "api/waiting.hpp"

namespace anyverbs::detail {

struct Node : Origin {
    Node() noexcept { ++count; }
    Node(const Node&) = delete;
    Node& operator=(const Node&) = delete;
    virtual ~Node() { --count; }

    // On hardware a child's handles name the parent's objects, so to destroy them would take them from the parent.
    [[nodiscard]] bool may_destroy() const noexcept { return !is_inherited() || chosen_table()->is_software(); }

    static inline std::atomic<std::size_t> count{0};
};

// A forked child can only close it. To use it would wait for ever, or disturb the parent.
struct ParentsNode : Node {};

template <class Raw>
struct Handle : Node {
    ~Handle() override {
        if (raw == nullptr || destroy == nullptr || !may_destroy()) return;
        before_waiting();
        if (destroy(raw) == 0) return;
        // Something made through a raw handle still uses it, so the device may still use all that it needs.
        [[maybe_unused]] const auto* leaked = new (std::nothrow) auto(std::move(needs));
        take_cause();
    }

    // Call it straight after the function that made the object, for errno's sake.
    void own(const char* call, Raw* made, int (*destroyer)(Raw*)) {
        raw = check(call, made);
        destroy = destroyer;
    }

    Raw* raw = nullptr;
    int (*destroy)(Raw*) = nullptr;
    std::vector<std::shared_ptr<const void>> needs;  // Released after the object is destroyed.
};

struct DomainNode;
class MultiPacketRing;
class RailDomains;

struct DeviceNode : Handle<ibv_context> {
    static constexpr const char* name = "Device";

    DeviceInfo info;
    ibv_device_attr limits{};
    Mutex mutex;
    std::weak_ptr<DomainNode> domain_of_ids;  // Under `mutex`.
};

// An object of a device.
template <class Raw>
struct Child : Handle<Raw> {
    explicit Child(const std::shared_ptr<DeviceNode>& parent) : device(parent) { this->needs.push_back(parent); }

    std::shared_ptr<DeviceNode> device;
};

struct DomainNode : Child<ibv_pd> {
    static constexpr const char* name = "ProtectionDomain";
    using Child::Child;

    // Set if it stands for a domain on each of several devices. `raw` is then the first of those.
    std::shared_ptr<RailDomains> rails;

    void check_single() const {
        if (!rails) return;
        fail(name, EINVAL, "it spans the rails of a Connection, and serves only for regions and pools. Make another");
    }
};

// An object of a protection domain.
template <class Raw>
struct Protected : Child<Raw> {
    explicit Protected(const std::shared_ptr<DomainNode>& parent) : Child<Raw>(parent->device), domain(parent) {
        parent->check_single();
        this->needs.push_back(parent);
    }

    std::shared_ptr<DomainNode> domain;
};

struct XrcDomainNode : Child<ibv_xrcd> {
    static constexpr const char* name = "XrcDomain";
    using Child::Child;
};

struct ChannelNode : Child<ibv_comp_channel> {
    static constexpr const char* name = "CompletionChannel";
    using Child::Child;

    // Queue pairs stay with the parent, so in a forked child nothing comes until it has made one of its own.
    void check_served(const char* kind) const {
        if (served_in != forks) fail_inherited(kind);
    }

    std::atomic<unsigned> served_in{forks};
};

struct CompletionsNode : Child<ibv_cq> {
    static constexpr const char* name = "CompletionQueue";
    using Child::Child;

    bool shares_channel = false;
    bool has_frames = false;
    std::atomic<bool> is_used{false};               // By any queue, ever.
    std::shared_ptr<MultiPacketRing> multi_packet;  // If it serves one.
    ChannelNode* channel = nullptr;                 // Null on a device that has no completion events.
    Mutex sleeping;                                 // Held by the one waiter that sleeps on the channel.
};

struct SharedReceivesNode : Protected<ibv_srq> {
    static constexpr const char* name = "SharedReceiveQueue";
    using Protected::Protected;
    std::uint32_t depth = 0;
};

struct QueuePairNode : Child<ibv_qp> {
    static constexpr const char* name = "QueuePair";
    using Child::Child;
    ~QueuePairNode() override;

    QueuePairOptions options;
    std::uint32_t psn = 0;
    std::optional<Address> peer;
    Mutex mutex;
    std::vector<std::pair<Gid, std::uint16_t>> groups;           // Under `mutex`.
    std::unordered_map<ibv_flow*, std::shared_ptr<Node>> flows;  // The same.

    std::uint64_t operations = 0;  // What its builders can do: ibv_qp_create_send_ops_flags.
    ibv_qp_ex* builders = nullptr;
    mlx5dv_qp_ex* mlx5_builders = nullptr;
};

// The way into the private parts of the public classes.
struct Inside {
    using Kind = Work::Kind;

    template <class Raw>
    static const std::shared_ptr<Node>& node(const Owner<Raw>& owner) noexcept {
        return owner.node_;
    }
    template <class Raw>
    static void set(Owner<Raw>& owner, std::type_identity_t<Raw>* raw, const std::shared_ptr<Node>& node) noexcept {
        owner.raw_ = raw;
        owner.node_ = node;
    }

    static ibv_send_wr& request(Work& work) noexcept { return work.request_; }
    static Work::Extra& extra(Work& work) noexcept { return work.extra_; }
    static const Work::Extra& extra(const Work& work) noexcept { return work.extra_; }

    static ibv_recv_wr* link(std::span<Receive> batch) noexcept { return Receive::link(batch); }
    static std::size_t index(std::span<Receive> batch, const ibv_recv_wr* request) noexcept {
        return Receive::index(batch, request);
    }
    static constexpr unsigned of_frame = Completion::of_frame;
    static constexpr unsigned receive_goes_on = Completion::receive_goes_on;

    using BatchContents = Batch::Contents;
    static BatchContents& contents(Batch& batch) noexcept { return batch.contents_; }
    static std::uint64_t id(const Batch& batch) noexcept { return batch.id_; }

    static void describe(MemoryRegion& region, void* start, std::uint64_t address, std::size_t size,
                         Access access) noexcept {
        region.start_ = start;
        region.address_ = address;
        region.size_ = size;
        region.access_ = access;
    }
    static void route(QueuePair& pair, Kind direct, bool takes_receives) noexcept {
        pair.direct_ = direct;
        pair.takes_receives_ = takes_receives;
    }
};

[[noreturn]] inline void fail_closed(const char* name) {
    fail(name, EBADF, "this {} is closed, moved from, or was never opened", name);
}

// Even if it has stayed with the parent.
template <class Kind, class Raw>
Kind& any_node_of(const Owner<Raw>& owner) {
    if (!owner) fail_closed(Kind::name);
    return static_cast<Kind&>(*Inside::node(owner));
}

template <class Kind, class Raw>
Kind& node_of(const Owner<Raw>& owner) {
    auto& node = any_node_of<Kind>(owner);
    if (std::is_base_of_v<ParentsNode, Kind> && node.is_inherited()) [[unlikely]]
        fail_inherited(Kind::name);
    return node;
}

template <class Kind, class Raw>
std::shared_ptr<Kind> share(const Owner<Raw>& owner) {
    return {Inside::node(owner), &node_of<Kind>(owner)};
}

template <class Raw, class Kind>
void give(Owner<Raw>& owner, const std::shared_ptr<Kind>& node) noexcept {
    Inside::set(owner, node->raw, node);
}

// Another owner of a node, for the classes that have no members of their own.
template <class Public, class Kind>
Public owner_of(const std::shared_ptr<Kind>& node) noexcept {
    Public owner;
    give(owner, node);
    return owner;
}

// Makes `node` hold `other`, which must be of the same open device, and returns the other's handle.
template <class Kind, class Raw, class OtherRaw>
OtherRaw* depend(Child<Raw>& node, const Owner<OtherRaw>& other) {
    auto needed = share<Kind>(other);
    if (needed->device->raw != node.device->raw) {
        fail(Kind::name, EINVAL, "this {} was made on another opening of a device ({}). Make all on the same Device",
             Kind::name, needed->device->info.name);
    }
    if constexpr (std::is_same_v<Kind, DomainNode>) needed->check_single();
    if constexpr (std::is_same_v<Kind, CompletionsNode>) {
        if (needed->multi_packet) fail(Kind::name, EINVAL, "it is a multi-packet queue's, and can serve nothing else");
        needed->is_used = true;
        if (needed->channel != nullptr) needed->channel->served_in = forks;
    }
    node.needs.push_back(std::move(needed));
    return other.raw();
}

// Gives back a pool's wholly free regions.
void trim(const MemoryPool& pool);

// The domain that ids and connections share on a device.
std::shared_ptr<DomainNode> shared_domain(const Device& device);

// The node of a context that the connection manager owns.
std::shared_ptr<DeviceNode> borrowed_device(ibv_context* context);

}  // namespace anyverbs::detail
