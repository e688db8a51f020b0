#include "nic/base/system.hpp"

#include <fcntl.h>
#include <linux/capability.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <string>

#include "nic/base/libc_hooks.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/threads.hpp"

namespace anyverbs::nic {

namespace {

// After mlockall(MCL_FUTURE) a new mapping is locked and filled at once. An unlocked page that grows is neither.
void* map_unlocked(std::size_t length, int protection, int flags, int file, std::uint64_t offset) noexcept {
    const auto map = [&](std::size_t size) {
        return mmap(nullptr, size, protection, flags, file, static_cast<off_t>(offset));
    };
    void* page = map(page_size());
    if (page == MAP_FAILED || length <= page_size()) return page;
    if (direct_call(SYS_msync, page, page_size(), MS_INVALIDATE) == -EBUSY) {  // It is locked.
        direct_call(SYS_munlock, page, page_size());
        if (void* whole = mremap(page, page_size(), length, MREMAP_MAYMOVE); whole != MAP_FAILED) return whole;
    }
    munmap(page, page_size());
    return map(length);
}

}  // namespace

Mapping::Mapping(std::size_t length) : length_(length) {
    void* base = map_unlocked(length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) refuse_errno("map memory");
    base_ = base;
}

Mapping::Mapping(const Descriptor& file, std::size_t length, std::uint64_t offset, bool writable) : length_(length) {
    void* base = map_unlocked(length, writable ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED, file.get(), offset);
    if (base == MAP_FAILED) refuse_errno("map shared memory");
    base_ = base;
}

Mapping::~Mapping() {
    if (base_ != nullptr) munmap(base_, length_);
}

Descriptor make_memory_file(const char* label, std::size_t length) {
    const Descriptor::Handover handover;
    auto file = Descriptor::checked(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING), "create shared memory");
    // Cut short, it would give SIGBUS to every process that maps it.
    if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) refuse_errno("seal shared memory");
    resize_memory_file(file, length);
    return file;
}

void resize_memory_file(const Descriptor& file, std::size_t length) {
    // Past this limit ftruncate does not just fail: it kills the process with SIGXFSZ.
    if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && length > limit.rlim_cur) {
        refuse(ENOMEM, "{} bytes of shared memory exceed the file size limit of {}. Raise it with `ulimit -f`", length,
               limit.rlim_cur);
    }
    if (ftruncate(file.get(), static_cast<off_t>(length)) != 0) refuse_errno("size shared memory");
}

// Record locks belong to a table of descriptors, so the file is opened by a thread with a table of its own.
Mapping map_by_path(const Descriptor& path, std::size_t length, std::uint64_t offset, bool writable) {
    // The name that /proc has for the calling thread is right in any PID namespace.
    std::array<char, 64> thread{};
    if (readlink("/proc/thread-self", thread.data(), thread.size() - 1) < 0) refuse_errno("find a shared file");
    struct Job {
        std::string name;
        std::size_t length;
        std::uint64_t offset;
        bool writable;
        long result = 0;
    } job{fmt::format("/proc/{}/fd/{}", thread.data(), path.get()), length, offset, writable};
    const auto body = [](void* argument) -> void* {
        Job& wanted = *static_cast<Job*>(argument);
        // Containers that deny unshare() allow this.
        long result = direct_call(sys_close_range, ~0U, ~0U, unshare_first);
        if (result != 0) result = direct_call(SYS_unshare, CLONE_FILES);
        if (result == 0)
            result = direct_call(SYS_openat, AT_FDCWD, wanted.name.c_str(), wanted.writable ? O_RDWR : O_RDONLY);
        wanted.result = result < 0
                            ? result
                            : direct_call(SYS_mmap, 0, wanted.length, PROT_READ | (wanted.writable ? PROT_WRITE : 0),
                                          MAP_SHARED, result, wanted.offset);
        if (result >= 0) direct_call(SYS_close, result);
        return nullptr;
    };
    pthread_t helper{};
    if (!start_passing_thread(body, &job, &helper)) refuse(EAGAIN, "cannot start a thread to map a shared file");
    int cancellation = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    pthread_join(helper, nullptr);
    pthread_setcancelstate(cancellation, nullptr);
    errno = static_cast<int>(-job.result);
    if (job.result < 0) refuse_errno("map a shared file");
    Mapping mapping;
    mapping.base_ = to_pointer(job.result);
    mapping.length_ = length;
    return mapping;
}

std::size_t page_size() noexcept { return static_cast<std::size_t>(getpagesize()); }

std::uint64_t random_bits() noexcept {
    std::uint64_t bits = 0;
    if (syscall(SYS_getrandom, &bits, sizeof bits, GRND_NONBLOCK) == sizeof bits) return bits;
    return (now_ns() + static_cast<std::uint64_t>(getpid())) * 0x9e3779b97f4a7c15;
}

void write_bytes(int fd, const void* bytes, std::size_t length) noexcept { syscall(SYS_write, fd, bytes, length); }

void sleep_ns(long duration) noexcept {
    const timespec time{0, duration};
    syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &time, nullptr);
}

bool has_capability(int capability) noexcept {
    __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
    std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
    return syscall(SYS_capget, &header, sets.data()) == 0 &&
           (sets[CAP_TO_INDEX(capability)].effective & CAP_TO_MASK(capability)) != 0;
}

}  // namespace anyverbs::nic
