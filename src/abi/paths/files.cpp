#include "abi/paths/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "abi/paths/host.hpp"
#include "abi/paths/lookup.hpp"

namespace anyverbs::abi::paths {
namespace {

constexpr unsigned device_minor = 0xfffff;  // With major 0: the last that Linux would give to a file system.
constexpr unsigned block_bytes = 4096;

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

ino_t inode_of(const Node& node) { return digest_of(node.path); }

// A folder's descriptor is an empty memfd: it means something only to the calls that we stand in front of.
int open_node(const Node& node, int flags) {
    if ((flags & (O_ACCMODE | O_CREAT | O_TRUNC)) != O_RDONLY) return fail(EACCES);
    if ((flags & O_DIRECTORY) != 0 && node.type != Node::Type::folder) return fail(ENOTDIR);
    if ((flags & O_PATH) == 0 && node.type == Node::Type::link) return fail(ELOOP);
    const int file = memfd_create("anyverbs-view", MFD_ALLOW_SEALING | ((flags & O_CLOEXEC) != 0 ? MFD_CLOEXEC : 0));
    if (file < 0) return -1;
    const char* content = node.content();
    const bool ready = pwrite(file, content, std::strlen(content), 0) >= 0 && mark(file, node) &&
                       fcntl(file, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK) == 0;
    return ready ? file : close_and_fail<int>(file);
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
    status.st_ino = inode_of(node);
    status.st_mode = mode_of(node);
    status.st_nlink = 1;
    status.st_size = static_cast<off_t>(std::strlen(node.content()));
    status.st_blksize = block_bytes;
    std::memcpy(out, &status, sizeof status);
    return 0;
}

int statx_node(const Node& node, void* out) {
    *static_cast<struct statx*>(out) = {.stx_mask = STATX_BASIC_STATS,
                                        .stx_blksize = block_bytes,
                                        .stx_nlink = 1,
                                        .stx_mode = static_cast<std::uint16_t>(mode_of(node)),
                                        .stx_ino = inode_of(node),
                                        .stx_size = std::strlen(node.content()),
                                        .stx_dev_minor = device_minor};
    return 0;
}

int access_node(const Node& node, int mode) { return (mode & ~(mode_of(node) & S_IRWXO)) == 0 ? 0 : fail(EACCES); }

ssize_t readlink_node(const Node& node, char* out, std::size_t room) {
    if (node.type != Node::Type::link) return fail(EINVAL);
    return std::copy_n(node.text, std::min(room, std::strlen(node.text)), out) - out;
}

char* realpath_node(const Node& node, char* out) {
    return out != nullptr ? static_cast<char*>(std::memcpy(out, node.path, std::strlen(node.path) + 1))
                          : strdup(node.path);
}

}  // namespace anyverbs::abi::paths
