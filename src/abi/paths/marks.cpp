#include "abi/paths/marks.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include "abi/paths/host.hpp"
#include "abi/paths/lookup.hpp"

namespace anyverbs::abi::paths {
namespace {

// A mark is a time of modification: one of the 256 seconds that follow these, and nanoseconds, from the node's id.
constexpr time_t first_second = 0x616e7900;

// Until one is set, no call has to ask the kernel. They are never cleared, since a child of vfork shares them.
// Relaxed: whatever hands a descriptor to another thread orders these too.
std::atomic<bool> any_descriptor{false};
std::atomic<bool> any_working_folder{false};

timespec mark_of(const Node& node) {
    return {.tv_sec = first_second + static_cast<time_t>(node.id >> 56),
            .tv_nsec = static_cast<long>(node.id % 1'000'000'000)};
}

bool is_mark_of(const timespec& time, const Node& node) {
    return time.tv_sec == mark_of(node).tv_sec && time.tv_nsec == mark_of(node).tv_nsec;
}

std::optional<timespec> read_mark(int descriptor) {
    struct stat status {};
    const int error = errno;
    // The system call, because fstatat comes back here.
    const bool is_known = syscall(SYS_newfstatat, descriptor, "", &status, AT_EMPTY_PATH) == 0;
    errno = error;
    // On some file systems, a folder that has been removed keeps its count of links.
    const bool may_be_ours = is_known && (status.st_nlink == 0 || S_ISDIR(status.st_mode));
    return may_be_ours && (status.st_mtim.tv_sec & ~0xff) == first_second ? std::optional(status.st_mtim)
                                                                          : std::nullopt;
}

[[gnu::constructor]] void notice_inherited_folder() {
    if (read_mark(AT_FDCWD)) any_working_folder.store(true, std::memory_order_relaxed);
}

// Makes a folder, opens it, and removes it. It lies so deep in others, also removed, that a call which we do not see
// cannot climb by ".." to a real file.
int open_removed_folder(const char* place, std::ptrdiff_t depth) {
    std::array<char, 256> path{};
    const int length = std::snprintf(path.data(), path.size(), "%s/anyverbs-XXXXXX", place);
    if (length < 0 || length + 2 * depth >= std::ssize(path) || mkdtemp(path.data()) == nullptr) return -1;
    char* const top = path.data() + length;
    char* end = top;
    bool is_made = true;
    while (is_made && depth-- > 0) {
        end = std::ranges::copy(std::string_view("/d"), end).out;
        is_made = mkdir(path.data(), S_IRWXU) == 0;
    }
    const int folder = is_made ? open(path.data(), O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    for (; end >= top; end -= 2) {
        *end = '\0';
        rmdir(path.data());
    }
    return folder;
}

}  // namespace

bool mark(int descriptor, const Node& node) {
    any_descriptor.store(true, std::memory_order_relaxed);
    return futimens(descriptor, std::array{mark_of(node), mark_of(node)}.data()) == 0;
}

const Node* marked_node(int descriptor) {
    if (descriptor < 0 && descriptor != AT_FDCWD) return nullptr;
    if (!(descriptor == AT_FDCWD ? any_working_folder : any_descriptor).load(std::memory_order_relaxed)) return nullptr;
    const std::optional<timespec> time = read_mark(descriptor);
    if (!time) return nullptr;
    const auto search = [&](std::span<const Node> nodes) {
        const auto found = std::ranges::find_if(nodes, [&](const Node& node) { return is_mark_of(*time, node); });
        return found != nodes.end() ? &*found : nullptr;
    };
    const Node* identity = search(identity_files());
    return identity != nullptr ? identity : search(all_nodes());
}

// The kernel needs a real folder. One that has been removed leaves nothing behind, and children inherit it.
int enter_node(const Node& folder) {
    if (folder.type != Node::Type::folder) return fail(ENOTDIR);
    any_working_folder.store(true, std::memory_order_relaxed);
    for (const char* place : std::array<const char*, 3>{"/dev/shm", "/tmp", std::getenv("TMPDIR")}) {
        if (place == nullptr) continue;
        const int stand_in = open_removed_folder(place, std::ranges::count(std::string_view(folder.path), '/'));
        if (stand_in < 0) continue;
        // Not every file system keeps nanoseconds. The system call, because fchdir comes back here.
        const bool is_entered =
            mark(stand_in, folder) && marked_node(stand_in) == &folder && syscall(SYS_fchdir, stand_in) == 0;
        close(stand_in);
        if (is_entered) return 0;
    }
    return fail(EOPNOTSUPP);
}

}  // namespace anyverbs::abi::paths
