// Stands in front of the libc functions that take a path. A path that is not in view goes on unchanged.
//
// The definitions get their libc names from asm labels, so that they need not agree with glibc's headers about
// attributes, redirections and structs that they only pass along. On x86-64 and aarch64 the variadic mode of open
// travels as a named argument would.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/types.h>

#include <atomic>
#include <cstring>
#include <type_traits>

#include "abi/paths/redirect.hpp"

namespace anyverbs::abi::paths {
namespace {

#if defined(__x86_64__)
constexpr const char* oldest_glibc = "GLIBC_2.2.5";
constexpr const char* fxstatat_glibc = "GLIBC_2.4";
#else
constexpr const char* oldest_glibc = "GLIBC_2.17";
constexpr const char* fxstatat_glibc = oldest_glibc;
#endif

// The definition that ours hides.
class Next {
public:
    constexpr explicit Next(const char* name) : name_(name) {}

    void* address() {
        // Relaxed: every thread finds the same address, and nothing else is published with it.
        void* found = address_.load(std::memory_order_relaxed);
        if (found == nullptr) address_.store(found = look_up(), std::memory_order_relaxed);
        return found;
    }

    template <class Result, class... Arguments>
    Result call(Arguments... arguments) {
        return reinterpret_cast<Result (*)(Arguments...)>(address())(arguments...);
    }

private:
    [[nodiscard]] void* look_up() const {
        // Programs built for old glibc, conda's among them, call the __xstat family, which dlsym no longer finds.
        if (std::strstr(name_, "xstat") == nullptr) return dlsym(RTLD_NEXT, name_);
        return dlvsym(RTLD_NEXT, name_, std::strstr(name_, "xstatat") != nullptr ? fxstatat_glibc : oldest_glibc);
    }

    const char* name_;
    std::atomic<void*> address_{nullptr};
};

// Out of line, to keep the buffer off the stack of every other call.
template <class Result, class Call>
[[gnu::noinline]] Result call_redirected(const char* path, bool writes, Call call) {
    PathBuffer storage;
    if (const char* redirected = redirect(path, writes, storage)) return call(redirected);
    if constexpr (std::is_pointer_v<Result>) {
        return nullptr;
    } else {
        return -1;
    }
}

bool writes(int flags) { return (flags & (O_ACCMODE | O_CREAT | O_TRUNC)) != O_RDONLY; }
bool writes(const char* mode) { return std::strpbrk(mode, "wa+") != nullptr; }

}  // namespace

// The next definition is looked up at load time, because dlsym takes a lock that open and stat must not wait for.
// A call from an earlier constructor looks it up itself.
#define DEFINE(Result, name, parameters)                                           \
    constinit static Next next_##name(#name);                                      \
    [[gnu::constructor]] static void look_up_##name() { next_##name.address(); }   \
    [[gnu::visibility("default")]] Result interposed_##name parameters asm(#name); \
    Result interposed_##name parameters

// The variable arguments are what to pass on, among them `path`.
#define INTERPOSE(Result, name, is_write, parameters, ...)                                         \
    DEFINE(Result, name, parameters) {                                                             \
        const auto call = [=](const char* path) { return next_##name.call<Result>(__VA_ARGS__); }; \
        return in_view(asked) ? call_redirected<Result>(asked, is_write, call) : call(asked);      \
    }

// NOLINTBEGIN(readability-identifier-naming): the names are glibc's.
// clang-format off
INTERPOSE(int, open, writes(flags), (const char* asked, int flags, mode_t mode), path, flags, mode)
INTERPOSE(int, open64, writes(flags), (const char* asked, int flags, mode_t mode), path, flags, mode)
INTERPOSE(int, __open_2, writes(flags), (const char* asked, int flags), path, flags)
INTERPOSE(int, __open64_2, writes(flags), (const char* asked, int flags), path, flags)
INTERPOSE(int, openat, writes(flags), (int at, const char* asked, int flags, mode_t mode), at, path, flags, mode)
INTERPOSE(int, openat64, writes(flags), (int at, const char* asked, int flags, mode_t mode), at, path, flags, mode)
INTERPOSE(int, __openat_2, writes(flags), (int at, const char* asked, int flags), at, path, flags)
INTERPOSE(int, __openat64_2, writes(flags), (int at, const char* asked, int flags), at, path, flags)
INTERPOSE(void*, fopen, writes(mode), (const char* asked, const char* mode), path, mode)
INTERPOSE(void*, fopen64, writes(mode), (const char* asked, const char* mode), path, mode)

INTERPOSE(void*, opendir, false, (const char* asked), path)
INTERPOSE(int, scandir, false, (const char* asked, void* list, void* keep, void* order), path, list, keep, order)
INTERPOSE(int, scandir64, false, (const char* asked, void* list, void* keep, void* order), path, list, keep, order)
INTERPOSE(int, chdir, false, (const char* asked), path)

INTERPOSE(int, stat, false, (const char* asked, void* out), path, out)
INTERPOSE(int, stat64, false, (const char* asked, void* out), path, out)
INTERPOSE(int, lstat, false, (const char* asked, void* out), path, out)
INTERPOSE(int, lstat64, false, (const char* asked, void* out), path, out)
INTERPOSE(int, fstatat, false, (int at, const char* asked, void* out, int flags), at, path, out, flags)
INTERPOSE(int, fstatat64, false, (int at, const char* asked, void* out, int flags), at, path, out, flags)
INTERPOSE(int, statx, false, (int at, const char* asked, int flags, int mask, void* out), at, path, flags, mask, out)
INTERPOSE(int, __xstat, false, (int abi, const char* asked, void* out), abi, path, out)
INTERPOSE(int, __xstat64, false, (int abi, const char* asked, void* out), abi, path, out)
INTERPOSE(int, __lxstat, false, (int abi, const char* asked, void* out), abi, path, out)
INTERPOSE(int, __lxstat64, false, (int abi, const char* asked, void* out), abi, path, out)
INTERPOSE(int, __fxstatat, false, (int abi, int at, const char* asked, void* out, int how), abi, at, path, out, how)
INTERPOSE(int, __fxstatat64, false, (int abi, int at, const char* asked, void* out, int how), abi, at, path, out, how)

INTERPOSE(int, access, false, (const char* asked, int mode), path, mode)
INTERPOSE(int, eaccess, false, (const char* asked, int mode), path, mode)
INTERPOSE(int, euidaccess, false, (const char* asked, int mode), path, mode)
INTERPOSE(int, faccessat, false, (int at, const char* asked, int mode, int flags), at, path, mode, flags)
INTERPOSE(ssize_t, getxattr, false, (const char* asked, const char* key, void* out, size_t n), path, key, out, n)
INTERPOSE(ssize_t, lgetxattr, false, (const char* asked, const char* key, void* out, size_t n), path, key, out, n)
INTERPOSE(ssize_t, listxattr, false, (const char* asked, char* out, size_t n), path, out, n)
INTERPOSE(ssize_t, llistxattr, false, (const char* asked, char* out, size_t n), path, out, n)

INTERPOSE(ssize_t, readlink, false, (const char* asked, char* out, size_t n), path, out, n)
INTERPOSE(ssize_t, readlinkat, false, (int at, const char* asked, char* out, size_t n), at, path, out, n)
INTERPOSE(ssize_t, __readlink_chk, false, (const char* asked, char* out, size_t n, size_t room), path, out, n, room)
// clang-format on

DEFINE(char*, canonicalize_file_name, (const char* path)) {
    return in_view(path) ? resolve(path, nullptr) : next_canonicalize_file_name.call<char*>(path);
}

DEFINE(char*, realpath, (const char* path, char* result)) {
    // Before glibc 2.36, dlsym finds the oldest realpath, which cannot allocate its result.
    if (result == nullptr) return interposed_canonicalize_file_name(path);
    return in_view(path) ? resolve(path, result) : next_realpath.call<char*>(path, result);
}

DEFINE(char*, __realpath_chk, (const char* path, char* result, size_t room)) {
    if (in_view(path) && room >= PATH_MAX) return resolve(path, result);
    return next___realpath_chk.call<char*>(path, result, room);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace anyverbs::abi::paths
