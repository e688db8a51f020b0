// Keys whose addresses the CPU cannot read: those of GPUs, dma-bufs, device memory and indirect keys. A Slice has no
// room to say so, and inlining one would crash.
#pragma once

#include <cstdint>
#include <span>

#include "anyverbs/work.hpp"

namespace anyverbs::detail {

// Marks a range for as long as it lives.
class BeyondCpu {
public:
    BeyondCpu(std::uint32_t key, std::uint64_t address, std::uint64_t length);
    BeyondCpu(const BeyondCpu&) = delete;
    BeyondCpu& operator=(const BeyondCpu&) = delete;
    ~BeyondCpu();

    static bool has_any(std::span<const Slice> slices) noexcept;

private:
    std::uint32_t key_;
    std::uint64_t address_;
    std::uint64_t length_;
};

}  // namespace anyverbs::detail
