// The command's end of the abstract Unix sockets on which it talks to software NICs. They keep message boundaries.
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include <cstddef>
#include <optional>
#include <string>
#include <utility>

namespace anyverbs::cli {

struct OpenFile {
    explicit OpenFile(int opened = -1) noexcept : number(opened) {}
    OpenFile(OpenFile&& other) noexcept : number(std::exchange(other.number, -1)) {}
    OpenFile& operator=(OpenFile other) noexcept {
        std::swap(number, other.number);
        return *this;
    }
    ~OpenFile();
    explicit operator bool() const noexcept { return number >= 0; }

    int number;
};

// What the names of this user's sockets begin with.
std::string socket_prefix();
// It does not block, and closes on exec.
OpenFile open_socket();
// Each name follows the prefix. These leave the cause of a failure in errno.
bool connect_to(const OpenFile& socket, const std::string& name);
bool listen_at(const OpenFile& socket, const std::string& name);
// Empty if the peer is another user's. Its pid is zero if it is outside our PID namespace.
std::optional<ucred> own_peer(const OpenFile& socket);

// As recv(). `file` gets the one that came with the message, if any.
ssize_t receive_with_file(const OpenFile& socket, void* message, std::size_t length, OpenFile& file);

// For a caller that needs a descriptor for each of a thousand processes. Children inherit it.
void raise_file_limit();

}  // namespace anyverbs::cli
