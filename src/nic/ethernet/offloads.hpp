// What a card does to a frame for the program: checksums, TCP segmentation, VLAN stripping and the FCS.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "nic/ethernet/headers.hpp"
#include "nic/protocol/work.hpp"

namespace anyverbs::nic::ethernet {

// Those that `wanted` asks for, in the outer headers. A frame that lacks them stays as it is.
void fill_checksums(std::span<std::byte> frame, const Headers& headers, Offloads wanted) noexcept;

struct ChecksumsFound {
    bool network;
    bool transport;
};
ChecksumsFound check_checksums(std::span<const std::byte> frame, const Fields& fields, const Offsets& offsets) noexcept;

// Whether those are Ethernet, IP and TCP headers, and no more.
bool can_head_segments(std::span<const std::byte> header) noexcept;
// The frame begins with such a header, and its payload begins `offset` bytes into that of the whole request.
void make_segment(std::span<std::byte> frame, std::uint32_t offset, std::uint32_t mss, bool is_last) noexcept;

// Copies the frame to `to`, and gives its length there. `strips_vlan` needs a frame that has a tag.
std::uint32_t reshape(std::span<const std::byte> frame, bool strips_vlan, bool appends_fcs, std::byte* to) noexcept;

}  // namespace anyverbs::nic::ethernet
