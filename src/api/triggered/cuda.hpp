// The part of the CUDA driver that we use. It is declared here so that building needs no toolkit; the tests' stand-in
// for the driver is written against cuda.h, and so checks it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace anyverbs::detail::cuda {

using Address = std::uint64_t;

// CUstreamBatchMemOpParams. A barrier has its flags where the others have padding, and ours are 0: the whole system.
struct MemoryOperation {
    enum Kind : std::uint32_t { wait_32 = 1, write_32 = 2, write_64 = 5, barrier = 6 };
    static constexpr std::uint32_t flush = 1U << 30;

    Kind kind;
    std::uint32_t barrier_flags;
    Address address;
    std::uint64_t value;
    std::uint32_t flags;  // Of a wait: a triggered::Condition, which has CUDA's values, and `flush`.
    std::uint32_t unused[5];
};
static_assert(sizeof(MemoryOperation) == 48);

inline constexpr std::size_t longest_batch = 255;
inline constexpr int not_ready = 600;
enum DeviceAttribute : int { can_flush = 98, remote_write_order = 118, has_64_bit_operations = 122, has_nor = 123 };
enum PointerAttribute : int { memory_type = 2, sync_operations = 6, is_managed = 8 };

// clang-format off
#define ANYVERBS_CUDA(X)                                                            \
    X(init, cuInit, unsigned)                                                       \
    X(error_name, cuGetErrorName, int, const char**)                                \
    X(device_count, cuDeviceGetCount, int*)                                         \
    X(device, cuDeviceGet, int*, int)                                               \
    X(device_attribute, cuDeviceGetAttribute, int*, DeviceAttribute, int)           \
    X(retain_primary, cuDevicePrimaryCtxRetain, void**, int)                        \
    X(current_context, cuCtxGetCurrent, void**)                                     \
    X(current_device, cuCtxGetDevice, int*)                                         \
    X(push_context, cuCtxPushCurrent_v2, void*)                                     \
    X(pop_context, cuCtxPopCurrent_v2, void**)                                      \
    X(create_stream, cuStreamCreate, void**, unsigned)                              \
    X(destroy_stream, cuStreamDestroy_v2, void*)                                    \
    X(stream_context, cuStreamGetCtx, void*, void**)                                \
    X(query_stream, cuStreamQuery, void*)                                           \
    X(is_capturing, cuStreamIsCapturing, void*, int*)                               \
    X(batch, cuStreamBatchMemOp_v2, void*, unsigned, MemoryOperation*, unsigned)    \
    X(launch_function, cuLaunchHostFunc, void*, void (*)(void*), void*)             \
    X(register_host, cuMemHostRegister_v2, void*, std::size_t, unsigned)            \
    X(unregister_host, cuMemHostUnregister, void*)                                  \
    X(host_address, cuMemHostGetDevicePointer_v2, Address*, void*, unsigned)        \
    X(allocate, cuMemAlloc_v2, Address*, std::size_t)                               \
    X(free, cuMemFree_v2, Address)                                                  \
    X(fill, cuMemsetD8Async, Address, unsigned char, std::size_t, void*)            \
    X(pointer_attribute, cuPointerGetAttribute, void*, PointerAttribute, Address)   \
    X(set_pointer_attribute, cuPointerSetAttribute, const void*, PointerAttribute, Address)
// clang-format on

struct Driver {
    Driver();

    std::string fault;  // Why it cannot be used.
#define ANYVERBS_MEMBER(member, symbol, ...) \
    int (*member)(__VA_ARGS__) = nullptr;  // NOLINT(bugprone-macro-parentheses)
    ANYVERBS_CUDA(ANYVERBS_MEMBER)
#undef ANYVERBS_MEMBER
};

// Throws ENODEV, with the reason, unless there is a GPU.
const Driver& driver();
void check(const char* call, int result, const char* hint = "");

// Whether the program has loaded the driver, and that is a GPU's memory. If so, the program's synchronous copies to it
// will from now on have ended when they return, as a NIC needs.
bool prepare_for_nic(Address address);

// It is never released.
void* primary_context(int gpu);
// This thread's, or else the first GPU's.
void* default_context();

// Makes a context current for a scope. If that fails, so does the next call, which reports it.
class Current {
public:
    explicit Current(void* context) : pushed_(driver().push_context(context) == 0) {}
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current() {
        void* popped = nullptr;
        if (pushed_) driver().pop_context(&popped);
    }

private:
    bool pushed_;
};

// GPU memory of the current context. The pointer is the GPU's.
std::shared_ptr<std::byte> allocate(std::size_t size);

}  // namespace anyverbs::detail::cuda
