// UD and UC on the wire, whose packets nobody answers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "nic/links/roce/outbox.hpp"
#include "nic/transport/describe.hpp"
#include "nic/transport/link.hpp"
#include "nic/transport/worker.hpp"

namespace anyverbs::nic::roce {

class DatagramRoute final : public Route {
public:
    explicit DatagramRoute(Outbox& outbox) noexcept : outbox_(outbox) {}
    virtual ~DatagramRoute() = default;

    // A datagram that is longer than `mtu` goes in parts of `part_mtu`.
    void aim(const Addresses& addresses, std::uint8_t mtu, std::uint8_t part_mtu) noexcept {
        addresses_ = addresses;
        mtu_ = mtu;
        part_mtu_ = part_mtu;
    }
    SendStatus transmit(Transfer& transfer) noexcept override;

private:
    SendStatus transmit_datagram(const Transfer& transfer) noexcept;
    SendStatus transmit_in_parts(const Transfer& transfer, const Packet& whole) noexcept;
    bool add(const Transfer& transfer, const Packet& packet, std::uint32_t offset) noexcept;

    Outbox& outbox_;
    Addresses addresses_{};
    std::uint8_t mtu_ = 0;
    std::uint8_t part_mtu_ = 0;
    std::uint32_t datagrams_in_parts_ = 0;
};

// Hands a UD packet to its queue pair, or to the members of its group.
void take_datagram(Worker& worker, const Addresses& addresses, const Packet& packet) noexcept;

// Puts EFA's long datagrams together again. One whose parts do not all come, and in order, is lost.
class DatagramAssembly {
public:
    void take(Worker& worker, const Addresses& addresses, const Packet& part);

private:
    struct Begun {
        ibv_gid host;
        Packet last_part;
        std::vector<std::byte> bytes;
    };
    std::deque<Begun> begun_;  // Oldest first.
};

}  // namespace anyverbs::nic::roce
