// What libmlx5 65 has and the oldest supported headers lack. tests/abi checks it against the headers of version 65.
#pragma once

#include <cstddef>
#include <cstdint>

namespace anyverbs::abi::newer {

inline constexpr std::uint64_t with_blue_flame = 1 << 8;
inline constexpr std::uint64_t mask_dc_read_depth = 1 << 14;
inline constexpr std::size_t dc_read_depth_offset = 152;  // Of the two limits, in struct mlx5dv_context.

}  // namespace anyverbs::abi::newer
