// The memory of a queue, from the program's allocator if it has one.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>

#include "nic/base/system.hpp"

namespace anyverbs::nic {

// Of a parent domain.
struct QueueAllocator {
    ibv_pd* pdn = nullptr;
    decltype(ibv_parent_domain_init_attr::alloc) allocate = nullptr;
    decltype(ibv_parent_domain_init_attr::free) free = nullptr;
    void* context = nullptr;
};

// It is not cleared.
class QueueMemory {
public:
    // The allocator's resource_type, numbered as mlx5 numbers them.
    enum class Purpose : std::uint8_t {
        queue_pair = 1,
        doorbell_record = 3,
        shared_receive_queue = 4,
        completion_queue = 5
    };

    // The allocator may be null, and otherwise outlives this.
    QueueMemory(const QueueAllocator* allocator, Purpose purpose, std::size_t size, std::size_t alignment = cache_line,
                std::uint32_t driver = 0);
    QueueMemory(const QueueMemory&) = delete;
    QueueMemory& operator=(const QueueMemory&) = delete;
    ~QueueMemory();

    void swap(QueueMemory& other) noexcept;
    [[nodiscard]] std::byte* data() const noexcept { return static_cast<std::byte*>(data_); }

private:
    void* data_ = nullptr;
    const QueueAllocator* lender_ = nullptr;
    std::uint64_t resource_type_;
};

}  // namespace anyverbs::nic
