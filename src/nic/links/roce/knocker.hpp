// Asks a host whether anything has its RoCE port open, with an empty datagram. The sending sockets cannot: one that
// hears of ICMP errors fails its next send, whoever that is for.
#pragma once

#include <cstdint>
#include <functional>

#include "nic/base/reactor.hpp"
#include "nic/protocol/gid.hpp"
#include "settings/settings.hpp"

namespace anyverbs::nic::roce {

class Knocker {
public:
    Knocker(Reactor& reactor, const settings::Interface& interface, std::function<void(const ibv_gid&)> on_closed);

    void knock(const ibv_gid& host) noexcept;

private:
    void read_errors();

    std::uint32_t interface_index_;
    std::function<void(const ibv_gid&)> on_closed_;
    Descriptor socket_;
    Watch watch_;
};

}  // namespace anyverbs::nic::roce
