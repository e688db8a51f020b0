// The socket that the packets of one address family leave by.
//
// It is unconnected and has "don't fragment", which is when Linux gives packets the IPv4 ids that the ICRC needs to
// know. The price is a route lookup for each datagram. So when the last few have been alike and there is nothing to do,
// the next is begun, empty and with MSG_MORE: the kernel finds its route and buffer then, and waits for its bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "nic/base/explain.hpp"
#include "nic/base/system.hpp"
#include "nic/links/roce/medium.hpp"
#include "nic/links/roce/socket_message.hpp"
#include "nic/transport/counters.hpp"
#include "settings/network.hpp"

namespace anyverbs::nic::roce {

class SendingSocket {
public:
    SendingSocket(int family, const settings::Interface& interface, Counters& counters)
        : family_(family), interface_(interface), counters_(counters) {
        open();
    }

    [[nodiscard]] std::uint16_t port() const noexcept { return port_; }
    [[nodiscard]] std::uint32_t most_in_burst() const noexcept { return most_in_burst_; }

    [[nodiscard]] int recent_error() const noexcept;
    // What cannot be sent is lost, and counted.
    void send(std::span<const Burst> bursts) noexcept;
    // For a moment when nothing is waiting.
    void prepare() noexcept {
        if (alike_in_a_row_ == enough_alike && begun_ns_ == 0) begin_datagram();
    }
    [[nodiscard]] bool is_prepared() const noexcept { return begun_ns_ != 0; }

private:
    static constexpr std::uint32_t enough_alike = 4;

    // All that the kernel is told of a datagram, but for its bytes.
    struct Shape {
        Addresses addresses;
        std::uint16_t segment_size;  // Zero for a single packet.
    };
    static Shape shape_of(const Burst& burst) noexcept;

    void open();
    msghdr describe(const Shape& shape, std::span<const std::byte> bytes, Letter& letter) const noexcept;
    void note_shape(std::span<const Burst> bursts) noexcept;
    void begin_datagram() noexcept;
    bool finish_datagram(const Burst& burst) noexcept;
    [[gnu::cold]] std::size_t survive_failure(const Burst& burst) noexcept;
    bool renew() noexcept;

    int family_;
    const settings::Interface& interface_;
    Counters& counters_;
    Descriptor socket_;
    std::uint16_t port_ = 0;
    std::uint32_t most_in_burst_ = 64;  // The kernel's UDP_MAX_SEGMENTS, before Linux 6.9.
    int last_error_ = 0;
    std::uint64_t last_error_ns_ = 0;

    Shape expected_{};
    std::uint32_t alike_in_a_row_ = 0;
    std::uint64_t begun_ns_ = 0;  // Zero unless the kernel holds an empty datagram of that shape.
};

}  // namespace anyverbs::nic::roce
