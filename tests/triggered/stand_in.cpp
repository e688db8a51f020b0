// A CUDA driver with one imaginary GPU, whose streams are threads. It is written against the toolkit's cuda.h, so
// names, signatures, constants and layouts that the API declares for itself are checked by running on it.
#include "stand_in.hpp"

#include <cuda.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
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
        for (std::unique_lock lock(mutex);; --unfinished) {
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

const Range* find(CUdeviceptr address, std::size_t size = 1) {
    const std::lock_guard guard(memory_mutex);
    auto found = ranges.upper_bound(address);
    if (found == ranges.begin()) return nullptr;
    --found;
    return address + size <= found->first + found->second.size ? &found->second : nullptr;
}

CUresult add_range(void* host, Range range) {
    const std::lock_guard guard(memory_mutex);
    ranges[on_gpu(host)] = range;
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
CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int) { return answer(device, 0); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* result, CUdevice) { return answer(result, &context); }
CUresult cuCtxGetCurrent(CUcontext* result) { return answer(result, pushed != 0 ? &context : nullptr); }
CUresult cuCtxGetDevice(CUdevice* device) { return pushed != 0 ? answer(device, 0) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxPushCurrent(CUcontext given) {
    return given == &context ? answer(&pushed, pushed + 1) : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxPopCurrent(CUcontext*) { return answer(&pushed, pushed - 1); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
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
    if (pushed == 0 || flags != (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP) ||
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
    void* start = std::memset(std::aligned_alloc(256, (size + 255) / 256 * 256), 0xa5, size);
    *address = on_gpu(start);
    return add_range(start, {size, true});
}
CUresult cuMemFree(CUdeviceptr address) {
    const CUresult result = remove_range(address);
    if (result == CUDA_SUCCESS) std::free(on_host(address));
    return result;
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
    if (attribute == CU_POINTER_ATTRIBUTE_IS_MANAGED) return answer(result, state.memory_is_managed);
    if (attribute != CU_POINTER_ATTRIBUTE_MEMORY_TYPE) return CUDA_ERROR_INVALID_VALUE;
    return answer(result, range->is_on_gpu ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
}
CUresult cuPointerSetAttribute(const void*, CUpointer_attribute attribute, CUdeviceptr address) {
    const bool is_sound = attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && find(address) != nullptr;
    return is_sound ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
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
