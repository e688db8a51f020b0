// Memory of the first GPU, through whichever libcuda.so.1 the loader finds. CUDA does not survive a fork, so only a
// process that starts no other may use this.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "gpu/stand_in.hpp"

namespace anyverbs::test::cuda {

inline void* symbol(const char* name) {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    if (library == nullptr) throw std::runtime_error("libcuda.so.1 cannot be loaded");
    return dlsym(library, name);
}

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
    auto* function = reinterpret_cast<int (*)(Arguments...)>(symbol(name));
    if (const int result = function != nullptr ? function(arguments...) : -1)
        throw std::runtime_error(std::string(name) + " gave " + std::to_string(result));
}

// Null on a real driver.
inline StandIn* find_stand_in() {
    auto* function = reinterpret_cast<decltype(&stand_in)>(symbol("stand_in"));
    return function != nullptr ? function() : nullptr;
}

// Makes its context that of this thread.
inline int open_gpu() {
    int device = 0;
    void* context = nullptr;
    call("cuInit", 0U);
    call("cuDeviceGet", &device, 0);
    call("cuDevicePrimaryCtxRetain", &context, device);
    call("cuCtxSetCurrent", context);
    return device;
}

// Zeroed, and of whole pages.
class Buffer {
public:
    explicit Buffer(std::size_t size) : size_(size) {
        open_gpu();
        call("cuMemAlloc_v2", &address_, size);
        put(std::vector<std::uint8_t>(size));
    }
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() { reinterpret_cast<int (*)(std::uint64_t)>(free_)(address_); }

    [[nodiscard]] std::uint64_t address() const { return address_; }
    [[nodiscard]] std::uint8_t* data() const { return reinterpret_cast<std::uint8_t*>(address_); }
    [[nodiscard]] std::size_t size() const { return size_; }

    void put(std::span<const std::uint8_t> bytes, std::size_t offset = 0) const {
        call("cuMemcpy", address_ + offset, bytes.data(), bytes.size());
        call("cuCtxSynchronize");
    }
    [[nodiscard]] std::vector<std::uint8_t> get(std::size_t offset, std::size_t length) const {
        std::vector<std::uint8_t> bytes(length);
        call("cuMemcpy", bytes.data(), address_ + offset, length);
        return bytes;
    }
    // The caller closes it. -1 if the driver makes none.
    [[nodiscard]] int export_dma_buf() const {
        int file = -1;
        try {
            call("cuMemGetHandleForAddressRange", &file, address_, size_, 1, 0ULL);
        } catch (const std::runtime_error&) {
            return -1;
        }
        return file;
    }

private:
    void* free_ = symbol("cuMemFree_v2");
    std::uint64_t address_ = 0;
    std::size_t size_;
};

}  // namespace anyverbs::test::cuda
