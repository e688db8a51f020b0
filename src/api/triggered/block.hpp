// Memory that streams act on, with the address that each side has for it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "anyverbs/triggered.hpp"
#include "api/node.hpp"

namespace anyverbs::detail {

struct Block {
    enum class Kind : std::uint8_t { host, io, mapped_gpu, gpu };

    [[nodiscard]] bool is_on_gpu() const { return kind >= Kind::mapped_gpu; }
    [[nodiscard]] triggered::Placement placement() const {
        return is_on_gpu() ? triggered::Placement::gpu : triggered::Placement::host;
    }
    // Of a place inside, for the current CUDA context. Registers host pages the first time.
    std::uint64_t address_on_gpu(const void* inside);

    Kind kind = Kind::host;
    std::byte* start = nullptr;  // For the CPU; but of Kind::gpu, for the GPU.
    std::size_t size = 0;
    std::shared_ptr<const void> keep;

    // Of host pages, address_on_gpu() sets these under its lock. The registration ends before `keep` is released.
    std::uint64_t gpu_start = 0;
    void* context = nullptr;
    std::shared_ptr<const void> registration;

    bool is_users = false;  // Of a Memory, and not of a queue.
};

// Zeroed, and never copy-on-write.
std::shared_ptr<Block> allocate_block(std::size_t size, triggered::Placement placement);
std::shared_ptr<Block> allocate_mapped_on_gpu(std::size_t size);
// Pages that the provider has made. There is one block for all the queue pairs whose registers lie in one page.
std::shared_ptr<Block> device_pages(void* inside, std::size_t size, bool is_io);

std::size_t page_size();
inline std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

struct MemoryNode : Node {
    static constexpr const char* name = "triggered::Memory";

    // Throws unless these are whole 32-bit words inside.
    [[nodiscard]] std::uint32_t* words(const char* call, std::size_t offset, std::size_t length = 4) const;

    std::shared_ptr<Block> block;
    std::size_t size = 0;
};

}  // namespace anyverbs::detail
