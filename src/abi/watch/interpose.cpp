// The calls of libc that take pages away from an address. glibc's allocator does not go through them, so its free()
// and realloc() are watched too. Other allocators do.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdint>
#include <cstdlib>

#include "nic/base/system.hpp"
#include "settings/core_entries.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): glibc's name.
extern "C" void __libc_free(void* block);

namespace {

using anyverbs::nic::now_ns;

// dlsym() may call free().
[[gnu::tls_model("initial-exec")]] thread_local bool looking_up = false;

// Null only for a call that dlsym() itself makes.
template <auto own>
decltype(own) next(const char* name) noexcept {
    static constinit std::atomic<void*> found{nullptr};
    if (found == nullptr && !looking_up) {
        looking_up = true;
        found = dlsym(RTLD_NEXT, name);
        looking_up = false;
    }
    return reinterpret_cast<decltype(own)>(found.load());
}

std::size_t in_pages(std::size_t length) noexcept {
    return anyverbs::nic::round_up(length, static_cast<std::size_t>(getpagesize()));
}

// What glibc would give back to the kernel with a block.
class Block {
public:
    explicit Block(const void* block) noexcept : start_(static_cast<const char*>(block)) {
        // The word before a block has its size, and a bit that says that it is a mapping of its own.
        const std::size_t size = static_cast<const std::size_t*>(block)[-1];
        if ((size & 2) == 0) return;
        mapped_length_ = (size & ~std::size_t{7}) - 2 * sizeof size;
        time_ns_ = now_ns();
    }

    void tell(const char* call, bool is_gone) const noexcept {
        if (mapped_length_ != 0 && is_gone) anyverbs_note_unmapping(start_, mapped_length_, call, time_ns_);
        if (sbrk(0) >= heap_end_) return;
        // Another thread may grow the heap again, and register that. So the time is taken first.
        const std::uint64_t time_ns = now_ns();
        if (const char* end = static_cast<char*>(sbrk(0)); end < heap_end_)
            anyverbs_note_unmapping(end, heap_end_ - end, call, time_ns);
    }

private:
    const char* start_;
    const char* heap_end_ = static_cast<char*>(sbrk(0));
    std::size_t mapped_length_ = 0;
    std::uint64_t time_ns_ = 0;
};

}  // namespace

extern "C" {

void free(void* block) noexcept {
    const auto real = next<&free>("free");
    if (block == nullptr || real == nullptr) return;
    if (real != &__libc_free) return real(block);
    const Block before(block);
    real(block);
    before.tell("free", true);
}

void* realloc(void* block, std::size_t size) noexcept {
    const auto real = next<&realloc>("realloc");
    if (real == nullptr) return nullptr;
    if (block == nullptr || next<&free>("free") != &__libc_free) return real(block, size);
    const Block before(block);
    void* moved = real(block, size);
    before.tell("realloc", moved != block && (moved != nullptr || size == 0));
    return moved;
}

int munmap(void* address, std::size_t length) noexcept {
    const std::uint64_t time_ns = now_ns();
    const int result = next<&munmap>("munmap")(address, length);
    if (result == 0) anyverbs_note_unmapping(address, in_pages(length), "munmap", time_ns);
    return result;
}

void* mmap(void* address, std::size_t length, int protection, int flags, int file, off_t offset) noexcept {
    const std::uint64_t time_ns = now_ns();
    void* result = next<&mmap>("mmap")(address, length, protection, flags, file, offset);
    if (result != MAP_FAILED && (flags & MAP_FIXED) != 0)
        anyverbs_note_unmapping(address, in_pages(length), "mmap", time_ns);
    return result;
}

void* mmap64(void* address, std::size_t length, int protection, int flags, int file, off64_t offset) noexcept {
    return mmap(address, length, protection, flags, file, offset);
}

void* mremap(void* address, std::size_t old_length, std::size_t length, int flags, ...) noexcept {
    std::va_list rest;
    va_start(rest, flags);
    void* wanted = (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) != 0 ? va_arg(rest, void*) : nullptr;
    va_end(rest);
    const std::uint64_t time_ns = now_ns();
    void* result = next<&mremap>("mremap")(address, old_length, length, flags, wanted);
    if (result == MAP_FAILED) return result;
    const std::size_t kept = result == address ? in_pages(length) : 0;
    if (in_pages(old_length) > kept)
        anyverbs_note_unmapping(static_cast<char*>(address) + kept, in_pages(old_length) - kept, "mremap", time_ns);
    if ((flags & MREMAP_FIXED) != 0) anyverbs_note_unmapping(result, in_pages(length), "mremap", time_ns);
    return result;
}

int madvise(void* address, std::size_t length, int advice) noexcept {
    const std::uint64_t time_ns = now_ns();
    const int result = next<&madvise>("madvise")(address, length, advice);
    if (result == 0 && advice == MADV_DONTNEED) anyverbs_note_unmapping(address, in_pages(length), "madvise", time_ns);
    return result;
}

}  // extern "C"
