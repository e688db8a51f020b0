#include "cli/sockets.hpp"

#include <sys/resource.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "cli/child.hpp"

namespace anyverbs::cli {
namespace {

bool with_address(int (*call)(int, const sockaddr*, socklen_t), const OpenFile& socket, const std::string& name) {
    sockaddr_un address{.sun_family = AF_UNIX};
    const std::size_t length = (socket_prefix() + name).copy(&address.sun_path[1], sizeof address.sun_path - 1);
    return call(socket.number, reinterpret_cast<sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + 1 + length) ==
           0;
}

}  // namespace

OpenFile::~OpenFile() {
    if (number >= 0) close(number);
}

std::string socket_prefix() { return "anyverbs/" + std::to_string(geteuid()) + "/"; }

OpenFile open_socket() {
    return OpenFile(static_cast<int>(
        checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "cannot create a socket")));
}

bool connect_to(const OpenFile& socket, const std::string& name) { return with_address(connect, socket, name); }

bool listen_at(const OpenFile& socket, const std::string& name) {
    return with_address(bind, socket, name) && listen(socket.number, SOMAXCONN) == 0;
}

std::optional<ucred> own_peer(const OpenFile& socket) {
    ucred peer{};
    socklen_t size = sizeof peer;
    const bool is_ours = getsockopt(socket.number, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
    return is_ours ? std::optional(peer) : std::nullopt;
}

ssize_t receive_with_file(const OpenFile& socket, void* message, std::size_t length, OpenFile& file) {
    iovec piece{message, length};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> space{};
    msghdr header{
        .msg_iov = &piece, .msg_iovlen = 1, .msg_control = space.data(), .msg_controllen = CMSG_LEN(sizeof(int))};
    const ssize_t received = recvmsg(socket.number, &header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    const cmsghdr* rights = received > 0 ? CMSG_FIRSTHDR(&header) : nullptr;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
        int number = -1;
        std::memcpy(&number, CMSG_DATA(rights), sizeof number);
        file = OpenFile(number);
    }
    return received;
}

void raise_file_limit() {
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace anyverbs::cli
