// The connection manager on QP 1. It works in a process that has no ids too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "nic/cm/mad.hpp"
#include "nic/links/roce/roce_link.hpp"

namespace anyverbs::nic::cm {

class WireTransport;

class WireAgent final : public roce::ManagementAgent {
public:
    explicit WireAgent(Core& its_core) noexcept : core(its_core) {}
    virtual ~WireAgent() = default;

    void take(const roce::Addresses& ends, const roce::Packet& packet, std::span<const std::byte> bytes,
              bool forwarded) override;
    bool pass_to_listener(const roce::Addresses& ends, std::span<const std::byte> bytes) noexcept override;
    void on_port_closed(const ibv_gid& host) override;
    void say_goodbye() noexcept override;

    // Null until the core has started.
    [[nodiscard]] roce::RoceLink* link() const noexcept {
        return static_cast<roce::RoceLink*>(core.workers.first().wire.get());
    }
    // The one that connections between hosts are made on at that address. Null if the process has none.
    [[nodiscard]] const Device* device(const ibv_gid& address) const noexcept;
    [[nodiscard]] std::uint64_t now() const noexcept { return link() != nullptr ? link()->medium().now() : 0; }
    void transmit(const roce::Addresses& ends, const Mad& mad) const noexcept;

    Core& core;
    WireTransport* transport = nullptr;  // A process has one at a time.

private:
    bool address_request(const roce::Addresses& ends, Mad& mad) const;
    bool forward_request(const roce::Addresses& ends, Mad& mad, std::span<const std::byte> bytes) const;
    bool complete_request(const roce::Addresses& ends, Mad& mad) const;
    void take_request(const roce::Addresses& ends, Mad& mad, std::span<const std::byte> bytes, bool forwarded) const;
    void take_probe(const roce::Addresses& ends, const Mad& mad, std::uint32_t connection,
                    std::span<const std::byte> bytes, bool forwarded) const;
};

}  // namespace anyverbs::nic::cm
