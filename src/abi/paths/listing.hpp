// What programs get in place of a DIR for a folder that has entries of the view.
#pragma once

#include <dirent.h>

#include <cstddef>

#include "abi/paths/view.hpp"

namespace anyverbs::abi::paths {

class Listing {
public:
    // Both return null, with errno set, on failure. A listing owns its descriptor.
    static Listing* open(const Node& folder);
    static Listing* adopt(const Node& folder, int descriptor);
    // Takes what libc has opened, which may be null. Gives it back, unless the view adds to that folder.
    static void* merge(DIR* real);
    // Null if the stream is libc's.
    static Listing* from(void* stream);

    // Null at the end.
    dirent* read();
    int read_into(dirent* entry, dirent** result);
    [[nodiscard]] long tell() const { return position_; }
    void seek(long position);
    [[nodiscard]] int descriptor() const { return descriptor_; }
    // Frees the listing too.
    int close();

    using Filter = int (*)(const dirent*);
    using Order = int (*)(const dirent**, const dirent**);
    // As scandir.
    int scan_and_close(dirent*** list, Filter keep, Order order);

private:
    // A DIR starts with its descriptor, which is never negative.
    static constexpr int signature = -0x616e79;

    Listing(const Node& folder, int descriptor) : descriptor_(descriptor), folder_(&folder) {}
    [[nodiscard]] bool is_in_view(const char* name) const;
    dirent* fill(const char* name, ino_t inode, unsigned char type);
    dirent* fill(const char* name, const Node& node);

    [[maybe_unused]] int signature_ = signature;
    int descriptor_;
    const Node* folder_;
    DIR* real_ = nullptr;        // Its entries come first, but for those that the view hides.
    long position_ = 0;          // How many entries have been read.
    std::size_t next_node_ = 0;  // Among all of the view.
    dirent entry_{};
};

}  // namespace anyverbs::abi::paths
