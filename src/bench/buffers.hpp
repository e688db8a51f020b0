// The registered buffers that messages come from or go to.
#pragma once

#include <anyverbs/verbs/memory.hpp>
#include <cstddef>
#include <cstdint>
#include <span>

namespace anyverbs::bench {

// Goes round the offsets of some buffers in a scattered order, which no prefetcher follows. Two tours of the same shape
// agree, so one side knows where the other's next message lands.
class Tour {
public:
    Tour(std::uint32_t size, std::uint32_t count);

    // The bytes that the buffers take, each starting a cache line.
    [[nodiscard]] std::uint32_t extent() const { return extent_; }
    [[nodiscard]] std::uint32_t count() const { return count_; }
    // How often it has been all the way round.
    [[nodiscard]] std::uint64_t laps() const { return laps_; }
    std::uint32_t next() {
        const std::uint32_t offset = offset_;
        offset_ += step_;
        if (offset_ >= extent_) offset_ -= extent_;
        if (offset_ == 0) ++laps_;
        return offset;
    }

    static std::uint32_t stride(std::uint32_t size) { return (size + 63) / 64 * 64; }

private:
    std::uint32_t count_;
    std::uint32_t extent_;
    std::uint32_t step_;
    std::uint32_t offset_ = 0;
    std::uint64_t laps_ = 0;
};

class Buffers {
public:
    enum class Content : std::uint8_t { zeros, message };

    // Every message has the same bytes, none of them zero.
    Buffers(const ProtectionDomain& domain, std::uint32_t size, std::uint32_t count, bool shareable, Access access,
            Content content);

    [[nodiscard]] Tour tour() const { return {size_, count_}; }
    [[nodiscard]] Slice slice(std::uint32_t offset) const { return region_.slice(offset, size_); }
    [[nodiscard]] std::span<std::byte> bytes(std::uint32_t offset) const;
    [[nodiscard]] RemoteBuffer remote() const { return region_.remote(); }

private:
    std::uint32_t size_;
    std::uint32_t count_;
    MemoryRegion region_;
};

// Reads every byte, as fast as a program that used them could.
std::uint64_t checksum(std::span<const std::byte> bytes);

}  // namespace anyverbs::bench
