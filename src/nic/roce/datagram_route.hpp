// UD and UC on the wire, whose packets nobody answers.
#pragma once

#include <cstdint>

#include "nic/roce/outbox.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::roce {

class DatagramRoute final : public Route {
public:
    explicit DatagramRoute(Outbox& outbox) noexcept : outbox_(outbox) {}
    virtual ~DatagramRoute() = default;

    void aim(const Ends& ends, std::uint8_t mtu) noexcept {
        ends_ = ends;
        mtu_ = mtu;
    }
    Carried carry(Transfer& transfer) noexcept override;

private:
    Carried carry_datagram(const Transfer& transfer) noexcept;

    Outbox& outbox_;
    Ends ends_{};
    std::uint8_t mtu_ = 0;
};

// Hands a UD packet to its queue pair, or to the members of its group.
void take_datagram(const Ends& ends, const Packet& packet) noexcept;

}  // namespace anyverbs::nic::roce
