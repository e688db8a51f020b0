// Puts RoCEv2 packets into Ethernet, IP and UDP headers, and those frames into the file.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "nic/inspect/capture/file.hpp"
#include "nic/links/roce/packet.hpp"

namespace anyverbs::nic::capture {

struct Heading {
    ibv_gid from;
    ibv_gid to;
    std::uint16_t source_port;
    std::uint16_t ipv4_id;
    std::uint8_t traffic_class;
    std::uint8_t hop_limit;  // Zero for the usual.
};

// For traffic within this host, where each process gets an address from a range that no real network uses.
ibv_gid made_up_address(std::uint32_t node) noexcept;
Heading between_nodes(std::uint32_t from, std::uint32_t to) noexcept;
Heading to_group(std::uint32_t node, const ibv_gid& group) noexcept;

class Frames {
public:
    explicit Frames(File& file) noexcept : file_(file), turn_(file) {}

    // A UDP payload, as it is.
    void add(const Heading& heading, std::span<const std::byte> bytes) noexcept;
    // The same for a packet that is still to be put together.
    void add(const Heading& heading, const roce::Packet& packet) noexcept;

private:
    std::span<std::byte> begin(const Heading& heading, std::size_t length) noexcept;

    File& file_;
    File::Turn turn_;
};

}  // namespace anyverbs::nic::capture
