#include "nic/profiles/mlx5/ring_memory.hpp"

#include <rdma/ib_user_ioctl_verbs.h>
#include <strings.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstdlib>
#include <utility>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic::mlx5 {

namespace {

constexpr std::size_t huge_page = 2 << 20;

// The variable by which ConnectX's library is told where to put that kind of ring.
const char* variable_for(QueueMemory::Purpose purpose) noexcept {
    using enum QueueMemory::Purpose;
    if (purpose == completion_queue) return "MLX_CQ_ALLOC_TYPE";
    return purpose == queue_pair ? "MLX_QP_ALLOC_TYPE" : "MLX_SRQ_ALLOC_TYPE";
}

bool is_asked(const char* type, QueueMemory::Purpose purpose) noexcept {
    const char* value = std::getenv(variable_for(purpose));
    return purpose != QueueMemory::Purpose::doorbell_record && value != nullptr && strcasecmp(value, type) == 0;
}

}  // namespace

RingMemory::RingMemory(const QueueAllocator* allocator, QueueMemory::Purpose purpose, std::size_t size,
                       std::size_t alignment)
    : huge_(map_if_asked(purpose, allocator == nullptr ? size : 0)),
      ordinary_(allocator, purpose, huge_ ? 0 : size, alignment, RDMA_DRIVER_MLX5) {}

RingMemory::RingMemory(UmemPlace place)
    : huge_(nullptr, {0}), ordinary_(nullptr, QueueMemory::Purpose::queue_pair, 0), borrowed_(std::move(place)) {}

bool RingMemory::is_placed(const QueueAllocator* allocator, QueueMemory::Purpose purpose) noexcept {
    return allocator != nullptr || is_asked("HUGE", purpose);
}

void RingMemory::Unmap::operator()(std::byte* pages) const noexcept { munmap(pages, length); }

std::unique_ptr<std::byte, RingMemory::Unmap> RingMemory::map_if_asked(QueueMemory::Purpose purpose, std::size_t size) {
    const bool insists = is_asked("HUGE", purpose);
    const std::size_t length = round_up(size, huge_page);
    if (size == 0 || !(insists || is_asked("PREFER_HUGE", purpose))) return {nullptr, {0}};
    void* pages = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
    if (pages == MAP_FAILED && insists) {
        refuse(ENOMEM, "{} is HUGE, and {} bytes of huge pages are not free. Raise vm.nr_hugepages, or use PREFER_HUGE",
               variable_for(purpose), length);
    }
    return {pages != MAP_FAILED ? static_cast<std::byte*>(pages) : nullptr, {length}};
}

}  // namespace anyverbs::nic::mlx5
