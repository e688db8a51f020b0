#include "nic/inspect/check/symbols.hpp"

#include <cxxabi.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "nic/base/zeroed_array.hpp"

#ifdef ANYVERBS_BACKTRACE_HEADER
#include ANYVERBS_BACKTRACE_HEADER
#endif

namespace anyverbs::nic::check {
namespace {

struct Module {
    std::uintptr_t address;
    const char* name = nullptr;
    std::uintptr_t base = 0;
    std::uint64_t loads = 0;  // Of any module, so far.
};

// dladdr() would wait for a dlopen() whose constructors may be waiting for us.
Module module_at(std::uintptr_t address) noexcept {
    Module module{address};
    dl_iterate_phdr(
        [](dl_phdr_info* info, std::size_t, void* argument) {
            Module& wanted = *static_cast<Module*>(argument);
            wanted.loads = info->dlpi_adds;
            for (const auto& segment : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
                if (segment.p_type != PT_LOAD || wanted.address - info->dlpi_addr - segment.p_vaddr >= segment.p_memsz)
                    continue;
                wanted.name = info->dlpi_name;
                wanted.base = info->dlpi_addr;
                return 1;
            }
            return 0;
        },
        &module);
    return module;
}

#ifdef ANYVERBS_BACKTRACE_HEADER

std::string demangled(const char* name) {
    if (name == nullptr) return "";
    const bool mangled = std::string_view(name).starts_with("_Z");
    const std::unique_ptr<char, FreeMemory> text(mangled ? __cxxabiv1::__cxa_demangle(name, nullptr, nullptr, nullptr)
                                                         : nullptr);
    return text ? text.get() : name;
}

void add_frames(const Module& module, const Frame& bare, std::vector<Frame>& frames) {
    constexpr auto ignore_error = [](void*, const char*, int) {};
    // It reads the list of modules only once, and cannot be freed.
    static backtrace_state* state = nullptr;
    static std::uint64_t loads = 0;
    if (std::exchange(loads, module.loads) != module.loads)
        state = backtrace_create_state(nullptr, 0, ignore_error, nullptr);

    struct Place {
        const char* function;
        const char* file;
        int line;
    };
    struct Places {
        std::array<Place, 16> inlined{};
        std::size_t count = 0;
    } places;
    if (state != nullptr) {
        backtrace_pcinfo(
            state, module.address,
            [](void* argument, std::uintptr_t, const char* file, int line, const char* function) {
                Places& found = *static_cast<Places*>(argument);
                found.inlined[found.count++] = {function, file, line};
                return found.count == found.inlined.size() ? 1 : 0;
            },
            ignore_error, &places);
    }
    places.count = std::max<std::size_t>(places.count, 1);
    if (Place& outermost = places.inlined[places.count - 1]; outermost.function == nullptr && state != nullptr) {
        backtrace_syminfo(
            state, module.address,
            [](void* argument, std::uintptr_t, const char* name, std::uintptr_t, std::uintptr_t) {
                static_cast<Place*>(argument)->function = name;
            },
            ignore_error, &outermost);
    }
    for (const Place& place : std::span(places.inlined).first(places.count))
        frames.push_back({demangled(place.function), place.file != nullptr ? place.file : "", place.line, bare.module,
                          bare.offset, bare.is_in_program});
}

#else

void add_frames(const Module& /*module*/, const Frame& bare, std::vector<Frame>& frames) { frames.push_back(bare); }

#endif

std::string path_of(const Module& module) {
    if (module.name == nullptr) return "";
    if (*module.name != '\0') return module.name;
    std::error_code error;
    const std::string path = std::filesystem::read_symlink("/proc/self/exe", error);
    return error ? program_invocation_name : path;
}

}  // namespace

std::vector<Frame> symbolise(const Stack& stack) {
    const std::uintptr_t own_base = module_at(reinterpret_cast<std::uintptr_t>(&symbolise)).base;
    std::vector<Frame> frames;
    for (const std::uintptr_t address : stack) {
        if (address == 0 || (!frames.empty() && frames.back().function == "main")) break;
        const Module module = module_at(address - 1);  // Within the call, which may end a line or a function.
        const std::string path = path_of(module);
        if (module.base == own_base) {
            frames.clear();
        } else {
            add_frames(module,
                       {.module = path,
                        .offset = module.address - module.base,
                        .is_in_program = module.name != nullptr && *module.name == '\0'},
                       frames);
        }
    }
    // A stripped program has no main() to end at.
    frames.erase(std::ranges::find_if(frames,
                                      [](const Frame& frame) {
                                          return frame.function.starts_with("__libc_start_") ||
                                                 frame.function == "start_thread";
                                      }),
                 frames.end());
    return frames;
}

}  // namespace anyverbs::nic::check
