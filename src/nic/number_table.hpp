// Finds an object by a small index, and hands indexes out in rotation so that a freed one is not soon reused.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <optional>

#include "nic/profile.hpp"

namespace anyverbs::nic {

struct FreeMemory {
    void operator()(void* memory) const noexcept { std::free(memory); }
};

// An array of zeros that takes no room until it is touched.
template <class T>
class ZeroedArray {
public:
    explicit ZeroedArray(std::size_t count)
        : items_(static_cast<T*>(std::calloc(count, sizeof(T)))) {  // NOLINT(*-sizeof-*)
        if (!items_) throw std::bad_alloc();
    }
    T& operator[](std::size_t index) const noexcept { return items_.get()[index]; }

private:
    std::unique_ptr<T, FreeMemory> items_;
};

template <class T>
class NumberTable {
public:
    T*& operator[](std::uint32_t index) const noexcept { return entries_[index]; }

    // Only EFA needs low indexes, so others are given them last.
    template <class Predicate>
    std::optional<std::uint32_t> find_free(bool low_only, Predicate usable) noexcept {
        for (Range* range = low_only ? &ranges_[1] : ranges_.begin(); range != ranges_.end(); ++range) {
            for (std::uint32_t tries = 0; tries < range->count; ++tries) {
                range->cursor = (range->cursor + 1) % range->count;
                const std::uint32_t index = range->first + range->cursor;
                if (entries_[index] == nullptr && usable(index)) return index;
            }
        }
        return std::nullopt;
    }

private:
    struct Range {
        std::uint32_t first;
        std::uint32_t count;
        std::uint32_t cursor;
    };

    ZeroedArray<T*> entries_{queues_per_node};
    std::array<Range, 2> ranges_{{{low_indexes, queues_per_node - low_indexes, 0}, {0, low_indexes, 0}}};
};

}  // namespace anyverbs::nic
