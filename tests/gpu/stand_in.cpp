// A CUDA driver with one imaginary GPU, whose streams are threads. It is written against the toolkit's cuda.h, so
// names, signatures, constants and layouts that the API declares for itself are checked by running on it.
#include "stand_in.hpp"

#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>

using anyverbs::test::StandIn;
using Step = StandIn::Step;

struct CUctx_st {};  // NOLINT(readability-identifier-naming)

struct CUstream_st {  // NOLINT(readability-identifier-naming)
    void add(std::function<void()> job) {
        const std::lock_guard guard(mutex);
        ++unfinished;
        jobs.push_back(std::move(job));
        changed.notify_all();
    }
    void serve() {
        for (std::unique_lock lock(mutex);; --unfinished, changed.notify_all()) {
            changed.wait(lock, [&] { return closing || !jobs.empty(); });
            if (closing) return;
            const std::function<void()> job = std::move(jobs.front());
            jobs.pop_front();
            lock.unlock();
            job();
            lock.lock();
        }
    }

    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> jobs;
    std::atomic<int> unfinished{0};
    std::atomic<bool> closing{false};
    std::thread thread{[this] { serve(); }};
};

namespace {

struct Range {
    std::size_t size;
    bool is_on_gpu;
    unsigned long long id = 0;
    CUdeviceptr start = 0;
    // The pages that were exported first have been moved to a file.
    int file = -1;
    CUdeviceptr exported = 0;
    std::size_t exported_size = 0;
};

StandIn state;
std::mutex memory_mutex;
std::map<CUdeviceptr, Range> ranges;
CUctx_st context;
thread_local int pushed = 0;

CUdeviceptr on_gpu(const void* host) { return reinterpret_cast<CUdeviceptr>(host) + StandIn::bias; }

template <class T = void>
T* on_host(CUdeviceptr address) {
    return reinterpret_cast<T*>(address - StandIn::bias);
}

Range* find(CUdeviceptr address, std::size_t size = 1) {
    const std::lock_guard guard(memory_mutex);
    auto found = ranges.upper_bound(address);
    if (found == ranges.begin()) return nullptr;
    --found;
    return address + size <= found->first + found->second.size ? &found->second : nullptr;
}

CUresult add_range(void* host, Range range) {
    const std::lock_guard guard(memory_mutex);
    static unsigned long long last_id = 0;
    range.id = ++last_id;
    range.start = on_gpu(host);
    ranges[range.start] = range;
    ++state.held;
    return CUDA_SUCCESS;
}

CUresult remove_range(CUdeviceptr address) {
    const std::lock_guard guard(memory_mutex);
    if (pushed == 0 || ranges.erase(address) == 0) return CUDA_ERROR_INVALID_VALUE;
    --state.held;
    state.batches_at_last_free = state.batches.size();
    return CUDA_SUCCESS;
}

// False for what the driver would refuse.
bool read_step(const CUstreamBatchMemOpParams& given, Step& step) {
    if (given.operation == CU_STREAM_MEM_OP_BARRIER) {
        step = {Step::Kind::system_barrier};
        return given.memoryBarrier.flags == CU_STREAM_MEMORY_BARRIER_TYPE_SYS;
    }
    if (given.operation == CU_STREAM_MEM_OP_WAIT_VALUE_32) {
        const auto& wait = given.waitValue;
        step = {{}, wait.address, wait.value, (wait.flags & CU_STREAM_WAIT_VALUE_FLUSH) != 0};
        switch (wait.flags & ~CU_STREAM_WAIT_VALUE_FLUSH) {
            case CU_STREAM_WAIT_VALUE_GEQ: step.kind = Step::Kind::wait_geq; break;
            case CU_STREAM_WAIT_VALUE_EQ: step.kind = Step::Kind::wait_eq; break;
            case CU_STREAM_WAIT_VALUE_AND: step.kind = Step::Kind::wait_and; break;
            case CU_STREAM_WAIT_VALUE_NOR: step.kind = Step::Kind::wait_nor; break;
            default: return false;
        }
        if ((step.flush && !state.can_flush) || (step.kind == Step::Kind::wait_nor && !state.has_nor)) return false;
    } else if (given.writeValue.flags != CU_STREAM_WRITE_VALUE_DEFAULT) {
        return false;
    } else if (given.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) {
        step = {Step::Kind::write_32, given.writeValue.address, given.writeValue.value};
    } else if (given.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64 && state.has_64_bits) {
        step = {Step::Kind::write_64, given.writeValue.address, given.writeValue.value64};
    } else {
        return false;
    }
    const std::size_t size = step.kind == Step::Kind::write_64 ? 8 : 4;
    return step.address % size == 0 && find(step.address, size) != nullptr;
}

bool try_step(const Step& step) {
    if (step.kind == Step::Kind::system_barrier) return true;
    const std::atomic_ref word(*on_host<std::uint32_t>(step.address));
    const auto value = static_cast<std::uint32_t>(step.value);
    switch (step.kind) {
        case Step::Kind::wait_geq: return static_cast<std::int32_t>(word - value) >= 0;
        case Step::Kind::wait_eq: return word == value;
        case Step::Kind::wait_and: return (word & value) != 0;
        case Step::Kind::wait_nor: return ~(word | value) != 0;
        case Step::Kind::write_32: word = value; return true;
        default: std::atomic_ref(*on_host<std::uint64_t>(step.address)) = step.value; return true;
    }
}

// Either address may be the host's. The lock also shows ThreadSanitizer an order that passes through other processes.
CUresult copy(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
    for (CUdeviceptr* address : {&to, &from}) {
        if (*address < StandIn::bias) continue;
        if (find(*address, size) == nullptr) return CUDA_ERROR_INVALID_VALUE;
        *address -= StandIn::bias;
    }
    const std::lock_guard guard(memory_mutex);
    std::memmove(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), size);
    return CUDA_SUCCESS;
}

CUresult copy_later(CUdeviceptr on_device, CUstream stream, CUdeviceptr to, CUdeviceptr from, std::size_t size) {
    while (state.is_blocked) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (pushed == 0 || stream == nullptr || find(on_device, size) == nullptr) return CUDA_ERROR_INVALID_VALUE;
    ++state.copies;
    stream->add([=] { copy(to, from, size); });
    return CUDA_SUCCESS;
}

std::size_t whole_pages(std::size_t size) { return (size + 4095) / 4096 * 4096; }

// A file that is open only for writing cannot be mapped.
int make_unmappable(std::size_t size) {
    const int file = memfd_create("stand-in", MFD_CLOEXEC);
    const int result = ftruncate(file, static_cast<off_t>(size)) == 0
                           ? open(("/proc/self/fd/" + std::to_string(file)).c_str(), O_WRONLY | O_CLOEXEC)
                           : -1;
    close(file);
    return result;
}

template <class T>
CUresult answer(T* place, std::type_identity_t<T> value) {
    *place = value;
    return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

StandIn* stand_in() { return &state; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) { return answer(name, "A_STAND_IN_ERROR"); }
CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuDeviceGetName(char* name, int room, CUdevice) { return std::strncpy(name, "Stand-in", room), CUDA_SUCCESS; }
CUresult cuDeviceGetByPCIBusId(CUdevice*, const char*) { return CUDA_ERROR_INVALID_DEVICE; }
CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int) { return answer(device, 0); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* result, CUdevice) { return answer(result, &context); }
CUresult cuCtxGetCurrent(CUcontext* result) { return answer(result, pushed != 0 ? &context : nullptr); }
CUresult cuCtxGetDevice(CUdevice* device) { return pushed != 0 ? answer(device, 0) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxPushCurrent(CUcontext given) {
    return given == &context ? answer(&pushed, pushed + 1) : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxSetCurrent(CUcontext given) { return answer(&pushed, given != nullptr ? 1 : 0); }
CUresult cuCtxCreate_v2(CUcontext* result, unsigned, CUdevice) { return cuCtxSetCurrent(*result = &context); }
CUresult cuCtxDestroy(CUcontext) { return cuCtxSetCurrent(nullptr); }
CUresult cuCtxGetId(CUcontext, unsigned long long* id) { return answer(id, 1); }
CUresult cuCtxSynchronize() { return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return answer(&pushed, pushed - 1); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    constexpr int dma_buf_mmap_supported = 152;  // From CUDA 13.3.
    if (static_cast<int>(attribute) == dma_buf_mmap_supported) return answer(value, state.can_map_dma_bufs);
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: return answer(value, 1);
        case CU_DEVICE_ATTRIBUTE_INTEGRATED:
        case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
        case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID: return answer(value, 0);
        case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
            return answer(value, state.orders_remote_writes ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
                                                            : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE);
        case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS: return answer(value, state.has_64_bits);
        case CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR: return answer(value, state.has_nor);
        case CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES: return answer(value, state.can_flush);
        default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    if (pushed == 0 || flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    ++state.held;
    return answer(stream, new CUstream_st);
}
CUresult cuStreamDestroy(CUstream stream) {
    stream->closing = true;
    stream->add([] {});
    stream->thread.join();
    delete stream;
    return answer(&state.held, state.held - 1);
}
CUresult cuStreamGetCtx(CUstream, CUcontext* result) { return answer(result, &context); }
CUresult cuStreamQuery(CUstream stream) { return stream->unfinished != 0 ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) {
    std::unique_lock lock(stream->mutex);
    stream->changed.wait(lock, [&] { return stream->unfinished == 0; });
    return CUDA_SUCCESS;
}
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
    return answer(status, state.is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
    stream->add([=] { function(argument); });
    return CUDA_SUCCESS;
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* given, unsigned flags) {
    if (pushed == 0 || count == 0 || count >= 256 || flags != 0) return CUDA_ERROR_INVALID_VALUE;
    std::vector<Step> steps(count);
    for (unsigned i = 0; i < count; ++i) {
        if (!read_step(given[i], steps[i])) return CUDA_ERROR_INVALID_VALUE;
    }
    state.batches.push_back(steps);
    stream->add([stream, steps] {
        for (const Step& step : steps) {
            while (!stream->closing && !try_step(step)) std::this_thread::sleep_for(std::chrono::microseconds(10));
        }
    });
    return CUDA_SUCCESS;
}

// The software NIC's doorbells are RAM, for which IOMEMORY is wrong.
CUresult cuMemHostRegister(void* start, std::size_t size, unsigned flags) {
    if (pushed == 0 || (flags & ~CU_MEMHOSTREGISTER_DEVICEMAP) != CU_MEMHOSTREGISTER_PORTABLE ||
        (on_gpu(start) | size) % 4096 != 0) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (find(on_gpu(start)) != nullptr) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    ++state.registrations;
    return add_range(start, {size, false});
}
CUresult cuMemHostUnregister(void* start) { return remove_range(on_gpu(start)); }
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* start, unsigned) {
    return find(on_gpu(start)) != nullptr ? answer(address, on_gpu(start)) : CUDA_ERROR_INVALID_VALUE;
}

// Like the real one, it neither clears the memory nor aligns it to a GPU page.
CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
    if (pushed == 0) return CUDA_ERROR_INVALID_CONTEXT;
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = on_gpu(std::memset(start, 0xa5, size));
    return add_range(start, {size, true});
}
CUresult cuMemFree(CUdeviceptr address) {
    const Range* found = find(address);
    if (found == nullptr) return CUDA_ERROR_INVALID_VALUE;
    const Range range = *found;
    if (const CUresult result = remove_range(address)) return result;
    if (range.file >= 0) close(range.file);
    munmap(on_host(address), range.size);
    return CUDA_SUCCESS;
}
CUresult cuMemAllocHost(void** start, std::size_t size) { return answer(start, std::malloc(size)); }
CUresult cuMemFreeHost(void* start) { return std::free(start), CUDA_SUCCESS; }
CUresult cuMemAllocManaged(CUdeviceptr*, std::size_t, unsigned) { return CUDA_ERROR_NOT_SUPPORTED; }

// Only exports that start where the first of their allocation did can be mapped.
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address, std::size_t size, CUmemRangeHandleType type,
                                       unsigned long long flags) {
    Range* range = find(address);
    if (range == nullptr || !range->is_on_gpu || (address | size) % 4096 != 0 ||
        address + size > range->start + whole_pages(range->size) || type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD ||
        flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    const std::lock_guard guard(memory_mutex);
    if (state.can_map_dma_bufs && range->file < 0) {
        range->file = memfd_create("stand-in", MFD_CLOEXEC);
        range->exported = address;
        range->exported_size = size;
        if (write(range->file, on_host(address), size) != static_cast<ssize_t>(size) ||
            mmap(on_host(address), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, range->file, 0) == MAP_FAILED)
            return CUDA_ERROR_OUT_OF_MEMORY;
    }
    const bool can_map = range->exported == address && size <= range->exported_size;
    return answer(static_cast<int*>(handle), can_map ? dup(range->file) : make_unmappable(size));
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, std::size_t size) { return copy(to, from, size); }
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, std::size_t size) { return copy(to, from, size); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t size, CUstream stream) {
    return copy_later(to, stream, to, reinterpret_cast<CUdeviceptr>(from), size);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t size, CUstream stream) {
    return copy_later(from, stream, reinterpret_cast<CUdeviceptr>(to), from, size);
}
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, std::size_t size, CUstream stream) {
    if (find(address, size) == nullptr) return CUDA_ERROR_INVALID_VALUE;
    stream->add([=] { std::memset(on_host(address), value, size); });
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    const Range* range = find(address);
    auto* result = static_cast<unsigned*>(value);
    if (range == nullptr) return CUDA_ERROR_INVALID_VALUE;
    switch (attribute) {
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: return answer(result, state.memory_is_managed);
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            return answer(result, range->is_on_gpu ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return answer(result, 0);
        case CU_POINTER_ATTRIBUTE_CONTEXT: return answer(static_cast<CUcontext*>(value), &context);
        case CU_POINTER_ATTRIBUTE_BUFFER_ID: return answer(static_cast<unsigned long long*>(value), range->id);
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return answer(static_cast<CUdeviceptr*>(value), range->start);
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return answer(static_cast<std::size_t*>(value), range->size);
        default: return CUDA_ERROR_INVALID_VALUE;
    }
}
CUresult cuPointerSetAttribute(const void*, CUpointer_attribute attribute, CUdeviceptr address) {
    const bool is_sound = attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && find(address) != nullptr;
    return is_sound ? answer(&state.synchronous_pointers, state.synchronous_pointers + 1) : CUDA_ERROR_INVALID_VALUE;
}

#undef cuGetProcAddress
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t) {
    void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    *function = dlsym(self, (std::string(name) + "_v2").c_str());
    if (*function == nullptr) *function = dlsym(self, name);
    return *function != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

// gdrcopy. A pin's handle is its address.
struct Pin {
    unsigned long address;
};

void gdr_runtime_get_version(int* major, int* minor) {
    *major = state.gdrcopy_version;
    *minor = 6;
}
// As 2.6 does when it has opened its dma-buf backend, for want of the kernel module.
int gdr_driver_get_version(void*, int*, int*) { std::abort(); }
void* gdr_open() { return &state; }
int gdr_pin_buffer(void*, unsigned long address, std::size_t size, std::uint64_t, std::uint32_t, Pin* pin) {
    if (!state.gdrcopy_can_pin || (address | size) % 65536 != 0 || find(address, size) == nullptr) return EINVAL;
    ++state.held;
    return answer(pin, {address});
}
int gdr_unpin_buffer(void*, Pin) { return answer(&state.held, state.held - 1); }
int gdr_map(void*, Pin pin, void** start, std::size_t) {
    ++state.held;
    return answer(start, on_host(pin.address));
}
int gdr_unmap(void*, Pin, void*, std::size_t) { return answer(&state.held, state.held - 1); }

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
