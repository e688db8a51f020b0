// The connection manager of this process: finds the id that each message is for. Needs the engine's lock.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "nic/cm/transport.hpp"

namespace anyverbs::nic {
class Engine;
}

namespace anyverbs::nic::cm {

class Id;

class Manager final : public Receiver {
public:
    explicit Manager(Engine& host) noexcept : engine(host) {}

    // Gives the id its communication id.
    std::uint32_t enrol(Id& id);
    void remove(std::uint32_t number) noexcept;
    void add_listener(Id& id) { listeners_.push_back(&id); }
    void remove_listener(Id& id) noexcept { std::erase(listeners_, &id); }
    // A sender that gives up before our reply can name the connection only by its own number.
    void add_requester(const Peer& peer, std::uint32_t sender, Id& id) { requesters_[{&peer, sender}] = &id; }
    void remove_requester(const Peer& peer, std::uint32_t sender, const Id& id) noexcept;

    // In the child of a fork: lets go of the parent's ports and peers, and sends nothing.
    void leave_parent() noexcept;

    Engine& engine;
    std::unique_ptr<Transport> transport;  // Made with the first id on each fabric.

private:
    void received(const std::shared_ptr<Peer>& peer, const Message& message) override;
    void lost(const Peer& peer) override;
    void timed_out(const Peer& peer) override;
    [[nodiscard]] bool is_connected(const Peer& peer) const noexcept override;
    [[nodiscard]] Id* addressee(const Peer& peer, const Message& message) const noexcept;

    std::map<std::uint32_t, Id*> ids_;
    std::vector<Id*> listeners_;
    std::map<std::pair<const Peer*, std::uint32_t>, Id*> requesters_;
    std::uint32_t last_number_ = 0;
    std::string fabric_;
};

}  // namespace anyverbs::nic::cm
