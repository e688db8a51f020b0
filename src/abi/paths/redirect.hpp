// Translates between the paths that programs ask for and the tree that views.cmake writes.
#pragma once

#include <array>
#include <climits>

namespace anyverbs::abi::paths {

using PathBuffer = std::array<char, PATH_MAX>;

// Whether the path is one of ours. It only compares characters, so it is safe wherever a libc path call is.
bool in_view(const char* path);

// Where a path that is in view really leads. Returns null with errno set if it leads nowhere, or if `writes` and it is
// not a device node.
const char* redirect(const char* path, bool writes, PathBuffer& storage);

// realpath, for a path that is in view.
char* resolve(const char* path, char* result);

}  // namespace anyverbs::abi::paths
