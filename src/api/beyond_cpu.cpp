#include "api/beyond_cpu.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "api/forks.hpp"

namespace anyverbs {
namespace detail {
namespace {

using Marks = std::multimap<std::uint32_t, const BeyondCpu*>;

Mutex mutex;
std::atomic<std::size_t> ranges_on_gpu{0};
// How many marks have keys of each hash, so that host memory seldom needs the lock.
std::array<std::atomic<std::uint32_t>, 1024> sieve;

std::atomic<std::uint32_t>& sieve_of(std::uint32_t key) noexcept { return sieve[key * 0x9e3779b1U >> 22U]; }

// The caller holds `mutex`.
Marks& marks() {
    static Marks* all = nullptr;  // It must outlast other statics.
    if (mutex.mend() || all == nullptr) all = new Marks;
    return *all;
}

}  // namespace

std::atomic<std::size_t> ranges_beyond_cpu{0};

BeyondCpu::BeyondCpu(std::uint32_t key, std::uint64_t address, std::uint64_t length, bool may_be_gpu)
    : key_(key), address_(address), length_(length), may_be_gpu_(may_be_gpu) {
    const std::lock_guard guard(mutex);
    marks().emplace(key, this);
    ++sieve_of(key);
    ++ranges_beyond_cpu;
    if (may_be_gpu) ++ranges_on_gpu;
}

BeyondCpu::~BeyondCpu() {
    const std::lock_guard guard(mutex);
    const auto [first, end] = marks().equal_range(key_);
    const auto own = std::find_if(first, end, [this](const auto& mark) { return mark.second == this; });
    if (own != end) marks().erase(own);
    --sieve_of(key_);
    --ranges_beyond_cpu;
    if (may_be_gpu_) --ranges_on_gpu;
}

bool BeyondCpu::any_on_gpu() noexcept { return ranges_on_gpu != 0; }

// Two devices may use one key, so the address counts too.
bool BeyondCpu::has_any(std::span<const Slice> slices) noexcept {
    return std::ranges::any_of(slices, [](const Slice& slice) {
        if (slice.length == 0 || sieve_of(slice.key).load(std::memory_order_relaxed) == 0) return false;
        const std::lock_guard guard(mutex);
        const auto [first, end] = marks().equal_range(slice.key);
        return std::any_of(
            first, end, [&](const auto& mark) { return slice.address - mark.second->address_ < mark.second->length_; });
    });
}

}  // namespace detail

void Work::review_inlining() noexcept {
    if (extra_.kind == Kind::beyond_cpu) extra_.kind = extra_.peer != nullptr ? Kind::addressed : Kind::ordinary;
    if (extra_.kind > Kind::addressed) return;
    const std::span pieces(reinterpret_cast<const Slice*>(request_.sg_list), request_.num_sge);
    if ((request_.send_flags & IBV_SEND_INLINE) != 0 && detail::BeyondCpu::has_any(pieces)) {
        extra_.kind = Kind::beyond_cpu;
    } else if (extra_.peer != nullptr && (request_.opcode == IBV_WR_SEND || request_.opcode == IBV_WR_SEND_WITH_IMM)) {
        extra_.kind = Kind::datagram;
    }
}

}  // namespace anyverbs
