// The libc calls made here come back through interpose.cpp, which passes them on: the tree itself is not in view.
#include "abi/paths/redirect.hpp"

#include <sys/stat.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "abi/paths/locate.hpp"

namespace anyverbs::abi::paths {
namespace {

constexpr const char* device_folder = "/dev/infiniband";

// What follows `prefix` in `path`, or null. As in the kernel, a run of slashes counts as one.
const char* after(const char* path, const char* prefix) {
    for (; *prefix != '\0'; ++prefix) {
        if (*path++ != *prefix) return nullptr;
        while (*prefix == '/' && *path == '/') ++path;
    }
    return path;
}

bool is_within(const char* path, const char* folder) {
    const char* rest = after(path, folder);
    return rest != nullptr && (*rest == '\0' || *rest == '/');
}

std::nullptr_t fail(int error) {
    errno = error;
    return nullptr;
}

const char* place_in_tree(const char* path, PathBuffer& storage) {
    if (!anyverbs_locate_view(storage.data(), storage.size())) return fail(ENOENT);
    const std::size_t used = std::strlen(storage.data());
    const std::size_t needed = std::strlen(path) + 1;
    if (needed > storage.size() - used) return fail(ENAMETOOLONG);
    std::memcpy(storage.data() + used, path, needed);
    return storage.data();
}

bool is_regular_file(const char* path) {
    struct stat status {};
    return stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

// Turns <views>/<link>/<count>/rest into /rest. A path that has left the tree by a link stays as it is.
void remove_tree_prefix(char* resolved, PathBuffer& scratch) {
    if (place_in_tree("/..", scratch) == nullptr) return;
    char* link_folder = canonicalize_file_name(scratch.data());
    if (link_folder != nullptr && is_within(resolved, link_folder)) {
        const char* count = resolved + std::strlen(link_folder);
        const char* rest = *count != '\0' ? std::strchr(count + 1, '/') : nullptr;
        if (rest == nullptr) rest = "/";
        std::memmove(resolved, rest, std::strlen(rest) + 1);
    }
    std::free(link_folder);
}

}  // namespace

bool in_view(const char* path) {
    if (path == nullptr) return false;
    const char* rest = after(path, "/sys/");
    if (rest == nullptr) return is_within(path, device_folder);
    return is_within(rest, "class/infiniband") || is_within(rest, "class/infiniband_verbs") ||
           is_within(rest, "bus/anyverbs") || after(rest, "devices/anyverbs.") != nullptr;
}

const char* redirect(const char* path, bool writes, PathBuffer& storage) {
    const char* placed = place_in_tree(path, storage);
    if (placed == nullptr) return nullptr;
    // Programs check that a node is a character device that they may open. Only root could make one.
    if (is_within(path, device_folder) && is_regular_file(placed)) return "/dev/null";
    return writes ? fail(EACCES) : placed;
}

char* resolve(const char* path, char* result) {
    PathBuffer storage;
    if (place_in_tree(path, storage) == nullptr) return nullptr;
    char* resolved = realpath(storage.data(), result);
    if (resolved != nullptr) remove_tree_prefix(resolved, storage);
    return resolved;
}

}  // namespace anyverbs::abi::paths
