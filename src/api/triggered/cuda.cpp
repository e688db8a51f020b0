// Loading the CUDA driver and gdrcopy, and making memory reachable from the other side with them.
#include "api/triggered/cuda.hpp"

#include <dlfcn.h>

#include "api/triggered/block.hpp"

namespace anyverbs::detail {
namespace {

// The libraries are never unloaded.
class Loader {
public:
    Loader(const char* file, const char* remedy, std::string& fault)
        : library_(dlopen(file, RTLD_NOW | RTLD_LOCAL)), file_(file), remedy_(remedy), fault_(fault) {
        if (library_ == nullptr) fault_ = fmt::format("{}. {}", dlerror(), remedy_);
    }
    template <class Function>
    void find(Function*& function, const char* name) {
        function = reinterpret_cast<Function*>(find(name));
    }

private:
    void* find(const char* name) {
        void* found = fault_.empty() ? dlsym(library_, name) : nullptr;
        if (found == nullptr && fault_.empty()) fault_ = fmt::format("{} has no {}. {}", file_, name, remedy_);
        return found;
    }

    void* library_;
    const char* file_;
    const char* remedy_;
    std::string& fault_;
};

const cuda::Driver& loaded_driver() {
    static const auto& loaded = *new cuda::Driver;  // Memory may be released after static objects are gone.
    return loaded;
}

const char* name_of_error(const cuda::Driver& driver, int result) {
    const char* name = nullptr;
    return driver.error_name(result, &name) == 0 ? name : "an unknown CUDA error";
}

struct Gdrcopy {
    static constexpr std::size_t gpu_page = 64 << 10;
    using Pinned = unsigned long;

    Gdrcopy() {
        Loader loader("libgdrapi.so.2", "Install gdrcopy 2", fault);
        void (*library_version)(int*, int*) = nullptr;
        void* (*open)() = nullptr;
        loader.find(library_version, "gdr_runtime_get_version");
        loader.find(open, "gdr_open");
        loader.find(pin, "gdr_pin_buffer");
        loader.find(unpin, "gdr_unpin_buffer");
        loader.find(map, "gdr_map");
        loader.find(unmap, "gdr_unmap");
        if (!fault.empty()) return;

        // The module's version is not asked for: gdrcopy 2.6 can work without the module, and then aborts in that call.
        int major = 0;
        int minor = 0;
        if (library_version(&major, &minor); major != 2) {
            fault = fmt::format("libgdrapi is version {}.{}, and must be 2.x", major, minor);
        } else if (handle = open(); handle == nullptr) {
            fault = "gdr_open failed. Load the gdrdrv module, and allow access to /dev/gdrdrv";
        }
    }

    std::string fault;
    void* handle = nullptr;
    int (*pin)(void*, unsigned long, std::size_t, std::uint64_t, std::uint32_t, Pinned*) = nullptr;
    int (*unpin)(void*, Pinned) = nullptr;
    int (*map)(void*, Pinned, void**, std::size_t) = nullptr;
    int (*unmap)(void*, Pinned, void*, std::size_t) = nullptr;
};

const Gdrcopy& gdrcopy() {
    static const auto& loaded = *new Gdrcopy;
    return loaded;
}

// Nothing of CUDA's or gdrcopy's is released in a forked child: it is the parent's, and so are their descriptors.
struct MappedPages : Origin {
    ~MappedPages() {
        if (is_inherited()) return;
        if (start != nullptr) gdrcopy().unmap(gdrcopy().handle, *pinned, start, size);
        if (pinned) gdrcopy().unpin(gdrcopy().handle, *pinned);
    }

    std::shared_ptr<std::byte> memory;
    std::size_t size = 0;
    std::optional<Gdrcopy::Pinned> pinned;
    void* start = nullptr;
};

void* this_context() {
    void* context = nullptr;
    cuda::check("cuCtxGetCurrent", cuda::driver().current_context(&context));
    return context;
}

void register_pages(Block& block, void* context) {
    constexpr unsigned portable_and_mapped = 1 | 2;
    constexpr unsigned io_memory = 4;
    const bool is_io = block.kind == Block::Kind::io;
    const std::size_t size = round_up(block.size, page_size());
    cuda::check("cuMemHostRegister",
                cuda::driver().register_host(block.start, size, portable_and_mapped | (is_io ? io_memory : 0)),
                is_io ? "To map a NIC's doorbell, run as root or load the nvidia module with "
                        "NVreg_RegistryDwords=\"PeerMappingOverride=1;\""
                      : "The pages may be read-only, or partly registered already");
    block.registration = std::shared_ptr<void>(block.start, [context, origin = Origin()](void* start) {
        if (origin.is_inherited()) return;
        const cuda::Current current(context);
        cuda::driver().unregister_host(start);
    });
}

}  // namespace

cuda::Driver::Driver() {
    Loader loader("libcuda.so.1", "CUDA streams need an NVIDIA driver for CUDA 11.7 or later", fault);
#define ANYVERBS_FIND(member, symbol, ...) loader.find(member, #symbol);
    ANYVERBS_CUDA(ANYVERBS_FIND)
#undef ANYVERBS_FIND
    if (!fault.empty()) return;
    int count = 0;
    if (const int result = init(0); result != 0) {
        fault = fmt::format("cuInit gave {}", name_of_error(*this, result));
    } else if (device_count(&count) != 0 || count == 0) {
        fault = "the CUDA driver sees no GPU";
    }
}

const cuda::Driver& cuda::driver() {
    const Driver& loaded = loaded_driver();
    if (!loaded.fault.empty()) fail("CUDA", ENODEV, "{}. A host stream needs no GPU", loaded.fault);
    return loaded;
}

void cuda::check(const char* call, int result, const char* hint) {
    if (result == 0) return;
    const int number = result == 1 ? EINVAL : result == 2 ? ENOMEM : result == 800 ? EPERM : EIO;
    fail(call, number, "{} ({}){}{}", name_of_error(driver(), result), result, *hint != 0 ? ". " : "", hint);
}

bool cuda::prepare_for_nic(Address address) {
    constexpr unsigned device_memory = 2;
    if (dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) == nullptr || !loaded_driver().fault.empty()) return false;
    unsigned type = 0;
    if (driver().pointer_attribute(&type, memory_type, address) != 0 || type != device_memory) return false;
    const unsigned on = 1;
    driver().set_pointer_attribute(&on, sync_operations, address);  // What cuMemMap has mapped refuses it.
    return true;
}

void* cuda::primary_context(int gpu) {
    int count = 0;
    check("cuDeviceGetCount", driver().device_count(&count));
    if (gpu < 0 || gpu >= count) fail("CUDA", ENODEV, "gpu is {}, but the GPUs go from 0 to {}", gpu, count - 1);
    int device = 0;
    void* context = nullptr;
    check("cuDeviceGet", driver().device(&device, gpu));
    check("cuDevicePrimaryCtxRetain", driver().retain_primary(&context, device));
    return context;
}

void* cuda::default_context() {
    void* context = this_context();
    return context != nullptr ? context : primary_context(0);
}

std::shared_ptr<std::byte> cuda::allocate(std::size_t size) {
    void* context = this_context();
    Address address = 0;
    check("cuMemAlloc", driver().allocate(&address, size));
    return {reinterpret_cast<std::byte*>(address), [context, address, origin = Origin()](std::byte*) {
                if (origin.is_inherited()) return;
                const Current current(context);
                driver().free(address);
            }};
}

std::uint64_t Block::address_on_gpu(const void* inside) {
    const auto offset = static_cast<std::uint64_t>(static_cast<const std::byte*>(inside) - start);
    if (is_on_gpu()) return gpu_start + offset;

    static constinit Mutex mutex;
    const std::lock_guard guard(mutex);
    if (void* current = this_context(); current != context) {
        // Its owner may have pinned it already.
        if (cuda::driver().host_address(&gpu_start, start, 0) != 0) {
            if (!registration) register_pages(*this, current);
            cuda::check("cuMemHostGetDevicePointer", cuda::driver().host_address(&gpu_start, start, 0));
        }
        context = current;
    }
    return gpu_start + offset;
}

std::shared_ptr<Block> allocate_mapped_on_gpu(std::size_t size) {
    if (const std::string fault = triggered::why_no_gdrcopy(); !fault.empty()) {
        fail("Placement::gpu", EOPNOTSUPP, "{}. Placement::prefer_gpu falls back to the host", fault);
    }
    const cuda::Current current(cuda::default_context());
    const auto pages = std::make_shared<MappedPages>();
    pages->size = round_up(size, Gdrcopy::gpu_page);
    pages->memory = cuda::allocate(pages->size + Gdrcopy::gpu_page - 1);
    const auto allocated = reinterpret_cast<cuda::Address>(pages->memory.get());
    const cuda::Address aligned = round_up(allocated, Gdrcopy::gpu_page);
    const unsigned on = 1;
    cuda::check("cuPointerSetAttribute", cuda::driver().set_pointer_attribute(&on, cuda::sync_operations, allocated));

    const Gdrcopy& library = gdrcopy();
    Gdrcopy::Pinned pinned = 0;
    if (const int error = library.pin(library.handle, aligned, pages->size, 0, 0, &pinned)) {
        fail("gdr_pin_buffer", error, "{} bytes cannot be pinned. The GPU must have GPUDirect RDMA", pages->size);
    }
    pages->pinned = pinned;
    void* start = nullptr;
    if (const int error = library.map(library.handle, pinned, &start, pages->size)) {
        fail("gdr_map", error, "{} bytes of GPU memory cannot be mapped", pages->size);
    }
    pages->start = start;
    // Not memset, whose cache-line instructions can fault on I/O memory.
    for (std::size_t i = 0; i < pages->size / 8; ++i) static_cast<volatile std::uint64_t*>(start)[i] = 0;
    ring::fence();
    return std::make_shared<Block>(
        Block{Block::Kind::mapped_gpu, static_cast<std::byte*>(start), pages->size, pages, aligned});
}

}  // namespace anyverbs::detail

std::string anyverbs::triggered::why_no_cuda() { return detail::loaded_driver().fault; }

std::string anyverbs::triggered::why_no_gdrcopy() {
    const std::string fault = why_no_cuda();
    return fault.empty() ? detail::gdrcopy().fault : fault;
}
