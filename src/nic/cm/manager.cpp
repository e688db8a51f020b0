#include "nic/cm/manager.hpp"

#include <algorithm>

#include "nic/base/dice.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/supervised.hpp"
#include "nic/cm/id.hpp"
#include "nic/cm/local_transport.hpp"
#include "nic/cm/wire_transport.hpp"

namespace anyverbs::nic::cm {

std::uint32_t Manager::enrol(Id& id) {
    if (fabric_ != core.settings.fabric) {
        if (transport) transport->drop_peers();
        transport = make_transport_(*this);
        fabric_ = core.settings.fabric;
    }
    do {
        ++last_number_;
    } while (last_number_ == 0 || !ids_.try_emplace(last_number_, &id).second);

    return last_number_;
}

void Manager::remove(std::uint32_t number) noexcept { ids_.erase(number); }

void Manager::add_requester(const Peer& peer, std::uint32_t sender, Id& id) {
    requesters_[{&peer, sender}] = &id;
    if (!id.is_datagram()) by_remote_queue_[{&peer, id.remote_offer().qp_number}] = &id;
}

void Manager::remove_requester(const Peer& peer, std::uint32_t sender, const Id& id) noexcept {
    const auto remove_from = [&](auto& table, std::uint32_t number) {
        const auto found = table.find({&peer, number});
        if (found != table.end() && found->second == &id) table.erase(found);
    };
    remove_from(requesters_, sender);
    remove_from(by_remote_queue_, id.remote_offer().qp_number);
}

Id* Manager::connected_to(const Peer& peer, std::uint32_t qp_number) const noexcept {
    const auto found = by_remote_queue_.find({&peer, qp_number});
    return found != by_remote_queue_.end() ? found->second : nullptr;
}

void Manager::remove_device(const Device& device) noexcept {
    for (const auto& [number, id] : ids_) {
        try {
            if (id->route().device == &device) id->lose_device();
        } catch (const std::exception& error) {
            explain("a connection manager event was lost: {}", error.what());
        }
    }
}

std::uint64_t Manager::lateness_ns(settings::Liberty liberty, std::uint64_t least_ns) noexcept {
    if (!core.settings.allows(liberty)) return 0;
    const auto subject = static_cast<std::size_t>(liberty);
    const std::uint64_t turn = late_steps_[subject]++;
    const std::uint64_t bits = roll(core.settings.seed, subject, turn);
    // A program that makes thousands of connections in a row must not take minutes.
    constexpr std::uint64_t always_late = 64;
    if (turn >= always_late && bits % 16 != 0) return 0;
    note_taken(liberty);
    return least_ns + (bits >> 8) % least_ns;
}

void Manager::after_fork_child() noexcept {
    if (transport) transport->drop_peers();
    for (const auto& [number, id] : ids_) id->after_fork_child();
}

void Manager::received(const std::shared_ptr<Peer>& peer, const Message& message) {
    if (!is_request(message.kind)) {
        // A message for an id that has gone needs no answer: the id's own last message is on its way.
        if (Id* id = addressee(*peer, message)) id->received(message);
        return;
    }
    const Service service{message.space, message.destination};
    const auto listener = std::ranges::find_if(listeners_, [&](const Id* id) { return id->listens_for(service); });
    if (listener == listeners_.end()) {
        peer->send(refusal_of(message, MessageStatus::no_listener));
    } else {
        (*listener)->take_request(peer, message);
    }
}

Id* Manager::addressee(const Peer& peer, const Message& message) const noexcept {
    if (message.receiver == 0) {
        const auto found = requesters_.find({&peer, message.sender});
        return found != requesters_.end() && message.kind == MessageKind::reject ? found->second : nullptr;
    }
    const auto found = ids_.find(message.receiver);
    return found != ids_.end() && found->second->peer() == &peer ? found->second : nullptr;
}

void Manager::timed_out(const Peer& peer) {
    for (Id* id : ids_of(peer)) id->peer_timed_out();
}

bool Manager::is_connected(const Peer& peer) const noexcept {
    return std::any_of(by_peer_.lower_bound({&peer, 0}), by_peer_.upper_bound({&peer, UINT32_MAX}),
                       [this](const auto& entry) { return ids_.at(entry.second)->is_established(); });
}

std::vector<Id*> Manager::ids_of(const Peer& peer) const {
    std::vector<Id*> found;
    for (auto entry = by_peer_.lower_bound({&peer, 0}); entry != by_peer_.end() && entry->first == &peer; ++entry)
        found.push_back(ids_.at(entry->second));
    return found;
}

void Manager::change_peer(std::uint32_t number, const Peer* from, const Peer* to) {
    if (from == to) return;
    if (to != nullptr) by_peer_.emplace(to, number);
    by_peer_.erase({from, number});
}

void Manager::lost(const Peer& peer) {
    for (Id* id : ids_of(peer)) id->peer_lost();
}

}  // namespace anyverbs::nic::cm
