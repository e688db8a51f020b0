// An array of zeros that takes no room until it is touched.
#pragma once

#include <cstdlib>
#include <new>

#include "nic/base/system.hpp"

namespace anyverbs::nic {

struct FreeMemory {
    void operator()(void* memory) const noexcept { std::free(memory); }
};

template <class T>
class ZeroedArray {
public:
    explicit ZeroedArray(std::size_t count) : memory_(count * sizeof(T)) {}  // NOLINT(*-sizeof-*)

    T& operator[](std::size_t index) const noexcept { return memory_.as<T>()[index]; }

private:
    Mapping memory_;
};

// On cache lines of its own. std::free() takes it back.
inline void* allocate_apart(std::size_t size) {
    void* storage = std::aligned_alloc(apart, round_up(size, apart));
    if (storage == nullptr) throw std::bad_alloc();
    return storage;
}

}  // namespace anyverbs::nic
