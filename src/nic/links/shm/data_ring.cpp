#include "nic/links/shm/data_ring.hpp"

#include "nic/memory/address_space.hpp"

namespace anyverbs::nic::shm {
namespace {

constexpr unsigned most_wide_rings = 4;

}  // namespace

DataRing::~DataRing() {
    if (is_wide()) --wide_rings_;
}

void DataRing::widen() noexcept {
    bytes_taken_ = 0;
    unsigned others = wide_rings_;
    if (others == most_wide_rings || !wide_rings_.compare_exchange_strong(others, others + 1)) return;
    mapping_.widen();
    // All at once: a page fault in each of the next 500 messages would double their latency.
    if (!fault_in(address_of(area_), Channel::data_size, true)) return void(--wide_rings_);
    width_ = Channel::data_size;
}

}  // namespace anyverbs::nic::shm
