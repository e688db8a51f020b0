// What programs get in place of a DIR for a folder of the view.
#pragma once

#include <dirent.h>

#include "abi/paths/view.hpp"

namespace anyverbs::abi::paths {

class Listing {
public:
    // Both return null, with errno set, on failure. A listing owns its descriptor.
    static Listing* open(const Node& folder);
    static Listing* adopt(const Node& folder, int descriptor);
    // Null if the stream is libc's.
    static Listing* from(void* stream);

    using Filter = int (*)(const dirent*);
    using Order = int (*)(const dirent**, const dirent**);
    static int scan(const Node& folder, dirent*** list, Filter keep, Order order);

    // Null at the end.
    dirent* read();
    int read_into(dirent* entry, dirent** result);
    [[nodiscard]] long tell() const { return position_; }
    void seek(long position) { position_ = position; }
    [[nodiscard]] int descriptor() const { return descriptor_; }
    // Frees the listing too.
    int close();

private:
    // A DIR starts with its descriptor, which is never negative.
    static constexpr int signature = -0x616e79;

    Listing(const Node& folder, int descriptor) : descriptor_(descriptor), folder_(&folder) {}
    dirent* fill(const char* name, const Node& node);

    [[maybe_unused]] int signature_ = signature;
    int descriptor_;
    const Node* folder_;
    long position_ = 0;  // Counts "." and "..", then every node of the view.
    dirent entry_{};
};

}  // namespace anyverbs::abi::paths
