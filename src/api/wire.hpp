// Little-endian fields of the stored formats, which docs/cpp.md describes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "anyverbs/base/types.hpp"

namespace anyverbs::detail {

// In GCC 12, std::ranges::copy goes byte by byte.
inline void copy_bytes(std::span<const std::byte> from, std::byte* to) noexcept {
    std::copy(from.begin(), from.end(), to);
}

template <class Number>
void store(std::byte* at, Number value) noexcept {
    for (std::size_t i = 0; i < sizeof value; ++i) at[i] = static_cast<std::byte>(value >> (8 * i));
}

template <class Number>
Number load(const std::byte* at) noexcept {
    std::uint64_t value = 0;
    for (std::size_t i = 0; i < sizeof(Number); ++i) value |= std::to_integer<std::uint64_t>(at[i]) << (8 * i);
    return static_cast<Number>(value);
}

}  // namespace anyverbs::detail
