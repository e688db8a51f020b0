// A queue that allocates only when it is longer than it has ever been.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace anyverbs::nic {

template <class T>
class Fifo {
public:
    [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
    [[nodiscard]] std::size_t size() const noexcept { return size_; }
    T& operator[](std::size_t index) noexcept { return items_[(first_ + index) & mask_]; }
    T& front() noexcept { return (*this)[0]; }

    // False if there is no memory for it.
    [[nodiscard]] bool push(const T& item) noexcept {
        if (size_ == items_.size() && !grow()) return false;
        (*this)[size_++] = item;
        return true;
    }
    void pop() noexcept {
        ++first_;
        --size_;
    }
    void clear() noexcept { size_ = 0; }

private:
    bool grow() noexcept {
        try {
            std::vector<T> larger(std::max<std::size_t>(2 * size_, 2));
            for (std::size_t index = 0; index < size_; ++index) larger[index] = (*this)[index];
            items_.swap(larger);
            mask_ = items_.size() - 1;
            first_ = 0;
            return true;
        } catch (const std::bad_alloc&) {
            return false;
        }
    }

    std::vector<T> items_;
    std::size_t mask_ = 0;
    std::size_t first_ = 0;
    std::size_t size_ = 0;
};

}  // namespace anyverbs::nic
