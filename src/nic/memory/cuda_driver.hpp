// The CUDA driver, if the program has loaded it. It is declared here so that building needs no toolkit; the tests'
// stand-in for the driver is written against cuda.h, and so checks it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "nic/base/descriptor.hpp"

namespace anyverbs::nic::cuda {

// Calls give zero, or a CUresult.
// clang-format off
#define ANYVERBS_CUDA(X)                                                                                 \
    X(pointer_attribute, cuPointerGetAttribute, void*, int, std::uint64_t)                               \
    X(device, cuDeviceGet, int*, int)                                                                    \
    X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                            \
    X(retain_primary, cuDevicePrimaryCtxRetain, void**, int)                                             \
    X(context_id, cuCtxGetId, void*, unsigned long long*)                                                \
    X(push_context, cuCtxPushCurrent_v2, void*)                                                          \
    X(pop_context, cuCtxPopCurrent_v2, void**)                                                           \
    X(export_range, cuMemGetHandleForAddressRange, void*, std::uint64_t, std::size_t, int, unsigned long long) \
    X(register_host, cuMemHostRegister_v2, void*, std::size_t, unsigned)                                 \
    X(create_stream, cuStreamCreate, void**, unsigned)                                                   \
    X(synchronize, cuStreamSynchronize, void*)                                                           \
    X(copy_to_gpu, cuMemcpyHtoDAsync_v2, std::uint64_t, const void*, std::size_t, void*)                 \
    X(copy_from_gpu, cuMemcpyDtoHAsync_v2, void*, std::uint64_t, std::size_t, void*)
// clang-format on

struct Driver {
#define ANYVERBS_MEMBER(member, symbol, ...) \
    int (*member)(__VA_ARGS__) = nullptr;  // NOLINT(bugprone-macro-parentheses)
    ANYVERBS_CUDA(ANYVERBS_MEMBER)
#undef ANYVERBS_MEMBER
};

// Makes a context current for a scope. If that fails, so does the next call.
class Current {
public:
    Current(const Driver& driver, void* context) noexcept
        : driver_(driver), pushed_(driver.push_context(context) == 0) {}
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current() {
        void* popped = nullptr;
        if (pushed_) driver_.pop_context(&popped);
    }

private:
    const Driver& driver_;
    bool pushed_;
};

// Bytes of a GPU's own memory. All of this may block in the driver, so none of it is for a thread that has a lock.
struct Range {
    // Nothing unless the driver is loaded and knows the first byte as such. Refuses a range that has a hole.
    static std::optional<Range> find(std::uint64_t address, std::uint64_t length);

    // False once its first allocation has been freed, even if another has taken the address.
    [[nodiscard]] bool is_still_allocated() const noexcept;
    // A dma-buf of all its pages. Empty unless the driver makes ones that can be mapped.
    [[nodiscard]] Descriptor export_pages() const noexcept;

    Driver driver;
    std::uint64_t address;
    std::uint64_t length;
    std::uint64_t buffer_id;
    void* context;
    int device;
};

}  // namespace anyverbs::nic::cuda
