// A netlink socket that we answer is a Unix socket that is connected to itself. Sending a request puts the reply in
// its queue, so reading, peeking and polling are the kernel's own, and no other process can write to it.
#pragma once

namespace anyverbs::abi::paths::netlink {

// For any other descriptor this is one load from memory, unless its number has been such a socket's.
bool is_ours(int socket);

}  // namespace anyverbs::abi::paths::netlink
