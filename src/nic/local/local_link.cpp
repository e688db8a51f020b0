// The link between processes of one machine: claims a node, meets peers, and keeps a channel each way with each.

#include <linux/futex.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <bitset>
#include <optional>
#include <vector>

#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/local/inbound.hpp"
#include "nic/local/outbound.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {
namespace local {
namespace {

// Node 0 would give the special queue pair numbers 0 and 1, and the last node the multicast number.
constexpr std::uint32_t first_node = 1;
constexpr std::uint32_t usable_nodes = node_count - 2;
constexpr std::uint64_t accept_retry_ns = 20'000'000;

std::string node_name(std::uint32_t node) { return fmt::format("node/{}", node); }
std::string multicast_name(std::uint32_t node) { return fmt::format("multicast/{}", node); }

class LocalLink final : public Link, public Route {
public:
    LocalLink(Engine& engine, NodeChoice nodes)
        : engine_(engine),
          rendezvous_(engine.settings.fabric),
          directory_(file_.directory()),
          introductions_(engine.reactor, file_.descriptor()),
          accept_retry_(engine.reactor, [this] { listen(); }) {
        directory_.incarnation = random_bits();
        directory_.pid = getpid();
        if (engine.settings.direct_copy != settings::DirectCopy::off) directory_.own_address = address_of(&directory_);
        // Fails harmlessly where there is no Yama.
        if (engine.settings.direct_copy == settings::DirectCopy::on) prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
        claim_node(nodes);
        listen();
    }

    [[nodiscard]] std::uint32_t node() const noexcept override { return node_; }

    bool progress(Look look) noexcept override {
        bool busy = false;
        for (const auto& outbound : outbounds_) busy |= outbound->progress(look);
        for (const auto& inbound : inbounds_) busy |= inbound->progress(look);
        return busy;
    }

    std::atomic<std::uint32_t>& attention() noexcept override { return directory_.attention; }

    void vouch_with_this_thread() noexcept override {
        directory_.life = static_cast<std::uint32_t>(gettid());
        robust_head_.list.next = &robust_entry_;
        robust_entry_.next = &robust_head_.list;
        robust_head_.futex_offset = static_cast<long>(address_of(&directory_.life) - address_of(&robust_entry_));
        syscall(SYS_set_robust_list, &robust_head_, sizeof robust_head_);
    }

    ResponderRecord& queue_pair_record(std::uint32_t index) noexcept override { return directory_.queue_pairs[index]; }
    SharedQueueRecord& shared_queue_record(std::uint32_t index) noexcept override {
        return directory_.shared_queues[index];
    }

    ForeignRecord foreign_record(std::uint32_t qpn) noexcept override {
        if (node_of(qpn) == node_) return {{std::shared_ptr<void>(), &queue_pair_record(index_of(qpn))}, false};
        if (const auto opened = engine_.opened_queue_pairs.find(qpn); opened != engine_.opened_queue_pairs.end()) {
            return {opened->second->foreign_record(), false};
        }
        Outbound* owner = outbound_to(node_of(qpn));
        Directory* directory = owner != nullptr ? owner->peer().directory() : nullptr;
        if (directory == nullptr) return {nullptr, owner != nullptr && !owner->peer().met()};
        return {{owner->peer().directory_mapping(), &directory->queue_pairs[index_of(qpn)]}, false};
    }

    std::optional<KeyRecord> foreign_key(std::uint32_t qpn, std::uint32_t key) noexcept override {
        Outbound* owner = outbound_to(node_of(qpn));
        if (owner != nullptr) owner->peer().take_introduction();
        Directory* directory = owner != nullptr ? owner->peer().directory() : nullptr;
        if (directory == nullptr) return std::nullopt;
        KeyRecord& shared = directory->keys[slot_of(key)];
        // Pairs with the release in publish().
        return std::atomic_ref(shared.key).load(std::memory_order_acquire) == key ? std::optional(shared)
                                                                                  : std::nullopt;
    }

    void publish(const KeyRecord& record) noexcept override {
        if ((record.access & remote_rights) == 0 || record.kind == KeyKind::indirect) return;
        KeyRecord& shared = directory_.keys[slot_of(record.key)];
        KeyRecord closed = record;
        closed.key = 0;
        shared = closed;
        std::atomic_ref(shared.key).store(record.key, std::memory_order_release);  // Pairs with Shortcut::authorise().
    }

    void withdraw(const KeyRecord& record) noexcept override {
        if ((record.access & remote_rights) != 0) std::atomic_ref(directory_.keys[slot_of(record.key)].key).store(0);
        revoke({.key = record.key,
                .address = record.address,
                .length = record.kind == KeyKind::region || record.kind == KeyKind::window ? record.length : 0});
    }

    void revoke(const Revoked& revoked) noexcept override {
        for (const auto& outbound : outbounds_) outbound->revoke(revoked);
        // Pairs with the fence in Hazard(): either the peer sees what we have closed, or we see its hazard.
        std::atomic_thread_fence(std::memory_order_seq_cst);
        for (const auto& inbound : inbounds_) inbound->revoke(revoked);
    }

    void recall(std::uint32_t qpn) noexcept override {
        // If a request that we are serving has failed the queue pair, its sender may be waiting for us in the same way.
        const auto serving = std::ranges::find_if(inbounds_, [](const auto& inbound) { return inbound->is_serving(); });
        if (serving != inbounds_.end()) (*serving)->set_serving(false);
        for (const auto& outbound : outbounds_) outbound->recall(qpn, outbound->node() == node_);
        if (serving != inbounds_.end()) (*serving)->set_serving(true);
        revoke({.qpn = qpn});
    }

    void forget_share(std::uint32_t serial) noexcept override {
        for (const auto& inbound : inbounds_) inbound->forget_share(serial);
    }

    // Each process marks itself before it looks for others, so of any two, at least one finds the other.
    void meet_multicast_peers() override {
        if (!multicast_mark_) {
            Descriptor mark = rendezvous_.mark(multicast_name(node_));
            for (std::uint32_t node = first_node; node < first_node + usable_nodes; ++node) {
                if (rendezvous_.is_marked(multicast_name(node)) && meet(number_at(node)) != nullptr)
                    awaited_.push_back(node);
            }
            multicast_mark_ = std::move(mark);
        }
        engine_.wait_until([this] {
            std::erase_if(awaited_,
                          [this](std::uint32_t node) { return !routes_[node] || outbound_to(node)->peer().met(); });
            return awaited_.empty();
        });
        awaited_.clear();
    }

    void count_member(const ibv_gid& group, int change) noexcept override {
        directory_.members_of(group) += static_cast<std::uint32_t>(change);
    }

    Route& multicast_route() noexcept override { return *this; }

    // A multicast goes to all members or, for now, to none.
    Carried carry(Transfer& transfer) noexcept override {
        const auto has_members = [&](const Peer& peer) {
            return peer.directory() != nullptr && peer.directory()->members_of(transfer.request.group) != 0;
        };
        std::bitset<node_count> greeted_us;
        for (const auto& inbound : inbounds_) {
            if (has_members(inbound->peer()) && outbound_to(inbound->node()) != nullptr)
                greeted_us.set(inbound->node());
        }
        const auto wanted = [&](Outbound& outbound) {
            return greeted_us[outbound.node()] || has_members(outbound.peer());
        };
        for (const auto& outbound : outbounds_) {
            if (wanted(*outbound) && outbound->holds_back(transfer)) return Carried::when_roomy;
        }
        for (const auto& outbound : outbounds_) {
            if (wanted(*outbound) && outbound->carry(transfer) == Carried::faulted) return Carried::faulted;
        }
        return Carried::finished;
    }

private:
    [[nodiscard]] Identity identity() noexcept { return {node_, file_, introductions_}; }

    // Starting at random makes it unlikely that a new process gets the numbers of one that has just died.
    // EFA's numbers need a low node, so a process without such a device tries those last.
    void claim_node(NodeChoice nodes) {
        constexpr std::uint32_t low = low_nodes - first_node;
        const bool wants_low = std::ranges::count(engine_.settings.nics, settings::NicKind::efa) != 0;
        const std::uint32_t first = wants_low ? 0 : low;
        const std::uint32_t preferred = wants_low ? low : usable_nodes - low;
        for (std::uint32_t tries = 0; tries < usable_nodes; ++tries) {
            const auto place = tries < preferred ? (directory_.incarnation % preferred + tries) % preferred : tries;
            node_ = first_node + static_cast<std::uint32_t>(first + place) % usable_nodes;
            if (node_ % nodes.modulus != nodes.remainder) continue;
            listener_ = rendezvous_.claim(node_name(node_));
            if (listener_) return;
        }
        refuse(ENOMEM, "fabric {} has {} processes, which is the limit. Separate jobs with --fabric",
               engine_.settings.fabric, usable_nodes);
    }

    void listen() {
        accepting_.emplace(engine_.reactor, listener_.get(), [this] { accept(); });
    }

    void accept() {
        try {
            while (Descriptor socket = Rendezvous::accept(listener_)) {
                inbounds_.push_back(std::make_unique<Inbound>(std::move(socket), identity(),
                                                              [this](const Peer& peer) { close_inbound(peer); }));
            }
        } catch (const std::exception& error) {
            // The peer stays in the backlog, which would keep this thread spinning.
            complain(error.what());
            accepting_.reset();
            accept_retry_.start(accept_retry_ns);
        }
    }

    void close_inbound(const Peer& peer) noexcept {
        const auto inbound = std::find_if(inbounds_.begin(), inbounds_.end(),
                                          [&](const auto& candidate) { return &candidate->peer() == &peer; });
        // What the peer sent before it went is still delivered.
        while ((*inbound)->progress(Look::thorough)) {
        }
        inbounds_.erase(inbound);
    }

    Outbound* outbound_to(std::uint32_t node) noexcept { return static_cast<Outbound*>(route_to(number_at(node))); }

    [[gnu::cold, gnu::noinline]] LocalRoute* connect(std::uint32_t node) noexcept override {
        try {
            return meet(number_at(node));
        } catch (const std::exception& error) {
            complain(error.what());
            return nullptr;
        }
    }

    LocalRoute* meet(std::uint32_t number) override {
        const std::uint32_t node = node_of(number);
        if (routes_[node] != nullptr) return routes_[node];
        Descriptor socket = rendezvous_.connect(node_name(node));
        if (!socket) return nullptr;
        outbounds_.reserve(std::bit_ceil(outbounds_.size() + 1));  // Once it has said hello, its channel is taken.
        outbounds_.push_back(std::make_unique<Outbound>(std::move(socket), node, identity(),
                                                        [this, node](const Peer&) { close_outbound(node); }));
        routes_[node] = outbounds_.back().get();
        // So that catching up, before a control call, finds what this process has sent to itself.
        if (node == node_) {
            accept();
            for (const auto& inbound : inbounds_) inbound->peer().take_introduction();
        }
        return routes_[node];
    }

    void close_outbound(std::uint32_t node) noexcept {
        outbound_to(node)->give_up();
        file_.give_back(outbound_to(node)->channel_offset());
        routes_[node] = nullptr;
        std::erase_if(outbounds_, [node](const auto& outbound) { return outbound->node() == node; });
    }

    Engine& engine_;
    std::vector<std::unique_ptr<Inbound>> inbounds_;
    std::vector<std::unique_ptr<Outbound>> outbounds_;

    Rendezvous rendezvous_;
    OwnFile file_;
    Directory& directory_;
    Introductions introductions_;
    robust_list_head robust_head_{};
    robust_list robust_entry_{};

    std::uint32_t node_ = 0;
    Descriptor listener_;
    std::optional<Watch> accepting_;
    Timer accept_retry_;
    Descriptor multicast_mark_;
    std::vector<std::uint32_t> awaited_;
};

}  // namespace
}  // namespace local

std::unique_ptr<Link> make_local_link(Engine& engine, NodeChoice nodes) {
    return std::make_unique<local::LocalLink>(engine, nodes);
}

}  // namespace anyverbs::nic
