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

Listing* Listing::from(void* stream) {
    return stream != nullptr && *static_cast<const int*>(stream) == signature ? static_cast<Listing*>(stream) : nullptr;
}

int Listing::scan(const Node& folder, dirent*** list, Filter keep, Order order) {
    if (folder.type != Node::Type::folder) return fail(ENOTDIR);
    auto** entries = static_cast<dirent**>(std::calloc(all_nodes().size() + 2, sizeof(void*)));
    if (entries == nullptr) return -1;
    int count = 0;
    Listing listing(folder, -1);
    while (const dirent* entry = listing.read()) {
        if (keep != nullptr && keep(entry) == 0) continue;
        void* copy = std::malloc(sizeof *entry);
        if (copy == nullptr) {
            std::for_each_n(entries, count, std::free);
            std::free(static_cast<void*>(entries));
            return fail(ENOMEM);
        }
        entries[count++] = new (copy) dirent(*entry);
    }
    if (order != nullptr) {
        std::sort(entries, entries + count, [order](const dirent* a, const dirent* b) { return order(&a, &b) < 0; });
    }
    *list = entries;
    return count;
}

dirent* Listing::read() {
    if (position_ == 0 || position_ == 1) return fill(position_++ == 0 ? "." : "..", *folder_);
    const View view = all_nodes();
    while (static_cast<std::size_t>(position_ - 2) < view.size()) {
        const Node& node = view[position_++ - 2];
        if (const char* name = name_within(*folder_, node)) return fill(name, node);
    }
    return nullptr;
}

int Listing::read_into(dirent* entry, dirent** result) {
    const dirent* next = read();
    *result = next != nullptr ? static_cast<dirent*>(std::memcpy(entry, next, next->d_reclen)) : nullptr;
    return 0;
}

int Listing::close() {
    const int descriptor = descriptor_;
    std::free(this);
    return ::close(descriptor);
}

dirent* Listing::fill(const char* name, const Node& node) {
    const std::size_t bytes = std::strlen(name) + 1;
    entry_.d_ino = inode_of(node);
    entry_.d_off = position_;
    entry_.d_reclen = offsetof(dirent, d_name) + bytes;
    entry_.d_type = IFTODT(mode_of(node));
    std::memcpy(&entry_.d_name[0], name, bytes);
    return &entry_;
}

}  // namespace anyverbs::abi::paths
