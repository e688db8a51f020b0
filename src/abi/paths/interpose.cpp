// Stands in front of the libc functions that take a path, and of those that use what they return. Whatever is not in
// view goes on unchanged.
#include <fcntl.h>
#include <sys/types.h>

#include <algorithm>

#include "abi/paths/files.hpp"
#include "abi/paths/listing.hpp"
#include "abi/paths/lookup.hpp"
#include "abi/paths/next.hpp"

namespace anyverbs::abi::paths {
namespace {

// Out of line, to keep the buffer off the stack of every other call.
template <class Result, class Pass, class Serve>
[[gnu::noinline]] Result call_in_view(int at, const char* path, bool follow, Pass pass, Serve serve) {
    PathBuffer storage;
    const Place place = look_up(at, path, follow, storage);
    if (place.node != nullptr) return serve(*place.node);
    return place.outside != nullptr ? pass(place.outside) : fail<Result>(errno);
}

constexpr int cwd = AT_FDCWD;

bool open_follows(int flags) { return (flags & O_NOFOLLOW) == 0; }
bool follows(int flags) { return (flags & AT_SYMLINK_NOFOLLOW) == 0; }

}  // namespace

#define LIST(...) __VA_ARGS__

// For a function of the path `asked`. `passed` is what libc gets, with `path` among it; `served` is the result for a
// `node`. Programs check that a device node is a character device that they may open, so /dev/null plays that part.
#define BY_PATH(Result, name, parameters, passed, at, follow, served)                              \
    DEFINE(Result, name, parameters) {                                                             \
        const auto pass = [=](const char* path) { return next_##name.call<Result>(LIST passed); }; \
        if (!in_view(at, asked)) return pass(asked);                                               \
        return call_in_view<Result>(at, asked, follow, pass, [=](const Node& node) -> Result {     \
            return node.type == Node::Type::device ? pass("/dev/null") : (served);                 \
        });                                                                                        \
    }

// For a function of the descriptor `file`.
#define BY_DESCRIPTOR(Result, name, parameters, passed, served)                    \
    DEFINE(Result, name, parameters) {                                             \
        const Node* node = marked_node(file);                                      \
        return node != nullptr ? (served) : next_##name.call<Result>(LIST passed); \
    }

// For a function of the DIR `stream`. Every one must be here: libc would crash on a listing.
#define BY_STREAM(Result, name, parameters, passed, served)                           \
    DEFINE(Result, name, parameters) {                                                \
        Listing* listing = Listing::from(stream);                                     \
        return listing != nullptr ? (served) : next_##name.call<Result>(LIST passed); \
    }

// NOLINTBEGIN(readability-identifier-naming): the names are glibc's.
// clang-format off
BY_PATH(int, open, (const char* asked, int flags, mode_t mode), (path, flags, mode),
        cwd, open_follows(flags), open_node(node, flags))
BY_PATH(int, open64, (const char* asked, int flags, mode_t mode), (path, flags, mode),
        cwd, open_follows(flags), open_node(node, flags))
BY_PATH(int, __open_2, (const char* asked, int flags), (path, flags), cwd, open_follows(flags), open_node(node, flags))
BY_PATH(int, __open64_2, (const char* asked, int flags), (path, flags),
        cwd, open_follows(flags), open_node(node, flags))
BY_PATH(int, openat, (int at, const char* asked, int flags, mode_t mode), (at, path, flags, mode),
        at, open_follows(flags), open_node(node, flags))
BY_PATH(int, openat64, (int at, const char* asked, int flags, mode_t mode), (at, path, flags, mode),
        at, open_follows(flags), open_node(node, flags))
BY_PATH(int, __openat_2, (int at, const char* asked, int flags), (at, path, flags),
        at, open_follows(flags), open_node(node, flags))
BY_PATH(int, __openat64_2, (int at, const char* asked, int flags), (at, path, flags),
        at, open_follows(flags), open_node(node, flags))
BY_PATH(void*, fopen, (const char* asked, const char* mode), (path, mode), cwd, true, fopen_node(node, mode))
BY_PATH(void*, fopen64, (const char* asked, const char* mode), (path, mode), cwd, true, fopen_node(node, mode))
BY_PATH(int, chdir, (const char* asked), (path), cwd, true, fail(EOPNOTSUPP))

BY_PATH(int, stat, (const char* asked, void* out), (path, out), cwd, true, stat_node(node, out))
BY_PATH(int, stat64, (const char* asked, void* out), (path, out), cwd, true, stat_node(node, out))
BY_PATH(int, lstat, (const char* asked, void* out), (path, out), cwd, false, stat_node(node, out))
BY_PATH(int, lstat64, (const char* asked, void* out), (path, out), cwd, false, stat_node(node, out))
BY_PATH(int, fstatat, (int at, const char* asked, void* out, int how), (at, path, out, how),
        at, follows(how), stat_node(node, out))
BY_PATH(int, fstatat64, (int at, const char* asked, void* out, int how), (at, path, out, how),
        at, follows(how), stat_node(node, out))
BY_PATH(int, statx, (int at, const char* asked, int how, int mask, void* out), (at, path, how, mask, out),
        at, follows(how), statx_node(node, out))
BY_PATH(int, __xstat, (int abi, const char* asked, void* out), (abi, path, out), cwd, true, stat_node(node, out))
BY_PATH(int, __xstat64, (int abi, const char* asked, void* out), (abi, path, out), cwd, true, stat_node(node, out))
BY_PATH(int, __lxstat, (int abi, const char* asked, void* out), (abi, path, out), cwd, false, stat_node(node, out))
BY_PATH(int, __lxstat64, (int abi, const char* asked, void* out), (abi, path, out), cwd, false, stat_node(node, out))
BY_PATH(int, __fxstatat, (int abi, int at, const char* asked, void* out, int how), (abi, at, path, out, how),
        at, follows(how), stat_node(node, out))
BY_PATH(int, __fxstatat64, (int abi, int at, const char* asked, void* out, int how), (abi, at, path, out, how),
        at, follows(how), stat_node(node, out))
BY_DESCRIPTOR(int, fstat, (int file, void* out), (file, out), stat_node(*node, out))
BY_DESCRIPTOR(int, fstat64, (int file, void* out), (file, out), stat_node(*node, out))
BY_DESCRIPTOR(int, __fxstat, (int abi, int file, void* out), (abi, file, out), stat_node(*node, out))
BY_DESCRIPTOR(int, __fxstat64, (int abi, int file, void* out), (abi, file, out), stat_node(*node, out))

BY_PATH(int, access, (const char* asked, int mode), (path, mode), cwd, true, access_node(node, mode))
BY_PATH(int, eaccess, (const char* asked, int mode), (path, mode), cwd, true, access_node(node, mode))
BY_PATH(int, euidaccess, (const char* asked, int mode), (path, mode), cwd, true, access_node(node, mode))
BY_PATH(int, faccessat, (int at, const char* asked, int mode, int how), (at, path, mode, how),
        at, follows(how), access_node(node, mode))
BY_PATH(ssize_t, getxattr, (const char* asked, const char* key, void* out, size_t n), (path, key, out, n),
        cwd, true, fail(ENODATA))
BY_PATH(ssize_t, lgetxattr, (const char* asked, const char* key, void* out, size_t n), (path, key, out, n),
        cwd, false, fail(ENODATA))
BY_PATH(ssize_t, listxattr, (const char* asked, char* out, size_t n), (path, out, n), cwd, true, 0)
BY_PATH(ssize_t, llistxattr, (const char* asked, char* out, size_t n), (path, out, n), cwd, false, 0)

BY_PATH(ssize_t, readlink, (const char* asked, char* out, size_t n), (path, out, n),
        cwd, false, readlink_node(node, out, n))
BY_PATH(ssize_t, readlinkat, (int at, const char* asked, char* out, size_t n), (at, path, out, n),
        at, false, readlink_node(node, out, n))
BY_PATH(ssize_t, __readlink_chk, (const char* asked, char* out, size_t n, size_t room), (path, out, n, room),
        cwd, false, readlink_node(node, out, std::min(n, room)))
BY_PATH(ssize_t, __readlinkat_chk, (int at, const char* asked, char* out, size_t n, size_t room),
        (at, path, out, n, room), at, false, readlink_node(node, out, std::min(n, room)))

BY_PATH(void*, opendir, (const char* asked), (path), cwd, true, Listing::open(node))
BY_PATH(int, scandir, (const char* asked, dirent*** list, Listing::Filter keep, Listing::Order order),
        (path, list, keep, order), cwd, true, Listing::scan(node, list, keep, order))
BY_PATH(int, scandir64, (const char* asked, dirent*** list, Listing::Filter keep, Listing::Order order),
        (path, list, keep, order), cwd, true, Listing::scan(node, list, keep, order))
BY_DESCRIPTOR(void*, fdopendir, (int file), (file), Listing::adopt(*node, file))
BY_STREAM(dirent*, readdir, (void* stream), (stream), listing->read())
BY_STREAM(dirent*, readdir64, (void* stream), (stream), listing->read())
BY_STREAM(int, readdir_r, (void* stream, dirent* entry, dirent** out), (stream, entry, out),
          listing->read_into(entry, out))
BY_STREAM(int, readdir64_r, (void* stream, dirent* entry, dirent** out), (stream, entry, out),
          listing->read_into(entry, out))
BY_STREAM(long, telldir, (void* stream), (stream), listing->tell())
BY_STREAM(void, seekdir, (void* stream, long position), (stream, position), listing->seek(position))
BY_STREAM(void, rewinddir, (void* stream), (stream), listing->seek(0))
BY_STREAM(int, dirfd, (void* stream), (stream), listing->descriptor())
BY_STREAM(int, closedir, (void* stream), (stream), listing->close())
// clang-format on

DEFINE(char*, canonicalize_file_name, (const char* asked)) {
    const auto pass = [](const char* path) { return next_canonicalize_file_name.call<char*>(path); };
    if (!in_view(cwd, asked)) return pass(asked);
    return call_in_view<char*>(cwd, asked, true, pass, [](const Node& node) { return realpath_node(node, nullptr); });
}

DEFINE(char*, realpath, (const char* asked, char* out)) {
    // Before glibc 2.36, dlsym finds the oldest realpath, which cannot allocate its result.
    if (out == nullptr) return interposed_canonicalize_file_name(asked);
    const auto pass = [out](const char* path) { return next_realpath.call<char*>(path, out); };
    if (!in_view(cwd, asked)) return pass(asked);
    return call_in_view<char*>(cwd, asked, true, pass, [out](const Node& node) { return realpath_node(node, out); });
}

DEFINE(char*, __realpath_chk, (const char* asked, char* out, size_t room)) {
    if (in_view(cwd, asked) && room >= PATH_MAX) return interposed_realpath(asked, out);
    return next___realpath_chk.call<char*>(asked, out, room);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace anyverbs::abi::paths
