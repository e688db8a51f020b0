// Where to map what the NIC needs in the middle of one of the program's own memory calls.
#pragma once

#include <cstdint>

namespace anyverbs::nic {

// The kernel would choose a hole that the program has just made, and may mean to fill again. It takes this as a hint.
// `like` is where the pages are now, if they are to move.
std::uint64_t far_place(std::uint64_t length, std::uint64_t like = 0) noexcept;

}  // namespace anyverbs::nic
