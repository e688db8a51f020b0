// The parts of the view that change. Each takes a device's position, and most are the `read` of a Node.
#pragma once

#include <cstdint>

#include "abi/paths/view.hpp"

namespace anyverbs::abi::paths {

Content read_state(int device, std::uint32_t /*index*/);
Content read_physical_state(int device, std::uint32_t /*index*/);
Content read_gid(int device, std::uint32_t index);
Content read_gid_type(int device, std::uint32_t index);
Content read_gid_interface(int device, std::uint32_t index);

DeviceFacts facts_of(int position);

}  // namespace anyverbs::abi::paths
