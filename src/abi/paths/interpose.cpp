// Stands in front of the libc functions that take a path, and of those that use what they return. Whatever is not in
// view goes on unchanged.
#include <fcntl.h>
#include <glob.h>
#include <sys/types.h>
#include <unistd.h>

#include <algorithm>

#include "abi/paths/files.hpp"
#include "abi/paths/listing.hpp"
#include "abi/paths/lookup.hpp"
#include "abi/paths/marks.hpp"
#include "abi/paths/next.hpp"

namespace anyverbs::abi::paths {
namespace {

// Out of line, to keep the buffer off the stack of every other call.
template <class Result, class Pass, class Serve>
[[gnu::noinline]] Result call_in_view(int at, const char* path, bool follow, Pass pass, Serve serve) {
    PathBuffer storage;
    const Place place = look_up(at, path, follow, storage);
    if (place.node != nullptr) return serve(*place.node);
    if (place.outside == nullptr) return fail<Result>(errno);
    const Result result = pass(place.outside);
    if (place.shared == nullptr || result != fail<Result>(errno) || errno != ENOENT) return result;
    const Node* stand_in = find_node(place.shared);
    return stand_in != nullptr ? serve(*stand_in) : fail<Result>(ENOENT);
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
        if (!may_be_in_view(at, asked)) return pass(asked);                                        \
        return call_in_view<Result>(at, asked, follow, pass, [=](const Node& node) -> Result {     \
            return node.type == Node::Type::device ? pass("/dev/null") : (served);                 \
        });                                                                                        \
    }

// For a function of the descriptor `file`.
#define BY_DESCRIPTOR(Result, name, parameters, passed, served)                    \
    DEFINE(Result, name, parameters) {                                             \
        const Node* node = file >= 0 ? marked_node(file) : nullptr;                \
        return node != nullptr ? (served) : next_##name.call<Result>(LIST passed); \
    }

#define BY_WORKING_FOLDER(Result, name, parameters, passed, served)                \
    DEFINE(Result, name, parameters) {                                             \
        const Node* node = marked_node(cwd);                                       \
        return node != nullptr ? (served) : next_##name.call<Result>(LIST passed); \
    }

// For a function that goes to an `offset` in `file`. Monitors keep a counter open, and read it again from the start.
#define AT_OFFSET(Result, name, parameters, passed, is_absolute) \
    DEFINE(Result, name, parameters) {                           \
        if (offset == 0 && (is_absolute)) refresh(file);         \
        return next_##name.call<Result>(LIST passed);            \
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
BY_PATH(int, chdir, (const char* asked), (path), cwd, true, enter_node(node))
BY_DESCRIPTOR(int, fchdir, (int file), (file), enter_node(*node))
BY_WORKING_FOLDER(char*, getcwd, (char* out, size_t n), (out, n), getcwd_node(*node, out, n))
BY_WORKING_FOLDER(char*, __getcwd_chk, (char* out, size_t n, size_t room), (out, n, room),
                  getcwd_node(*node, out, std::min(n, room)))
BY_WORKING_FOLDER(char*, get_current_dir_name, (), (), realpath_node(*node, nullptr))

AT_OFFSET(off_t, lseek, (int file, off_t offset, int whence), (file, offset, whence), whence == SEEK_SET)
AT_OFFSET(off_t, lseek64, (int file, off_t offset, int whence), (file, offset, whence), whence == SEEK_SET)
AT_OFFSET(ssize_t, pread, (int file, void* out, size_t n, off_t offset), (file, out, n, offset), true)
AT_OFFSET(ssize_t, pread64, (int file, void* out, size_t n, off_t offset), (file, out, n, offset), true)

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

DEFINE(void*, opendir, (const char* asked)) {
    const auto pass = [](const char* path) { return Listing::merge(next_opendir.call<DIR*>(path)); };
    if (!may_be_in_view(cwd, asked)) return pass(asked);
    return call_in_view<void*>(cwd, asked, true, pass, Listing::open);
}

DEFINE(void*, fdopendir, (int file)) {
    const Node* node = file >= 0 ? marked_node(file) : nullptr;
    return node != nullptr ? Listing::adopt(*node, file) : Listing::merge(next_fdopendir.call<DIR*>(file));
}

// The rest open folders inside libc, where we would not see it.
DEFINE(int, scandirat, (int at, const char* asked, dirent*** list, Listing::Filter keep, Listing::Order order)) {
    const int file = interposed_openat(at, asked, O_RDONLY | O_DIRECTORY | O_NONBLOCK | O_CLOEXEC, 0);
    if (file < 0) return -1;
    void* stream = interposed_fdopendir(file);
    if (Listing* listing = Listing::from(stream)) return listing->scan_and_close(list, keep, order);
    stream != nullptr ? interposed_closedir(stream) : close(file);
    const auto pass = [=](const char* path) { return next_scandirat.call<int>(at, path, list, keep, order); };
    if (!may_be_in_view(at, asked)) return pass(asked);
    return call_in_view<int>(at, asked, true, pass, [](const Node& /*node*/) { return fail(ENOMEM); });
}

DEFINE(int, scandirat64, (int at, const char* asked, dirent*** list, Listing::Filter keep, Listing::Order order)) {
    return interposed_scandirat(at, asked, list, keep, order);
}

DEFINE(int, scandir, (const char* asked, dirent*** list, Listing::Filter keep, Listing::Order order)) {
    return interposed_scandirat(cwd, asked, list, keep, order);
}

DEFINE(int, scandir64, (const char* asked, dirent*** list, Listing::Filter keep, Listing::Order order)) {
    return interposed_scandirat(cwd, asked, list, keep, order);
}

DEFINE(int, glob, (const char* pattern, int flags, void* on_error, glob_t* out)) {
    if (out == nullptr || (flags & GLOB_ALTDIRFUNC) != 0 || !may_be_in_view(cwd, pattern))
        return next_glob.call<int>(pattern, flags, on_error, out);
    out->gl_opendir = interposed_opendir;
    out->gl_readdir = interposed_readdir;
    out->gl_closedir = [](void* stream) { interposed_closedir(stream); };
    out->gl_stat = [](const char* path, struct stat* status) { return interposed_stat(path, status); };
    out->gl_lstat = [](const char* path, struct stat* status) { return interposed_lstat(path, status); };
    const int result = next_glob.call<int>(pattern, flags | GLOB_ALTDIRFUNC, on_error, out);
    out->gl_flags &= ~GLOB_ALTDIRFUNC;
    return result;
}

DEFINE(int, glob64, (const char* pattern, int flags, void* on_error, glob_t* out)) {
    return interposed_glob(pattern, flags, on_error, out);
}

DEFINE(char*, canonicalize_file_name, (const char* asked)) {
    const auto pass = [](const char* path) { return next_canonicalize_file_name.call<char*>(path); };
    if (!may_be_in_view(cwd, asked)) return pass(asked);
    return call_in_view<char*>(cwd, asked, true, pass, [](const Node& node) { return realpath_node(node, nullptr); });
}

DEFINE(char*, realpath, (const char* asked, char* out)) {
    // Before glibc 2.36, dlsym finds the oldest realpath, which cannot allocate its result.
    if (out == nullptr) return interposed_canonicalize_file_name(asked);
    const auto pass = [out](const char* path) { return next_realpath.call<char*>(path, out); };
    if (!may_be_in_view(cwd, asked)) return pass(asked);
    return call_in_view<char*>(cwd, asked, true, pass, [out](const Node& node) { return realpath_node(node, out); });
}

DEFINE(char*, __realpath_chk, (const char* asked, char* out, size_t room)) {
    if (may_be_in_view(cwd, asked) && room >= PATH_MAX) return interposed_realpath(asked, out);
    return next___realpath_chk.call<char*>(asked, out, room);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace anyverbs::abi::paths
