#include "abi/paths/lookup.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "abi/paths/host.hpp"

namespace anyverbs::abi::paths {
namespace {

constexpr int max_links = 40;  // As in Linux.

// A mark is a time of modification: these seconds, and the node's index as nanoseconds.
constexpr time_t mark_seconds = 0x616e7976;
std::atomic<bool> any_marked{false};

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

bool is_ours(const char* absolute) {
    const char* rest = after(absolute, "/sys/");
    if (rest == nullptr) return is_within(absolute, "/dev/infiniband");
    return is_within(rest, "class/infiniband") || is_within(rest, "class/infiniband_verbs") ||
           is_within(rest, "bus/anyverbs") || after(rest, "devices/anyverbs.") != nullptr ||
           is_within(rest, "devices/pci" ANYVERBS_PCI_BUS) ||
           after(rest, "bus/pci/devices/" ANYVERBS_PCI_BUS ":") != nullptr;
}

const Node* find(View view, const char* path) {
    const auto found = std::ranges::lower_bound(
        view, path, [](const char* a, const char* b) { return std::strcmp(a, b) < 0; }, &Node::path);
    return found != view.end() && std::strcmp(found->path, path) == 0 ? &*found : nullptr;
}

// Resolves a path in place, one name at a time. The buffer starts with what is resolved and ends with what is left.
class Walk {
public:
    explicit Walk(PathBuffer& storage) : start_(storage.data()), end_(start_), rest_(&storage.back()) {
        *end_ = *rest_ = '\0';
    }

    [[nodiscard]] const char* resolved() const { return start_; }
    [[nodiscard]] bool is_at_last_name() const { return *rest_ == '\0'; }

    // Puts `text` before what is left. False if there is no room.
    bool prepend(const char* text) {
        const std::size_t length = std::strlen(text);
        // The two spare bytes take a slash and a terminator when a name moves to the front.
        if (length + 2 > static_cast<std::size_t>(rest_ - end_)) return false;
        rest_ -= length;
        std::copy_n(text, length, rest_);
        return true;
    }

    // False if no name is left.
    bool advance() {
        rest_ += std::strspn(rest_, "/");
        const char* name = rest_;
        const std::size_t length = std::strcspn(name, "/");
        rest_ += length;
        if (length > 2 || std::strspn(name, ".") < length) {
            *end_++ = '/';
            std::memmove(end_, name, length);
            end_ += length;
            *end_ = '\0';
        } else if (length == 2) {
            retreat();
        }
        return length != 0;
    }

    void retreat() {
        if (end_ != start_) end_ = std::strrchr(start_, '/');
        *end_ = '\0';
    }

    // Leaves what is left to the kernel.
    const char* give_up() {
        std::memmove(end_, rest_, std::strlen(rest_) + 1);
        return *start_ != '\0' ? start_ : "/";
    }

private:
    char* start_;
    char* end_;
    char* rest_;
};

Place nowhere(int error) {
    errno = error;
    return {};
}

}  // namespace

bool in_view(int at, const char* path) {
    if (path == nullptr) return false;
    return *path == '/' ? is_ours(path) || identity_file(path) != nullptr : marked_node(at) != nullptr;
}

Place look_up(int at, const char* path, bool follow, PathBuffer& storage) {
    if (const Node* file = identity_file(path)) return {.node = file};
    const View* view = anyverbs_locate_view();
    if (view == nullptr) return nowhere(ENOENT);
    Walk walk(storage);
    if (!walk.prepend(path)) return nowhere(ENAMETOOLONG);
    if (const Node* base = *path != '/' ? marked_node(at) : nullptr) {
        if (*path == '\0') return {.node = base};
        if (!walk.prepend("/") || !walk.prepend(base->path)) return nowhere(ENAMETOOLONG);
    }

    const Node* node = nullptr;
    for (int links = 0; walk.advance();) {
        // The view also holds the real folders that lead to it, such as /sys/class.
        node = find(*view, walk.resolved());
        if (node == nullptr) return is_ours(walk.resolved()) ? nowhere(ENOENT) : Place{.outside = walk.give_up()};
        if (node->type == Node::Type::link && (follow || !walk.is_at_last_name())) {
            if (++links > max_links) return nowhere(ELOOP);
            walk.retreat();
            if (!walk.prepend(node->text)) return nowhere(ENAMETOOLONG);
        } else if (node->type != Node::Type::folder && !walk.is_at_last_name()) {
            return nowhere(ENOTDIR);
        }
    }
    return is_ours(walk.resolved()) ? Place{.node = node} : Place{.outside = walk.give_up()};
}

bool mark(int descriptor, const Node& node) {
    if (identity_file(node.path) != nullptr) return true;
    // Relaxed: whatever hands the descriptor to another thread orders this too.
    any_marked.store(true, std::memory_order_relaxed);
    const timespec time{.tv_sec = mark_seconds, .tv_nsec = &node - all_nodes().data()};
    return futimens(descriptor, std::array{time, time}.data()) == 0;
}

const Node* marked_node(int descriptor) {
    if (descriptor < 0 || !any_marked.load(std::memory_order_relaxed)) return nullptr;
    struct stat status {};
    // The system call, because fstat comes back here.
    if (syscall(SYS_fstat, descriptor, &status) != 0) return nullptr;
    if (status.st_nlink != 0 || status.st_mtim.tv_sec != mark_seconds) return nullptr;
    const auto index = static_cast<std::size_t>(status.st_mtim.tv_nsec);
    return index < all_nodes().size() ? &all_nodes()[index] : nullptr;
}

}  // namespace anyverbs::abi::paths
