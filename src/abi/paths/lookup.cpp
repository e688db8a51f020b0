#include "abi/paths/lookup.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <initializer_list>

#include "abi/paths/host.hpp"
#include "abi/paths/marks.hpp"

namespace anyverbs::abi::paths {
namespace {

constexpr int max_links = 40;  // As in Linux.

using Names = std::initializer_list<std::string_view>;

bool is_among(std::string_view text, Names names) { return std::ranges::find(names, text) != names.end(); }

bool begins_with_any(std::string_view text, Names prefixes) {
    return std::ranges::any_of(prefixes, [text](std::string_view prefix) { return text.starts_with(prefix); });
}

bool is_within_any(std::string_view path, Names folders) {
    return std::ranges::any_of(folders, [path](std::string_view folder) {
        return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
    });
}

// The next three take a path that is resolved. They know the outline of the view without making the NIC.
bool is_ours(std::string_view path) {
    return is_within_any(
               path, {"/dev/infiniband", "/sys/class/infiniband", "/sys/class/infiniband_verbs", "/sys/bus/anyverbs",
                      "/sys/devices/anyverbs", "/sys/module/nvidia_peermem", "/proc/kallsyms"}) ||
           begins_with_any(path,
                           {"/sys/devices/pci" ANYVERBS_PCI_DOMAIN ":", "/sys/class/pci_bus/" ANYVERBS_PCI_DOMAIN ":",
                            "/sys/bus/pci/devices/" ANYVERBS_PCI_DOMAIN ":"}) ||
           (own_host() && is_within_any(path, {"/sys/class/net"}));
}

bool is_shared(std::string_view path) {
    return is_among(path, {"/dev", "/sys", "/sys/bus", "/sys/bus/pci", "/sys/bus/pci/devices", "/sys/class",
                           "/sys/class/pci_bus", "/sys/devices", "/sys/module"});
}

bool is_above_own_file(std::string_view path) {
    return path == "/proc" ||
           std::ranges::any_of(identity_files(), [path](const Node& file) { return is_within_any(file.path, {path}); });
}

// Every way from a real folder into the view has such a name in it.
bool is_telling(std::string_view name) {
    return begins_with_any(name, {"infiniband", "anyverbs", "pci", ANYVERBS_PCI_DOMAIN ":"}) ||
           is_among(name, {"sys", "bus", "class", "devices", "kallsyms"}) ||
           (own_host() && is_among(name, {"net", "hostname", "machine-id", "boot_id"}));
}

// Moves `path` past it. Empty at the end.
std::string_view take_name(const char*& path) {
    const char* name = path + std::strspn(path, "/");
    path = name + std::strcspn(name, "/");
    return {name, path};
}

const Node* find_in(std::span<const Node> nodes, const char* path) {
    const auto found = std::ranges::lower_bound(
        nodes, path, [](const char* a, const char* b) { return std::strcmp(a, b) < 0; }, &Node::path);
    return found != nodes.end() && std::strcmp(found->path, path) == 0 ? &*found : nullptr;
}

// By system calls, because libc's functions come back here.
bool read_real_path(int at, std::span<char> out) {
    const int error = errno;
    long length = 0;
    if (at == AT_FDCWD) {
        length = syscall(SYS_getcwd, out.data(), out.size()) - 1;
    } else {
        std::array<char, sizeof "/proc/self/fd/-2147483648"> link{"/proc/self/fd/"};
        std::to_chars(link.data() + std::strlen(link.data()), &link.back(), at);
        length = syscall(SYS_readlinkat, AT_FDCWD, link.data(), out.data(), out.size());
    }
    errno = error;
    if (length <= 0 || length >= std::ssize(out)) return false;
    out[length] = '\0';
    return out.front() == '/';
}

// Resolves a path in place, one name at a time. The buffer starts with what is resolved and ends with what is left.
class Walk {
public:
    explicit Walk(PathBuffer& storage) : start_(storage.data()), end_(start_), rest_(&storage.back()) {
        *end_ = *rest_ = '\0';
    }

    [[nodiscard]] const char* resolved() const { return start_; }
    [[nodiscard]] bool is_at_last_name() const { return *rest_ == '\0'; }
    // The last step was a name, and not "." or "..".
    [[nodiscard]] bool has_descended() const { return has_descended_; }

    // Before anything else is resolved. False if the kernel does not tell where the folder is, or there is no room.
    bool start_at_real_folder(int at) {
        if (!read_real_path(at, {start_, rest_ - 1})) return false;
        end_ = start_ + (start_[1] != '\0' ? std::strlen(start_) : 0);
        *end_ = '\0';
        return true;
    }

    // Puts `text` before what is left. False if there is no room.
    bool prepend(std::string_view text) {
        const std::size_t length = text.size();
        // The two spare bytes take a slash and a terminator when a name moves to the front.
        if (length + 2 > static_cast<std::size_t>(rest_ - end_)) return false;
        rest_ -= length;
        std::ranges::copy(text, rest_);
        return true;
    }

    // False if no name is left.
    bool advance() {
        rest_ += std::strspn(rest_, "/");
        const char* name = rest_;
        const std::size_t length = std::strcspn(name, "/");
        rest_ += length;
        has_descended_ = length > 2 || std::strspn(name, ".") < length;
        if (has_descended_) {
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
    bool has_descended_ = false;
};

Place nowhere(int error) {
    errno = error;
    return {};
}

// `asked` is null once the walk has been inside the view, where the kernel could not follow.
Place leave(Walk& walk, const char* asked) {
    const bool ends_here = is_shared(walk.resolved());
    const char* whole = ends_here ? walk.resolved() : walk.give_up();
    return {.outside = asked != nullptr ? asked : whole, .shared = ends_here ? whole : nullptr};
}

Place resolve(Walk& walk, const char* asked, bool follow) {
    const Node* node = nullptr;
    for (int links = 0; walk.advance();) {
        node = find_in(identity_files(), walk.resolved());
        if (node == nullptr && !is_ours(walk.resolved())) {
            // Any other name may be a real link, which only the kernel can follow.
            if (walk.has_descended() && !is_shared(walk.resolved()) && !is_above_own_file(walk.resolved())) break;
            continue;
        }
        asked = nullptr;
        if (node == nullptr) node = find_node(walk.resolved());
        if (node == nullptr) return nowhere(ENOENT);
        if (node->type == Node::Type::link && (follow || !walk.is_at_last_name())) {
            if (++links > max_links) return nowhere(ELOOP);
            walk.retreat();
            if (!walk.prepend(node->text)) return nowhere(ENAMETOOLONG);
        } else if (node->type != Node::Type::folder && !walk.is_at_last_name()) {
            return nowhere(ENOTDIR);
        }
    }
    return node != nullptr ? Place{.node = node} : leave(walk, asked);
}

}  // namespace

bool may_be_in_view(int at, const char* path) {
    if (path == nullptr) return false;
    if (*path != '/' && marked_node(at) != nullptr) return *path != '\0' || at != AT_FDCWD;
    if (const char* rest = path; *path == '/' && !is_among(take_name(rest), {"sys", "dev", "etc", "proc"}))
        return false;
    while (*path != '\0') {
        if (is_telling(take_name(path))) return true;
    }
    return false;
}

Place look_up(int at, const char* path, bool follow, PathBuffer& storage) {
    Walk walk(storage);
    if (const Node* base = *path != '/' ? marked_node(at) : nullptr) {
        if (*path == '\0') return {.node = base};
        if (!walk.prepend(path) || !walk.prepend("/") || !walk.prepend(base->path)) return nowhere(ENAMETOOLONG);
        return resolve(walk, nullptr, follow);
    }
    if (!walk.prepend(path) || (*path != '/' && !walk.start_at_real_folder(at))) return {.outside = path};
    return resolve(walk, path, follow);
}

std::span<const Node> all_nodes() {
    const View* view = anyverbs_locate_view();
    return view != nullptr ? view->nodes : std::span<const Node>();
}

const Node* find_node(const char* path) { return find_in(all_nodes(), path); }

const Node* shared_folder_at(int descriptor) {
    std::array<char, 32> path{};
    return read_real_path(descriptor, path) && is_shared(path.data()) ? find_node(path.data()) : nullptr;
}

}  // namespace anyverbs::abi::paths
