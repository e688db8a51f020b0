// What libc's calls do with a node of the view. Each returns what its namesake would, and sets errno as it would.
#pragma once

#include <sys/types.h>

#include <cstddef>

#include "abi/paths/view.hpp"

namespace anyverbs::abi::paths {

int open_node(const Node& node, int flags);
void* fopen_node(const Node& node, const char* mode);
int stat_node(const Node& node, void* out);
int statx_node(const Node& node, void* out);
int access_node(const Node& node, int mode);
ssize_t readlink_node(const Node& node, char* out, std::size_t room);
// Both allocate if `out` is null.
char* realpath_node(const Node& node, char* out);
char* getcwd_node(const Node& node, char* out, std::size_t room);

// For a read from the start. If the descriptor is of a file that changes, such as a counter, it gets the present
// content.
void refresh(int descriptor);

mode_t mode_of(const Node& node);

}  // namespace anyverbs::abi::paths
