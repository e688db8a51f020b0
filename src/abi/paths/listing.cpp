#include "abi/paths/listing.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "abi/paths/files.hpp"
#include "abi/paths/lookup.hpp"

namespace anyverbs::abi::paths {
namespace {

static_assert(sizeof(dirent) == sizeof(dirent64));

// Null unless the node is directly in the folder.
const char* name_within(const Node& folder, const Node& node) {
    const std::size_t length = std::strlen(folder.path);
    const char* slash = std::strrchr(node.path, '/');
    const bool within = slash == node.path + length && std::strncmp(node.path, folder.path, length) == 0;
    return within ? slash + 1 : nullptr;
}

}  // namespace

Listing* Listing::open(const Node& folder) {
    const int descriptor = open_node(folder, O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) return nullptr;
    Listing* listing = adopt(folder, descriptor);
    if (listing == nullptr) ::close(descriptor);
    return listing;
}

Listing* Listing::adopt(const Node& folder, int descriptor) {
    if (folder.type != Node::Type::folder) return fail<Listing*>(ENOTDIR);
    void* memory = std::malloc(sizeof(Listing));
    return memory != nullptr ? new (memory) Listing(folder, descriptor) : nullptr;
}

void* Listing::merge(DIR* real) {
    const int error = errno;
    const Node* folder = real != nullptr ? shared_folder_at(dirfd(real)) : nullptr;
    Listing* listing = folder != nullptr ? adopt(*folder, dirfd(real)) : nullptr;
    errno = error;
    if (listing == nullptr) return real;
    listing->real_ = real;
    return listing;
}

Listing* Listing::from(void* stream) {
    return stream != nullptr && *static_cast<const int*>(stream) == signature ? static_cast<Listing*>(stream) : nullptr;
}

int Listing::scan_and_close(dirent*** list, Filter keep, Order order) {
    dirent** entries = nullptr;
    std::size_t count = 0;
    while (const dirent* entry = read()) {
        if (keep != nullptr && keep(entry) == 0) continue;
        void* longer = std::realloc(static_cast<void*>(entries), (count + 1) * sizeof(void*));
        if (longer != nullptr) entries = static_cast<dirent**>(longer);
        void* copy = longer != nullptr ? std::malloc(sizeof *entry) : nullptr;
        if (copy == nullptr) {
            std::for_each_n(entries, count, std::free);
            std::free(static_cast<void*>(entries));
            close();
            return fail(ENOMEM);
        }
        entries[count++] = new (copy) dirent(*entry);
    }
    close();
    if (order != nullptr) {
        std::sort(entries, entries + count, [order](const dirent* a, const dirent* b) { return order(&a, &b) < 0; });
    }
    *list = entries;
    return static_cast<int>(count);
}

dirent* Listing::read() {
    if (real_ == nullptr && position_ < 2) return fill(position_ == 0 ? "." : "..", *folder_);
    while (const dirent* entry = real_ != nullptr && next_node_ == 0 ? readdir(real_) : nullptr) {
        if (!is_in_view(&entry->d_name[0])) return fill(&entry->d_name[0], entry->d_ino, entry->d_type);
    }
    for (const auto nodes = all_nodes(); next_node_ < nodes.size();) {
        const Node& node = nodes[next_node_++];
        if (const char* name = name_within(*folder_, node)) return fill(name, node);
    }
    return nullptr;
}

int Listing::read_into(dirent* entry, dirent** result) {
    const dirent* next = read();
    *result = next != nullptr ? static_cast<dirent*>(std::memcpy(entry, next, next->d_reclen)) : nullptr;
    return 0;
}

void Listing::seek(long position) {
    if (real_ != nullptr) rewinddir(real_);
    position_ = 0;
    next_node_ = 0;
    while (position_ < position && read() != nullptr) {
    }
}

int Listing::close() {
    const int result = real_ != nullptr ? closedir(real_) : ::close(descriptor_);
    std::free(this);
    return result;
}

bool Listing::is_in_view(const char* name) const {
    return std::ranges::any_of(all_nodes(), [&](const Node& node) {
        const char* own = name_within(*folder_, node);
        return own != nullptr && std::strcmp(own, name) == 0;
    });
}

dirent* Listing::fill(const char* name, ino_t inode, unsigned char type) {
    const std::size_t bytes = std::strlen(name) + 1;
    entry_.d_ino = inode;
    entry_.d_off = ++position_;
    entry_.d_reclen = offsetof(dirent, d_name) + bytes;
    entry_.d_type = type;
    std::memcpy(&entry_.d_name[0], name, bytes);
    return &entry_;
}

dirent* Listing::fill(const char* name, const Node& node) { return fill(name, node.id, IFTODT(mode_of(node))); }

}  // namespace anyverbs::abi::paths
