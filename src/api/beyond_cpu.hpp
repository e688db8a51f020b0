// Keys whose addresses the CPU cannot read: those of GPUs, dma-bufs, device memory and indirect keys. A Slice has no
// room to say so, and inlining one would crash.
#pragma once

#include <cstdint>
#include <span>

#include "anyverbs/verbs/work.hpp"

namespace anyverbs::detail {

// Marks a range for as long as it lives.
class BeyondCpu {
public:
    BeyondCpu(std::uint32_t key, std::uint64_t address, std::uint64_t length, bool may_be_gpu = false);
    BeyondCpu(const BeyondCpu&) = delete;
    BeyondCpu& operator=(const BeyondCpu&) = delete;
    ~BeyondCpu();

    static bool has_any(std::span<const Slice> slices) noexcept;
    // Whether this process has registered memory that may be a GPU's.
    static bool any_on_gpu() noexcept;

private:
    std::uint32_t key_;
    std::uint64_t address_;
    std::uint64_t length_;
    bool may_be_gpu_;
};

}  // namespace anyverbs::detail
