// The parts of the view that change. Each takes a device's position, and most are the `read` of a Node.
#pragma once

#include <cstdint>

#include "abi/paths/view.hpp"

namespace anyverbs::abi::paths {

enum class Counter : std::uint8_t {
    sent_bytes,
    received_bytes,
    sent_words,  // Of four bytes.
    received_words,
    sent_packets,
    received_packets,
};

Content read_state(int device, std::uint32_t /*index*/);
Content read_physical_state(int device, std::uint32_t /*index*/);
Content read_gid(int device, std::uint32_t index);
Content read_gid_type(int device, std::uint32_t index);
Content read_gid_interface(int device, std::uint32_t index);
Content read_counter(int device, std::uint32_t counter);

DeviceFacts facts_of(int position);

}  // namespace anyverbs::abi::paths
