// Connection manager messages as they cross a wire: management datagrams, with IP addressing in their private data.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "nic/cm/message.hpp"

namespace anyverbs::nic::cm {

using MadBytes = std::array<std::byte, 256>;

// A message, and what only the wire needs beside it. Of its addresses, only the ports and the path's GIDs are used.
struct Mad {
    enum class About : std::uint8_t { request, reply, other };

    Message message;
    std::uint64_t transaction;
    __be64 guid;
    std::uint64_t service_id;
    std::uint16_t source_port;
    std::uint32_t remote_qp;  // In a DREQ.
    About about;              // In a REJ or an MRA.
    bool is_xrc;              // A REP then has its queue pair in another field.
};

constexpr std::uint64_t service_id_of(rdma_port_space space, std::uint16_t port) noexcept {
    return std::uint64_t{space} << 16 | port;
}

MadBytes encode(const Mad& mad) noexcept;
// Nothing if it is malformed, or not a message that we have.
std::optional<Mad> decode(std::span<const std::byte> bytes) noexcept;

}  // namespace anyverbs::nic::cm
