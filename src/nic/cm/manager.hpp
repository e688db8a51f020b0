// The connection manager of this process: finds the id that each message is for. Needs the control lock.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "nic/cm/transport.hpp"
#include "nic/transport/core.hpp"
#include "settings/liberties.hpp"

namespace anyverbs::nic::cm {

class Id;

class Manager final : public Receiver {
public:
    using MakeTransport = std::function<std::unique_ptr<Transport>(Receiver&)>;

    Manager(Core& its_core, MakeTransport make_transport) noexcept
        : core(its_core), make_transport_(std::move(make_transport)) {
        instance = this;
    }
    // A process has one, which is made with its NIC and never destroyed.
    static Manager& existing() noexcept { return *instance; }

    [[nodiscard]] std::size_t id_count() const noexcept { return ids_.size(); }

    // Gives the id its communication id.
    std::uint32_t enrol(Id& id);
    void remove(std::uint32_t number) noexcept;
    // Either peer may be null.
    void change_peer(std::uint32_t number, const Peer* from, const Peer* to);
    void add_listener(Id& id) { listeners_.push_back(&id); }
    void remove_listener(Id& id) noexcept { std::erase(listeners_, &id); }
    // A sender that gives up before our reply can name the connection only by its own number.
    void add_requester(const Peer& peer, std::uint32_t sender, Id& id);
    void remove_requester(const Peer& peer, std::uint32_t sender, const Id& id) noexcept;
    // The id that holds the latest request from that queue pair, or null.
    [[nodiscard]] Id* connected_to(const Peer& peer, std::uint32_t qp_number) const noexcept;

    void remove_device(const Device& device) noexcept;

    // Whether we wait where a program would otherwise have a race to lose.
    [[nodiscard]] bool has_grace() const noexcept { return !core.settings.allows(settings::Liberty::no_grace); }
    // How long a step is to take that is otherwise immediate: zero, or from `least_ns` to twice that.
    std::uint64_t lateness_ns(settings::Liberty liberty, std::uint64_t least_ns) noexcept;

    // In the child of a fork: lets go of the parent's ports and peers, and sends nothing.
    void after_fork_child() noexcept;

    Core& core;
    std::unique_ptr<Transport> transport;  // Made with the first id on each fabric.

private:
    void received(const std::shared_ptr<Peer>& peer, const Message& message) override;
    void lost(const Peer& peer) override;
    void timed_out(const Peer& peer) override;
    [[nodiscard]] bool is_connected(const Peer& peer) const noexcept override;
    [[nodiscard]] std::vector<Id*> ids_of(const Peer& peer) const;
    [[nodiscard]] Id* addressee(const Peer& peer, const Message& message) const noexcept;

    static inline Manager* instance = nullptr;

    MakeTransport make_transport_;
    std::map<std::uint32_t, Id*> ids_;
    std::set<std::pair<const Peer*, std::uint32_t>> by_peer_;
    std::vector<Id*> listeners_;
    std::map<std::pair<const Peer*, std::uint32_t>, Id*> requesters_;
    std::map<std::pair<const Peer*, std::uint32_t>, Id*> by_remote_queue_;
    std::array<std::uint64_t, settings::liberty_names.size()> late_steps_{};
    std::uint32_t last_number_ = 0;
    std::string fabric_;
};

}  // namespace anyverbs::nic::cm
