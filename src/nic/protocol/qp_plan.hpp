// What a queue pair is made with, whichever call has asked for it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "nic/protocol/request.hpp"

namespace anyverbs::nic {

// As ibv_qp_type, with the meanings of IBV_QPT_DRIVER and of IBV_QPT_RAW_PACKET told apart.
enum class QpKind : std::uint8_t { rc, uc, ud, xrc_send, xrc_target, dc_initiator, dc_target, srd, raw, rss };

constexpr TransportType transport_of(QpKind kind) noexcept {
    using enum TransportType;
    constexpr std::array transports{rc, uc, ud, xrc, xrc, dc, dc, srd, raw, raw};
    return transports[static_cast<std::size_t>(kind)];
}

struct FrameOptions {
    bool strips_vlan = false;
    bool scatters_fcs = false;
    bool sees_tunnels = false;  // Its checksums, and its hash if it asks, are of the inner headers.
    // What has been sent through its own context.
    bool hears_own_unicast = false;
    bool hears_own_multicast = false;
};

// What raw packets and vendors' creation calls add.
struct QpOptions {
    std::uint64_t dc_key = 0;
    std::uint32_t send_blocks = 0;       // Of the vendor's send ring.
    std::uint16_t failed_streams = 0;    // With this many in error a DC initiator fails. Zero if it has no streams.
    std::uint16_t longest_wqe = 0;       // In the vendor's format, if the library's builders can make one.
    std::uint8_t vendor_operations = 0;  // Its send_ops_flags.
    // A payload of up to so many bytes goes to the completion, and to its buffer when that is polled.
    std::uint8_t receive_scatter = 0;
    std::uint8_t response_scatter = 0;
    bool unsolicited_writes = false;
    bool inline_writes = false;  // On a device that otherwise has inline data only in sends.
    FrameOptions frames;
    std::optional<std::uint32_t> user_index;  // For its completions in a ring, if the program has chosen it.
};

struct QueuePairPlan {
    ibv_qp_init_attr_ex verbs;  // What the kind or comp_mask leaves out is zero. The capacities are those granted.
    QpKind kind;
    QpOptions options;
    ibv_cq* idle_cq = nullptr;  // That of the queue which a DC queue pair lacks, and must name all the same.
};

}  // namespace anyverbs::nic
