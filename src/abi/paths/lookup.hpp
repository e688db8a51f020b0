// Finds what a path or a descriptor names, as the kernel would if the view were mounted.
#pragma once

#include <array>
#include <climits>
#include <span>

#include "abi/paths/next.hpp"
#include "abi/paths/view.hpp"

namespace anyverbs::abi::paths {

using PathBuffer = std::array<char, PATH_MAX>;

// False if a path, relative to the folder `at`, cannot be ours. Until the process has opened or entered something of
// ours this only compares characters, so it is safe wherever a libc path call is.
bool may_be_in_view(int at, const char* path);

// All are null, with errno set, if the path leads nowhere.
struct Place {
    const Node* node = nullptr;
    const char* outside = nullptr;  // The path to give to the kernel.
    // Set too for a folder such as /sys/class, which has entries of ours. The machine may lack it.
    const char* shared = nullptr;
};

// `follow` concerns a link at the end. The NIC is made only if the path goes through something of ours.
Place look_up(int at, const char* path, bool follow, PathBuffer& storage);

// These make the NIC. If the settings are bad, there are no nodes.
std::span<const Node> all_nodes();
const Node* find_node(const char* path);

// The node of a real folder that has entries of ours. Null for a descriptor of anything else.
const Node* shared_folder_at(int descriptor);

}  // namespace anyverbs::abi::paths
