#include "nic/local/data_ring.hpp"

#include "nic/memory/address_space.hpp"

namespace anyverbs::nic::local {
namespace {

constexpr unsigned most_wide_rings = 4;
unsigned wide_rings = 0;

}  // namespace

DataRing::~DataRing() {
    if (is_wide()) --wide_rings;
}

void DataRing::widen() noexcept {
    carried_ = 0;
    // All at once: a page fault in each of the next 500 messages would double their latency.
    if (wide_rings == most_wide_rings || !fault_in(address_of(area_), Channel::data_size, true)) return;
    ++wide_rings;
    width_ = Channel::data_size;
}

}  // namespace anyverbs::nic::local
