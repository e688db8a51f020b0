// Finds an object by a small index, and hands indexes out in rotation so that a freed one is not soon reused.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <optional>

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
    explicit NumberTable(std::uint32_t size) : entries_(size), size_(size) {}

    T*& operator[](std::uint32_t index) const noexcept { return entries_[index]; }

    template <class Predicate>
    std::optional<std::uint32_t> claim(T& object, Predicate usable) noexcept {
        for (std::uint32_t tries = 0; tries < size_; ++tries) {
            cursor_ = (cursor_ + 1) % size_;
            if (entries_[cursor_] == nullptr && usable(cursor_)) {
                entries_[cursor_] = &object;
                return cursor_;
            }
        }
        return std::nullopt;
    }

private:
    ZeroedArray<T*> entries_;
    std::uint32_t size_;
    std::uint32_t cursor_ = 0;
};

}  // namespace anyverbs::nic
