#include "nic/memory/pages.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <mutex>

#include "nic/base/far_place.hpp"
#include "nic/base/libc_hooks.hpp"
#include "nic/base/system.hpp"
#include "nic/base/valgrind.hpp"
#include "nic/memory/io_vector.hpp"

namespace anyverbs::nic {
namespace {

constexpr int keep_mapped = 4;  // MREMAP_DONTUNMAP: for anonymous memory from Linux 5.7, and for most from 5.13.

std::atomic<bool> some_is_executable{false};

// Only a shared mapping can have one.
long make_alias(PageRange range) noexcept {
    return direct_call(SYS_mremap, range.start, 0, range.length(), MREMAP_MAYMOVE);
}

std::uint64_t make_copy(PageRange range) noexcept {
    const long copy = direct_call(SYS_mmap, far_place(range.length(), range.start), range.length(),
                                  PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy < 0) return 0;
    const valgrind::Unwatched freed_already;
    if (try_copy<copy_bytes>(to_pointer(copy), to_pointer(range.start), range.length()) ||
        force_read(range.start, to_pointer(copy), range.length()))
        return copy;
    direct_call(SYS_munmap, copy, range.length());
    return 0;
}

// The last resort, since the program's other threads can then get in too. Its own mprotect waits for the control lock.
bool copy_while_open(PageRange page, std::byte* to, const std::byte* from, std::size_t length) noexcept {
    const auto populate = [page](int advice) { return direct_call(SYS_madvise, page.start, page.length(), advice); };
    if (some_is_executable || direct_call(SYS_madvise, 0, 0, populate_write) != 0 ||
        populate(populate_write) != -EINVAL)  // Only that says that it is protected.
        return false;
    const int protection = populate(populate_read) == 0 ? PROT_READ : PROT_NONE;
    if (direct_call(SYS_mprotect, page.start, page.length(), PROT_READ | PROT_WRITE) != 0) return false;
    const bool copied = try_copy<copy_bytes>(to, from, length);
    direct_call(SYS_mprotect, page.start, page.length(), protection);
    return copied;
}

// The kernel lets a process into its own private pages as it lets a debugger, if it is dumpable and has /proc.
bool force(std::uint64_t address, std::byte* bytes, std::size_t length, bool writing) noexcept {
    // One at a time, or a worker could take the rights that another has lent a page for those of the program.
    static std::mutex forcing;
    const std::lock_guard guard(forcing);
    const valgrind::Unwatched as_dma;
    const Descriptor memory(
        static_cast<int>(direct_call(SYS_openat, AT_FDCWD, "/proc/thread-self/mem", O_RDWR | O_CLOEXEC)));
    while (length != 0) {
        long done = direct_call(writing ? SYS_pwrite64 : SYS_pread64, memory.get(), bytes, length, address);
        if (done <= 0) {
            const PageRange page = PageRange::around(address, 1);
            done = static_cast<long>(std::min(length, page.end - address));
            const Alias alias(address, writing);
            std::byte* there = alias.get() != nullptr ? alias.get() : to_pointer(address);
            const auto [to, from] = writing ? std::pair(there, bytes) : std::pair(bytes, there);
            if (alias.get() != nullptr ? !try_copy<copy_bytes>(to, from, done) : !copy_while_open(page, to, from, done))
                return false;
        }
        address += done;
        bytes += done;
        length -= done;
    }
    return true;
}

}  // namespace

PageRange PageRange::around(std::uint64_t address, std::uint64_t length) noexcept {
    const std::uint64_t page = page_size();
    return {address - address % page, round_up(address + length, page)};
}

Alias::Alias(std::uint64_t address, bool writing) noexcept {
    const PageRange page = PageRange::around(address, 1);
    page_ = make_alias(page);
    const int protection = writing ? PROT_READ | PROT_WRITE : PROT_READ;
    if (page_ > 0 && direct_call(SYS_mprotect, page_, page.length(), protection) == 0)
        byte_ = to_pointer(page_ + (address - page.start));
}

Alias::~Alias() {
    if (page_ > 0) direct_call(SYS_munmap, page_, page_size());
}

void note_executable_pages() noexcept { some_is_executable = true; }

KeptPages set_aside(PageRange range, Keeping keeping) noexcept {
    if (keeping == Keeping::doomed) return {range, make_copy(range)};
    // One call moves within one mapping, and halving finds where that ends.
    for (PageRange front = range;; front = PageRange::around(front.start, front.length() / 2)) {
        const long moved = direct_call(SYS_mremap, front.start, front.length(), front.length(),
                                       MREMAP_MAYMOVE | keep_mapped, far_place(front.length(), front.start));
        if (moved > 0) return {front, static_cast<std::uint64_t>(moved), true};
        if (moved != -EFAULT || front.length() == page_size()) break;
    }
    if (keeping == Keeping::own) return {range, make_copy(range)};
    return {range, static_cast<std::uint64_t>(std::max(make_alias(range), 0L))};
}

void put_back(const KeptPages& pages) noexcept {
    const std::uint64_t length = pages.from.length();
    if (pages.moved) {
        direct_call(SYS_mremap, pages.to, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, pages.from.start);
    } else if (pages.to != 0) {
        direct_call(SYS_munmap, pages.to, length);
    }
}

bool force_read(std::uint64_t address, std::byte* to, std::size_t length) noexcept {
    return force(address, to, length, false);
}

bool force_write(std::uint64_t address, const std::byte* from, std::size_t length) noexcept {
    const std::size_t body = length - tail_length(address, length);
    auto* bytes = const_cast<std::byte*>(from);
    return force(address, bytes, body, true) && force(address + body, bytes + body, length - body, true);
}

}  // namespace anyverbs::nic
