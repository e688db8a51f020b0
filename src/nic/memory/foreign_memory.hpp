// Memory that a card reaches without the program's page tables: a dma-buf, or a GPU's own.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "nic/memory/gpu_copier.hpp"
#include "nic/memory/layout.hpp"

namespace anyverbs::nic {

struct DmaBufPart {
    int file;
    std::uint64_t offset;
    std::uint64_t length;

    // Refuses what Linux would. Programs find out from the error for -1 whether a device takes dma-bufs.
    void check() const;
};

// Made and destroyed without any lock. As a Layout, it takes addresses from address() on.
class ForeignMemory : public Layout {
public:
    enum class Reach : std::uint8_t {
        plain,   // It is ordinary memory, in a mapping of ours.
        mapped,  // The mapping crosses a bus, so only gather() and scatter() may use it.
        copied,  // Through the GpuCopier, so what is scattered lands later.
    };

    // `pointer` may be where CUDA has the same bytes, for a driver whose dma-bufs cannot be mapped.
    static std::shared_ptr<ForeignMemory> of_dma_buf(GpuCopier& copier, const DmaBufPart& part, bool writable,
                                                     std::uint64_t pointer);
    // Null unless it is a GPU's.
    static std::shared_ptr<ForeignMemory> of_pointer(GpuCopier& copier, std::uint64_t address, std::uint64_t length,
                                                     bool writable);

    ForeignMemory(const ForeignMemory&) = delete;
    ForeignMemory& operator=(const ForeignMemory&) = delete;
    virtual ~ForeignMemory() = default;

    [[nodiscard]] Reach reach() const noexcept { return reach_; }
    // It has the same offset in a page as the first byte has for the program.
    [[nodiscard]] std::uint64_t address() const noexcept { return address_; }
    [[nodiscard]] bool has_own_addresses() const noexcept override { return true; }

    bool is_imitation = false;  // Its descriptor is no dma-buf, so a card would refuse it.

protected:
    ForeignMemory() = default;

    Reach reach_ = Reach::mapped;
    std::uint64_t address_ = 0;
};

}  // namespace anyverbs::nic
