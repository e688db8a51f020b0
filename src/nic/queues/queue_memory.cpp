#include "nic/queues/queue_memory.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {

QueueMemory::QueueMemory(const QueueAllocator* allocator, Purpose purpose, std::size_t size, std::size_t alignment,
                         std::uint32_t driver)
    : resource_type_(std::uint64_t{driver} << 32 | static_cast<std::uint64_t>(purpose)) {
    if (size == 0) return;
    size = round_up(size, alignment);
    if (allocator != nullptr) {
        data_ = allocator->allocate(allocator->pdn, allocator->context, size, alignment, resource_type_);
        if (data_ == nullptr) refuse(ENOMEM, "the parent domain's allocator gave null for {} bytes", size);
        if (data_ != IBV_ALLOCATOR_USE_DEFAULT) {
            lender_ = allocator;
            return;
        }
    }
    data_ = std::aligned_alloc(std::max(alignment, apart), round_up(size, apart));
    if (data_ == nullptr) refuse(ENOMEM, "no memory for a queue of {} bytes", size);
}

QueueMemory::~QueueMemory() {
    if (lender_ != nullptr) {
        lender_->free(lender_->pdn, lender_->context, data_, resource_type_);
    } else {
        std::free(data_);
    }
}

void QueueMemory::swap(QueueMemory& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(lender_, other.lender_);
    std::swap(resource_type_, other.resource_type_);
}

}  // namespace anyverbs::nic
