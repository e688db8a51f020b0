#include "nic/memory/cuda_driver.hpp"

#include <dlfcn.h>

#include <cerrno>

#include "nic/base/refusal.hpp"
#include "nic/base/system.hpp"
#include "nic/memory/pages.hpp"

namespace anyverbs::nic::cuda {
namespace {

enum PointerAttribute : std::uint8_t {
    own_context = 1,
    memory_type = 2,
    allocation_id = 7,
    is_managed = 8,
    device_ordinal = 9,
    allocation_start = 11,
    allocation_size = 12
};

// Our reference keeps the library loaded for good.
std::optional<Driver> find_driver() {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return std::nullopt;
    const auto find = [library]<class Function>(Function*& function, const char* name) {
        function = reinterpret_cast<Function*>(dlsym(library, name));
        if (function == nullptr) {
            refuse(EFAULT,
                   "the memory is not the host's. If it is a GPU's, that needs a driver for CUDA 12.0 or later: this "
                   "one has no {}",
                   name);
        }
    };
    Driver driver;
#define ANYVERBS_FIND(member, symbol, ...) find(driver.member, #symbol);
    ANYVERBS_CUDA(ANYVERBS_FIND)
#undef ANYVERBS_FIND
    return driver;
}

// Zero if the driver does not tell. Every answer fits the low bytes.
std::uint64_t ask(const Driver& driver, PointerAttribute attribute, std::uint64_t address) noexcept {
    std::uint64_t answer = 0;
    return driver.pointer_attribute(&answer, attribute, address) == 0 ? answer : 0;
}

// No card can pin managed memory.
bool is_on_gpu(const Driver& driver, std::uint64_t address) noexcept {
    constexpr std::uint64_t device_memory = 2;
    return ask(driver, memory_type, address) == device_memory && ask(driver, is_managed, address) == 0;
}

}  // namespace

std::optional<Range> Range::find(std::uint64_t address, std::uint64_t length) {
    const std::optional<Driver> driver = find_driver();
    if (!driver || !is_on_gpu(*driver, address)) return std::nullopt;
    // Allocations may lie side by side, and a GPU maps whole pages.
    for (std::uint64_t at = address; at < address + length;) {
        const std::uint64_t end = ask(*driver, allocation_start, at) + ask(*driver, allocation_size, at);
        if (end <= at || !is_on_gpu(*driver, at)) {
            refuse(EFAULT, "the {} bytes at {:#x} begin in a GPU's memory, which ends at {:#x}. Register less", length,
                   address, at);
        }
        at = round_up<std::uint64_t>(end, page_size());
    }
    Range range{
        *driver, address, length, ask(*driver, allocation_id, address), to_pointer(ask(*driver, own_context, address)),
        0};
    // What cuMemMap has mapped belongs to no context.
    if (driver->device(&range.device, static_cast<int>(ask(*driver, device_ordinal, address))) != 0 ||
        (range.context == nullptr && driver->retain_primary(&range.context, range.device) != 0))
        refuse(EFAULT, "CUDA gives no context for the GPU memory at {:#x}", address);
    return range;
}

bool Range::is_still_allocated() const noexcept { return ask(driver, allocation_id, address) == buffer_id; }

Descriptor Range::export_pages() const noexcept {
    constexpr int can_map_dma_bufs = 152;
    constexpr int as_dma_buf = 1;
    const Current current(driver, context);
    const PageRange pages = PageRange::around(address, length);
    int can_map = 0;
    int file = -1;
    const bool made = driver.device_attribute(&can_map, can_map_dma_bufs, device) == 0 && can_map != 0 &&
                      driver.export_range(&file, pages.start, pages.length(), as_dma_buf, 0) == 0;
    return Descriptor(made ? file : -1);
}

}  // namespace anyverbs::nic::cuda
