// Port spaces with no table and no daemon: to hold a port is to hold abstract socket names.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "nic/base/rendezvous.hpp"
#include "nic/cm/transport.hpp"

namespace anyverbs::nic::cm {

// The names that a binding answers to: one, or two for an IPv6 wildcard that takes IPv4 as well.
std::vector<std::string> port_names(const Service& service, bool ipv6_only);

// Keeps every overlapping binding off the port while the result lives. Empty if one is there already.
std::vector<Descriptor> guard_port(const Rendezvous& rendezvous, const Service& service, bool ipv6_only);
bool is_port_guarded(const Rendezvous& rendezvous, const Service& service, bool ipv6_only);
// Whether what is in the way is a wildcard, or is in the way of one.
bool clashes_by_wildcard(const Rendezvous& rendezvous, const Service& service, bool ipv6_only);

// Shows that an id shares that very address. Empty if so many do that one more makes no difference.
Descriptor share_port(const Rendezvous& rendezvous, const Service& service);
bool is_port_shared(const Rendezvous& rendezvous, const Service& service);

// Port numbers that no other process is given. They are reserved in blocks, for one descriptor each.
class EphemeralPorts {
public:
    class Lease {
    public:
        explicit Lease(EphemeralPorts& pool) : pool_(pool), port_(pool.take()) {}
        Lease(const Lease&) = delete;
        Lease& operator=(const Lease&) = delete;
        ~Lease() { pool_.give_back(port_); }
        [[nodiscard]] std::uint16_t port() const noexcept { return port_; }

    private:
        EphemeralPorts& pool_;
        std::uint16_t port_;
    };

    explicit EphemeralPorts(const Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

private:
    struct Block {
        Descriptor reservation;
        std::uint64_t used = 0;  // One bit for each port.
    };

    std::uint16_t take();
    void give_back(std::uint16_t port) noexcept;
    unsigned add_block();

    const Rendezvous& rendezvous_;
    std::map<unsigned, Block> blocks_;
};

}  // namespace anyverbs::nic::cm
