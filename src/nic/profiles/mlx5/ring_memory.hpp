// The memory of a ring in ConnectX's format: from the program's allocator, on huge pages, from the heap, or in a UMEM.
#pragma once

#include <cstddef>
#include <memory>

#include "nic/profiles/mlx5/umem.hpp"
#include "nic/queues/queue_memory.hpp"

namespace anyverbs::nic::mlx5 {

class RingMemory {
public:
    RingMemory(const QueueAllocator* allocator, QueueMemory::Purpose purpose, std::size_t size, std::size_t alignment);
    explicit RingMemory(UmemPlace place);

    // Whether the program chooses where such a ring lies, with an allocator or a variable. If not, it can be made late.
    static bool is_placed(const QueueAllocator* allocator, QueueMemory::Purpose purpose) noexcept;

    // Whether it is in a UMEM. The program then prepares it, and no library takes part.
    [[nodiscard]] bool is_borrowed() const noexcept { return static_cast<bool>(borrowed_.umem); }
    // Null if it is borrowed.
    [[nodiscard]] std::byte* data() const noexcept { return huge_ ? huge_.get() : ordinary_.data(); }
    // These two as PinnedMemory's.
    [[nodiscard]] std::byte* at(std::size_t offset, std::uint32_t length) const noexcept {
        return is_borrowed() ? borrowed_.umem->memory().at(borrowed_.offset + offset, length) : data() + offset;
    }
    template <class Change>
    void change(std::size_t offset, std::uint32_t length, Change change) const noexcept {
        if (!is_borrowed()) return change(data() + offset);
        borrowed_.umem->memory().change(borrowed_.offset + offset, length, change);
    }

private:
    struct Unmap {
        std::size_t length;
        void operator()(std::byte* pages) const noexcept;
    };
    static std::unique_ptr<std::byte, Unmap> map_if_asked(QueueMemory::Purpose purpose, std::size_t size);

    std::unique_ptr<std::byte, Unmap> huge_;
    QueueMemory ordinary_;
    UmemPlace borrowed_;
};

}  // namespace anyverbs::nic::mlx5
