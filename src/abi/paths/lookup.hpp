// Finds what a path or a descriptor names, as the kernel would if the view were mounted.
#pragma once

#include <array>
#include <climits>

#include "abi/paths/next.hpp"
#include "abi/paths/view.hpp"

namespace anyverbs::abi::paths {

using PathBuffer = std::array<char, PATH_MAX>;

// Whether a path, relative to the folder `at`, is ours. Until the process opens something of ours this only compares
// characters, so it is safe wherever a libc path call is.
bool in_view(int at, const char* path);

// Both are null, with errno set, if the path leads nowhere.
struct Place {
    const Node* node = nullptr;
    const char* outside = nullptr;  // Where a link or ".." has led out of the view.
};

// For a path that is in view. `follow` concerns a link at its end.
Place look_up(int at, const char* path, bool follow, PathBuffer& storage);

// The whole view, once a node has been found.
inline View all_nodes() { return *anyverbs_locate_view(); }

// Marks a memfd as standing for a node. The mark is in the file, so dup and close need not be watched.
bool mark(int descriptor, const Node& node);
// Null for a descriptor with no mark.
const Node* marked_node(int descriptor);

}  // namespace anyverbs::abi::paths
