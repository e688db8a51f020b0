// Lets a descriptor or the working folder stand for a node. The mark is in the file itself, so dup, close, fork and
// exec need not be watched.
#pragma once

#include "abi/paths/view.hpp"

namespace anyverbs::abi::paths {

bool mark(int descriptor, const Node& node);
// Null for a descriptor with no mark. AT_FDCWD is the working folder.
const Node* marked_node(int descriptor);

// As chdir.
int enter_node(const Node& folder);

}  // namespace anyverbs::abi::paths
