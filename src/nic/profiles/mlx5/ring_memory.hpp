// The memory of a ring in ConnectX's format: from the program's allocator, on huge pages, or from the heap.
#pragma once

#include <cstddef>
#include <memory>

#include "nic/queues/queue_memory.hpp"

namespace anyverbs::nic::mlx5 {

class RingMemory {
public:
    RingMemory(const QueueAllocator* allocator, QueueMemory::Purpose purpose, std::size_t size, std::size_t alignment);

    // Whether the program chooses where such a ring lies, with an allocator or a variable. If not, it can be made late.
    static bool is_placed(const QueueAllocator* allocator, QueueMemory::Purpose purpose) noexcept;

    [[nodiscard]] std::byte* data() const noexcept { return huge_ ? huge_.get() : ordinary_.data(); }

private:
    struct Unmap {
        std::size_t length;
        void operator()(std::byte* pages) const noexcept;
    };
    static std::unique_ptr<std::byte, Unmap> map_if_asked(QueueMemory::Purpose purpose, std::size_t size);

    std::unique_ptr<std::byte, Unmap> huge_;
    QueueMemory ordinary_;
};

}  // namespace anyverbs::nic::mlx5
