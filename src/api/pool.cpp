// MemoryPool: best fit over a few shareable regions.
#include <algorithm>
#include <map>
#include <set>

#include "anyverbs/verbs/memory.hpp"
#include "api/node.hpp"

namespace anyverbs {

using namespace detail;

namespace {

constexpr std::size_t granule = 64;
constexpr std::size_t least_growth = std::size_t{1} << 20U;
constexpr std::size_t most_growth = std::size_t{64} << 20U;
constexpr std::size_t most_idle = std::size_t{64} << 20U;  // Of wholly free regions, besides the one freed last.

std::uintptr_t round_up(std::uintptr_t value, std::size_t step) { return (value + step - 1) / step * step; }

class PoolNode final : public ParentsNode,
                       public std::pmr::memory_resource,
                       public std::enable_shared_from_this<PoolNode> {
public:
    static constexpr const char* name = "MemoryPool";

    PoolNode(ProtectionDomain domain, Access access) : domain_(std::move(domain)), access_(access) {}

    template <class Take>
    auto from_region(Bytes inside, const Take& take) {
        const std::lock_guard guard(mutex);
        const auto region = region_at(reinterpret_cast<std::uintptr_t>(inside.data()));
        if (region == regions_.end()) fail(name, ERANGE, "this memory did not come from the pool");
        return take(region->second);
    }

    // Gives back the regions that have been free for longest, until no more than `most` bytes are left.
    void trim(std::size_t most) {
        std::size_t kept = 0;
        for (auto start = idle_.begin(); start != idle_.end();) {
            const std::size_t size = regions_.at(*start).size();
            if (kept + size <= most) {
                kept += size;
                ++start;
                continue;
            }
            remove_gap(gaps_.find(*start));
            regions_.erase(*start);
            total_ -= size;
            start = idle_.erase(start);
        }
    }

    Mutex mutex;

private:
    using Regions = std::map<std::uintptr_t, MemoryRegion>;
    using Gaps = std::map<std::uintptr_t, std::size_t>;

    void* do_allocate(std::size_t bytes, std::size_t alignment) override {
        if (bytes > SIZE_MAX / 4 || alignment > SIZE_MAX / 4) fail(name, ENOMEM, "{} bytes cannot be mapped", bytes);
        const std::size_t size = round_up(std::max<std::size_t>(bytes, 1), granule);
        const std::size_t room = size + (alignment > granule ? alignment : 0);
        if (is_inherited()) fail_inherited(name);  // The parent would give out the same memory.
        const std::lock_guard guard(mutex);
        if (by_size_.lower_bound({room, 0}) == by_size_.end()) grow(room);
        const auto [length, start] = *by_size_.lower_bound({room, 0});
        remove_gap(gaps_.find(start));
        if (length == region_at(start)->second.size()) std::erase(idle_, start);

        const std::uintptr_t address = round_up(start, alignment);
        add_gap(start, address - start);
        add_gap(address + size, start + length - address - size);
        if (buffers_++ == 0) self_ = shared_from_this();
        return reinterpret_cast<void*>(address);
    }

    void do_deallocate(void* memory, std::size_t bytes, std::size_t /*alignment*/) override {
        std::shared_ptr<PoolNode> last;  // May end this object, so it is released after the lock.
        if (mutex.is_torn()) return;
        const std::lock_guard guard(mutex);
        auto start = reinterpret_cast<std::uintptr_t>(memory);
        std::uintptr_t end = start + round_up(std::max<std::size_t>(bytes, 1), granule);
        const auto region = region_at(start);
        const std::size_t whole = region->second.size();

        // Regions can be neighbours in memory, but a gap must stay within one.
        if (const auto after = gaps_.find(end); after != gaps_.end() && end != region->first + whole) {
            end += after->second;
            remove_gap(after);
        }
        if (auto before = gaps_.lower_bound(start); before != gaps_.begin() && start != region->first) {
            if (--before; before->first + before->second == start) {
                start = before->first;
                remove_gap(before);
            }
        }
        add_gap(start, end - start);
        if (end - start == whole) {
            idle_.insert(idle_.begin(), start);
            trim(whole + most_idle);
        }
        if (--buffers_ == 0) last = std::move(self_);
    }

    [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

    void grow(std::size_t room) {
        const std::size_t size = std::max(round_up(room, least_growth), std::clamp(total_, least_growth, most_growth));
        MemoryRegion region = MemoryRegion::allocate(domain_, size, access_);
        const std::uintptr_t start = region.remote().address;
        regions_.emplace(start, std::move(region));
        add_gap(start, size);
        total_ += size;
    }

    Regions::iterator region_at(std::uintptr_t address) {
        auto region = regions_.upper_bound(address);
        if (region == regions_.begin()) return regions_.end();
        --region;
        return address - region->first <= region->second.size() ? region : regions_.end();
    }

    void add_gap(std::uintptr_t start, std::size_t length) {
        if (length == 0) return;
        gaps_.emplace(start, length);
        by_size_.emplace(length, start);
    }

    void remove_gap(Gaps::iterator gap) {
        by_size_.erase({gap->second, gap->first});
        gaps_.erase(gap);
    }

    ProtectionDomain domain_;
    Access access_;
    Regions regions_;
    Gaps gaps_;
    std::set<std::pair<std::size_t, std::uintptr_t>> by_size_;
    std::size_t total_ = 0;
    std::vector<std::uintptr_t> idle_;  // The wholly free regions, the latest first.
    std::size_t buffers_ = 0;
    std::shared_ptr<PoolNode> self_;  // While any buffer is out.
};

}  // namespace

MemoryPool::MemoryPool(const ProtectionDomain& domain, Access access) {
    const auto node = make_guarded<PoolNode>(owner_of<ProtectionDomain>(share<DomainNode>(domain)), access);
    Inside::set(*this, node.get(), node);
}

void detail::trim(const MemoryPool& pool) {
    auto& node = node_of<PoolNode>(pool);
    const std::lock_guard guard(node.mutex);
    node.trim(0);
}

Slice MemoryPool::slice(Bytes inside) const {
    auto& pool = node_of<PoolNode>(*this);
    if (inside.empty()) return {};
    return pool.from_region(inside, [&](const MemoryRegion& region) { return region.slice(inside); });
}

RemoteBuffer MemoryPool::remote(Bytes inside) const {
    auto& pool = node_of<PoolNode>(*this);
    if (inside.empty()) return {};
    return pool.from_region(inside, [&](const MemoryRegion& region) { return region.remote(inside); });
}

}  // namespace anyverbs
