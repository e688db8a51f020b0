// An owner for mappings, and the few system calls that the data path makes.
#pragma once

#include <pthread.h>

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <utility>

#include "nic/base/descriptor.hpp"

namespace anyverbs::nic {

inline constexpr std::size_t cache_line = 64;
// Processors fetch cache lines in pairs, so what different cores write is kept this far apart.
inline constexpr std::size_t apart = 2 * cache_line;
// Longer than any store stays unseen by other cores. A pause of this length stands in for the other side's fence.
inline constexpr std::uint64_t longest_buffered_store_ns = 50'000;

// [[unlikely]] for a condition. After a run of early returns without it, GCC takes what is left for cold code.
[[gnu::always_inline]] inline bool rarely(bool condition) noexcept {
    return __builtin_expect_with_probability(condition ? 1 : 0, 0, 0.999) != 0;
}

// One of the CAP_* constants.
bool has_capability(int capability) noexcept;

class Mapping {
public:
    Mapping() = default;
    // Private, and takes no room until it is touched.
    explicit Mapping(std::size_t length);
    Mapping(const Descriptor& file, std::size_t length, std::uint64_t offset = 0, bool writable = true);
    Mapping(Mapping&& other) noexcept : base_(std::exchange(other.base_, nullptr)), length_(other.length_) {}
    Mapping& operator=(Mapping other) noexcept {
        std::swap(base_, other.base_);
        std::swap(length_, other.length_);
        return *this;
    }
    ~Mapping();

    template <class T = std::byte>
    [[nodiscard]] T* as() const noexcept {
        return static_cast<T*>(base_);
    }
    [[nodiscard]] std::size_t length() const noexcept { return length_; }

private:
    friend Mapping map_by_path(const Descriptor& path, std::size_t length, std::uint64_t offset, bool writable);

    void* base_ = nullptr;
    std::size_t length_ = 0;
};

// Zeroed memory that has no name in any file system and takes no room until it is touched.
Descriptor make_memory_file(const char* label, std::size_t length);
void resize_memory_file(const Descriptor& file, std::size_t length);

// Maps the file behind an O_PATH descriptor. Opening and closing it here would drop the program's record locks on it.
Mapping map_by_path(const Descriptor& path, std::size_t length, std::uint64_t offset, bool writable);

std::size_t page_size() noexcept;

template <class T>
constexpr T round_up(T value, T unit) noexcept {
    return (value + unit - 1) / unit * unit;
}

inline std::uint64_t now_ns(clockid_t clock = CLOCK_MONOTONIC) noexcept {
    timespec now{};
    clock_gettime(clock, &now);
    return static_cast<std::uint64_t>(now.tv_sec) * 1'000'000'000 + static_cast<std::uint64_t>(now.tv_nsec);
}

// For pauses of under a microsecond, where now_ns() would take too long. It may be a third out, and may jump.
inline std::uint64_t rough_ns() noexcept {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc() / 8 * 3;
#else
    return now_ns();
#endif
}

std::uint64_t random_bits() noexcept;

inline void spin_pause() noexcept {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

inline void prefetch_to_read(const void* address) noexcept {
    __builtin_prefetch(address);
    asm volatile("");  // GCC removes the calls of a function that only prefetches.
}

inline void prefetch_to_write(const void* address) noexcept {
#if defined(__x86_64__)
    asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));  // The builtin needs a -march for this.
#else
    __builtin_prefetch(address, 1);
#endif
}

// These two are not cancellation points, unlike their libc twins: callers hold locks.
void write_bytes(int fd, const void* bytes, std::size_t length) noexcept;
void sleep_ns(long duration) noexcept;

inline std::byte* to_pointer(std::uint64_t address) noexcept { return reinterpret_cast<std::byte*>(address); }
inline std::uint64_t address_of(const void* pointer) noexcept { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace anyverbs::nic
