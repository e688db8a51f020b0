#include "nic/cm/local_transport.hpp"

#include <cerrno>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/cm/local_peer.hpp"
#include "nic/cm/local_ports.hpp"

namespace anyverbs::nic::cm {
namespace {

std::string door_name(const std::string& port_name) { return port_name + "/in"; }

class LocalTransport final : public Transport {
public:
    LocalTransport(const settings::Settings& settings, Reactor& shared_reactor, TimerQueue& shared_timers,
                   Receiver& receiver)
        : rendezvous(settings.site()),
          reactor(shared_reactor),
          timers(shared_timers),
          settings_(settings),
          receiver_(receiver) {}

    std::unique_ptr<Binding> bind(const Service& service, PortUse use, bool ipv6_only) override;

    Contact reach(const Service& service, const Peer* outdated) override {
        const std::string name = port_names(service, true).front();
        if (const auto known = dialled_.find(name); known != dialled_.end()) {
            const auto peer = known->second.lock();
            if (peer && peer->is_open() && peer.get() != outdated) return {peer, true};
            dialled_.erase(known);
        }
        const auto far = service.address.place_beyond(settings_.host);
        const Rendezvous site(settings_.site_of(far ? far->host : settings_.host));
        Descriptor socket = site.connect(door_name(name));
        if (!socket) {
            const Address anywhere = Address::wildcard(service.address.family()).with_port(service.address.port());
            socket = site.connect(door_name(port_names({service.space, anywhere}, true).front()));
        }
        if (!socket) return {};
        std::erase_if(dialled_, [](const auto& entry) { return entry.second.expired(); });
        const auto peer = add_peer(std::move(socket));
        dialled_[name] = peer;
        return {peer, false};
    }

    void drop_peers() noexcept override {
        while (!peers_.empty()) peers_.first()->close();
        dialled_.clear();
    }

    std::shared_ptr<LocalPeer> add_peer(Descriptor socket) {
        auto peer = std::make_shared<LocalPeer>(std::move(socket), reactor, timers, receiver_);
        peers_.push_back(*peer);
        return peer;
    }

    const Rendezvous rendezvous;
    Reactor& reactor;
    TimerQueue& timers;
    EphemeralPorts ephemeral_ports{rendezvous};

private:
    const settings::Settings& settings_;
    Receiver& receiver_;
    IntrusiveList<LocalPeer> peers_;
    std::map<std::string, std::weak_ptr<LocalPeer>> dialled_;  // By the name of the port that led to each.
};

// A listening socket.
class Door {
public:
    Door(LocalTransport& transport, Descriptor socket)
        : transport_(transport), socket_(std::move(socket)), pause_(transport.timers, [this] { open(); }) {
        open();
    }

private:
    void open() {
        watch_.emplace(transport_.reactor, socket_.get(), [this] { admit(); });
    }

    void admit() {
        try {
            if (Descriptor socket = Rendezvous::accept(socket_)) {
                transport_.add_peer(std::move(socket))->stay_until_closed();
            }
        } catch (const Refusal& refusal) {
            // Out of descriptors. The socket stays readable, so watching it now would spin.
            constexpr std::uint64_t pause_ns = 100'000'000;
            explain("a connection request has to wait: {}", refusal.what());
            watch_.reset();
            pause_.start(pause_ns);
        }
    }

    LocalTransport& transport_;
    Descriptor socket_;
    std::optional<Watch> watch_;
    Timer pause_;
};

class LocalBinding final : public Binding {
public:
    LocalBinding(LocalTransport& transport, const Service& service, PortUse use, bool ipv6_only)
        : transport_(transport), service_(service), ipv6_only_(ipv6_only) {
        if (service.address.port() == 0) {
            pick_port(use);
        } else if (use == PortUse::shared) {
            share_ = share_port(transport.rendezvous, service);
            if (is_port_guarded(transport.rendezvous, service, ipv6_only)) refuse_taken();
        } else if (!guard()) {
            refuse_taken();
        }
    }

    [[nodiscard]] std::uint16_t port() const noexcept override { return service_.address.port(); }

    void listen(bool ipv6_only) override {
        if (std::exchange(ipv6_only_, ipv6_only) != ipv6_only) guards_.clear();
        const bool was_shared = static_cast<bool>(std::exchange(share_, {}));
        if (guards_.empty() && !guard()) {
            if (was_shared) share_ = share_port(transport_.rendezvous, service_);
            refuse_taken();
        }
        doors_.clear();  // Those of a call that ran out of memory after this step.
        std::list<Door> doors;
        for (const std::string& name : port_names(service_, ipv6_only)) {
            Descriptor socket = transport_.rendezvous.claim(door_name(name));
            if (!socket) refuse_taken();
            doors.emplace_back(transport_, std::move(socket));
        }
        doors_ = std::move(doors);
    }

    void turn_outgoing() noexcept override {
        if (!lease_.empty()) guards_.clear();
    }

private:
    bool guard() {
        guards_ = guard_port(transport_.rendezvous, service_, ipv6_only_);
        if (!guards_.empty() && is_port_shared(transport_.rendezvous, service_)) guards_.clear();
        return !guards_.empty();
    }

    [[noreturn]] void refuse_taken() const {
        refuse(clashes_by_wildcard(transport_.rendezvous, service_, ipv6_only_) ? EADDRNOTAVAIL : EADDRINUSE,
               "{} overlaps the address of another id on this fabric: choose another port, or port 0",
               service_.address.text());
    }

    void pick_port(PortUse use) {
        // A port that somebody has bound by number stays leased meanwhile, so that the next try gets another.
        do {
            service_.address = service_.address.with_port(lease_.emplace_front(transport_.ephemeral_ports).port());
        } while (use != PortUse::outgoing && !guard());
        lease_.erase(std::next(lease_.begin()), lease_.end());
    }

    LocalTransport& transport_;
    Service service_;
    bool ipv6_only_;
    std::list<EphemeralPorts::Lease> lease_;  // Empty if the program chose the port.
    std::vector<Descriptor> guards_;
    Descriptor share_;
    std::list<Door> doors_;
};

std::unique_ptr<Binding> LocalTransport::bind(const Service& service, PortUse use, bool ipv6_only) {
    return std::make_unique<LocalBinding>(*this, service, use, ipv6_only);
}

}  // namespace

std::unique_ptr<Transport> make_local_transport(const settings::Settings& settings, Reactor& reactor,
                                                TimerQueue& timers, Receiver& receiver) {
    return std::make_unique<LocalTransport>(settings, reactor, timers, receiver);
}

}  // namespace anyverbs::nic::cm
