// Lets the NIC see some of the program's system calls before the kernel does, as a card's driver is told by the kernel.
//
// A preloaded function would miss the calls that libc makes itself, as free() does, and all of them where the NIC is
// loaded with dlopen. So the instruction before each such `syscall` in libc and the loader becomes a jump to us. UCX,
// Open MPI and libfabric replace some of the same functions, and then go through syscall(), which is hooked too.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <type_traits>

namespace anyverbs::nic {

inline constexpr long sys_close_range = 436;  // From Linux 5.9.
inline constexpr unsigned unshare_first = 2;  // Its CLOSE_RANGE_UNSHARE.

struct SystemCall {
    long number;
    std::array<std::uint64_t, 6> arguments;

    // No hook sees it, and errno stays as it is. A failure is the negative of its errno.
    [[nodiscard]] long make() const noexcept;
};

// As SystemCall::make().
template <class... Arguments>
long direct_call(long number, Arguments... arguments) noexcept {
    [[maybe_unused]] const auto word = []<class T>(T value) {
        if constexpr (std::is_pointer_v<T>) {
            return std::uint64_t{reinterpret_cast<std::uintptr_t>(value)};
        } else {
            return static_cast<std::uint64_t>(value);
        }
    };
    return SystemCall{number, {word(arguments)...}}.make();
}

struct LibcHook {
    long number;
    // Gives the call's result, or nothing to let it go ahead. It may run inside the allocator, in a signal handler, or
    // in a child that shares our memory.
    std::optional<long> (*handle)(const SystemCall&) noexcept;
};

// Once, for the life of the process. False if libc's code cannot be changed, or is not what we know.
bool hook_libc(std::span<const LibcHook> hooks) noexcept;

// False in a child of vfork or of a bare clone, where our state is the parent's.
bool is_own_process() noexcept;
void adopt_process() noexcept;

// libc's own definition, and not that of a sanitizer or of a preloaded library.
void* libc_function(const char* name) noexcept;

}  // namespace anyverbs::nic
