#include "bench/buffers.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <system_error>

namespace anyverbs::bench {
namespace {

MemoryRegion ordinary_memory(const ProtectionDomain& domain, std::size_t size, Access access) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
        throw std::system_error(errno, std::generic_category(), fmt::format("cannot allocate {} bytes", size));
    }
    const std::shared_ptr<void> mapping(start, [size](void* pages) { munmap(pages, size); });
    return {domain, {start, size}, access, mapping};
}

void write_message(std::span<std::byte> into) {
    std::mt19937_64 random(into.size());
    for (std::size_t at = 0; at < into.size(); at += sizeof(std::uint64_t)) {
        const std::uint64_t word = random() | 0x0101010101010101;
        std::memcpy(&into[at], &word, std::min(sizeof word, into.size() - at));
    }
}

}  // namespace

Tour::Tour(std::uint32_t size, std::uint32_t count) : count_(count), extent_(stride(size) * count) {
    // A step near the golden section spreads any run of visits evenly.
    auto places = static_cast<std::uint32_t>(count * 0.618);
    while (std::gcd(places, count) != 1) ++places;
    step_ = places * stride(size);
}

Buffers::Buffers(const ProtectionDomain& domain, std::uint32_t size, std::uint32_t count, bool shareable, Access access,
                 Content content)
    : size_(size),
      count_(count),
      region_(shareable ? MemoryRegion::allocate(domain, tour().extent(), access)
                        : ordinary_memory(domain, tour().extent(), access)) {
    std::ranges::fill(region_.as(), std::byte{});  // No page is left to be faulted in while the clock runs.
    if (content == Content::zeros) return;
    write_message(bytes(0));
    for (std::uint32_t i = 1; i < count; ++i) std::ranges::copy(bytes(0), bytes(i * Tour::stride(size)).begin());
}

std::span<std::byte> Buffers::bytes(std::uint32_t offset) const {
    if (offset > region_.size() - size_) throw std::runtime_error("a message names a buffer that does not exist");
    return region_.as().subspan(offset, size_);
}

std::uint64_t checksum(std::span<const std::byte> bytes) {
    // Independent sums, which the compiler keeps in vector registers.
    std::array<std::uint64_t, 8> sums{};
    for (; bytes.size() >= sizeof sums; bytes = bytes.subspan(sizeof sums)) {
#pragma GCC unroll 8
        for (std::size_t i = 0; i < sums.size(); ++i) {
            std::uint64_t word = 0;
            std::memcpy(&word, &bytes[i * sizeof word], sizeof word);
            sums[i] += word;
        }
    }
    std::uint64_t sum = std::accumulate(sums.begin(), sums.end(), std::uint64_t{});
    for (const std::byte byte : bytes) sum += static_cast<std::uint64_t>(byte);
    return sum;
}

}  // namespace anyverbs::bench
