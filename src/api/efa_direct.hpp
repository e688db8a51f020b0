// EFA's rings and counters, for triggered queues and the libfabric provider. With a libefa that is too old for one of
// these, it throws EOPNOTSUPP.
#pragma once

#include <cstdint>

#include "api/newer.hpp"
#include "api/node.hpp"

namespace anyverbs::detail {

struct EfaWorkRings {
    newer::EfaWorkRing sends;
    newer::EfaWorkRing receives;
};
EfaWorkRings efa_work_rings(ibv_qp* pair);
newer::EfaCompletionRing efa_completion_ring(ibv_cq* queue);
// One that only its ring can be read through. Without a place, that is in host memory.
CompletionQueue efa_direct_queue(const Device& device, std::uint32_t depth, const newer::EfaRingPlace* place);
newer::EfaRegionAttributes efa_region_attributes(const MemoryRegion& region);

// The status for one in a completion entry.
Status efa_status_of(std::uint32_t status) noexcept;

bool efa_can_count(const Device& device);

// The device counts in it. Destroy it after the queue pairs that it is attached to.
class EfaCounter {
public:
    // What it can count.
    enum Work : std::uint32_t { sends = 1, receives = 2, reads = 4, remote_reads = 8, writes = 16, remote_writes = 32 };
    enum class Of : std::uint8_t { successes, errors };

    EfaCounter(const Device& device, const newer::EfaCounterAttributes& attributes);

    // Before the queue pair is ready.
    void attach(ibv_qp* pair, std::uint32_t work);
    [[nodiscard]] std::uint64_t read(Of which) const;
    void add(Of which, std::uint64_t amount);
    void set(Of which, std::uint64_t value);

private:
    using Read = int(void*, std::uint64_t*);

    Child<void> node_;
    std::array<Read*, 2> readers_;
};

}  // namespace anyverbs::detail
