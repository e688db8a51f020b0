#include "abi/paths/files.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "abi/paths/marks.hpp"
#include "abi/paths/next.hpp"

namespace anyverbs::abi::paths {
namespace {

constexpr unsigned device_minor = 0xfffff;  // With major 0: the last that Linux would give to a file system.
constexpr unsigned block_bytes = 4096;

// Relaxed: whatever hands the descriptor to another thread orders this too.
std::atomic<bool> any_changing_file{false};

bool is_in_sysfs(const Node& node) { return std::string_view(node.path).starts_with("/sys/"); }

// Linux does not read a file of /sys to tell its size.
std::size_t size_of(const Node& node) {
    return node.read != nullptr && is_in_sysfs(node) ? block_bytes : node.content().value_or("").size();
}

template <class Result>
Result close_and_fail(int descriptor) {
    const int error = errno;
    close(descriptor);
    return fail<Result>(error);
}

}  // namespace

mode_t mode_of(const Node& node) {
    switch (node.type) {
        case Node::Type::folder: return S_IFDIR | 0555;
        case Node::Type::file: return S_IFREG | 0444;
        case Node::Type::link: return S_IFLNK | 0777;
        case Node::Type::device: break;
    }
    return S_IFCHR | 0666;
}

// A folder's descriptor is an empty memfd: it means something only to the calls that we stand in front of.
int open_node(const Node& node, int flags) {
    if ((flags & (O_ACCMODE | O_CREAT | O_TRUNC)) != O_RDONLY) return fail(EACCES);
    if ((flags & O_DIRECTORY) != 0 && node.type != Node::Type::folder) return fail(ENOTDIR);
    if ((flags & O_PATH) == 0 && node.type == Node::Type::link) return fail(ELOOP);
    const bool closes_on_exec = (flags & O_CLOEXEC) != 0;
    const Content content = node.content();
    // Reading an epoll descriptor fails with EINVAL.
    if (!content) return epoll_create1(closes_on_exec ? EPOLL_CLOEXEC : 0);
    const int file = memfd_create("anyverbs-view", MFD_ALLOW_SEALING | (closes_on_exec ? MFD_CLOEXEC : 0));
    if (file < 0) return -1;
    if (node.read != nullptr && is_in_sysfs(node)) any_changing_file.store(true, std::memory_order_relaxed);
    const bool ready = pwrite(file, content->data(), content->size(), 0) >= 0 && mark(file, node) &&
                       fcntl(file, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK) == 0;
    return ready ? file : close_and_fail<int>(file);
}

void refresh(int descriptor) {
    const Node* node = any_changing_file.load(std::memory_order_relaxed) ? marked_node(descriptor) : nullptr;
    if (node == nullptr || node->read == nullptr || descriptor < 0) return;
    const int fresh = open_node(*node, O_CLOEXEC);
    if (fresh < 0) return;
    // pread must leave the position as it is.
    syscall(SYS_lseek, fresh, syscall(SYS_lseek, descriptor, 0L, SEEK_CUR), SEEK_SET);
    dup3(fresh, descriptor, (fcntl(descriptor, F_GETFD) & FD_CLOEXEC) != 0 ? O_CLOEXEC : 0);
    close(fresh);
}

void* fopen_node(const Node& node, const char* mode) {
    if (std::strpbrk(mode, "wa+") != nullptr) return fail<void*>(EACCES);
    const int file = open_node(node, std::strchr(mode, 'e') != nullptr ? O_CLOEXEC : 0);
    if (file < 0) return nullptr;
    void* stream = fdopen(file, "r");
    return stream != nullptr ? stream : close_and_fail<void*>(file);
}

// On our 64-bit machines, every form of stat fills the same struct.
int stat_node(const Node& node, void* out) {
    struct stat status {};
    status.st_dev = makedev(0, device_minor);
    status.st_ino = node.id;
    status.st_mode = mode_of(node);
    status.st_nlink = 1;
    status.st_size = static_cast<off_t>(size_of(node));
    status.st_blksize = block_bytes;
    std::memcpy(out, &status, sizeof status);
    return 0;
}

int statx_node(const Node& node, void* out) {
    *static_cast<struct statx*>(out) = {.stx_mask = STATX_BASIC_STATS,
                                        .stx_blksize = block_bytes,
                                        .stx_nlink = 1,
                                        .stx_mode = static_cast<std::uint16_t>(mode_of(node)),
                                        .stx_ino = node.id,
                                        .stx_size = size_of(node),
                                        .stx_dev_minor = device_minor};
    return 0;
}

int access_node(const Node& node, int mode) { return (mode & ~(mode_of(node) & S_IRWXO)) == 0 ? 0 : fail(EACCES); }

ssize_t readlink_node(const Node& node, char* out, std::size_t room) {
    if (node.type != Node::Type::link) return fail(EINVAL);
    return std::copy_n(node.text.data(), std::min(room, node.text.size()), out) - out;
}

char* realpath_node(const Node& node, char* out) {
    return out != nullptr ? static_cast<char*>(std::memcpy(out, node.path, std::strlen(node.path) + 1))
                          : strdup(node.path);
}

char* getcwd_node(const Node& node, char* out, std::size_t room) {
    const std::size_t bytes = std::strlen(node.path) + 1;
    if (room == 0 && out != nullptr) return fail<char*>(EINVAL);
    if (room != 0 && room < bytes) return fail<char*>(ERANGE);
    if (out == nullptr) out = static_cast<char*>(std::malloc(std::max(room, bytes)));
    return out != nullptr ? realpath_node(node, out) : nullptr;
}

}  // namespace anyverbs::abi::paths
