#include "abi/paths/netlink/sockets.hpp"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>

#include "abi/paths/host.hpp"
#include "abi/paths/netlink/messages.hpp"
#include "abi/paths/next.hpp"

namespace anyverbs::abi::paths::netlink {
namespace {

// The socket's abstract address, which holds all that we know of it.
struct Name {
    sa_family_t family = AF_UNIX;
    std::array<char, 18> prefix{"\0anyverbs-netlink"};
    int protocol = 0;
    std::uint32_t port = 0;
};
static_assert(std::has_unique_object_representations_v<Name>);

// Whether a descriptor may be ours. The last stands for all higher numbers too.
// Relaxed: whatever hands the descriptor to another thread orders this too.
std::array<std::atomic<bool>, 16384> suspects;

std::atomic<bool>& suspicion_of(int socket) {
    return suspects[std::min<std::size_t>(static_cast<unsigned>(socket), suspects.size() - 1)];
}

// This file makes its own calls with syscall(), because libc's functions come back here.
std::optional<Name> name_of(int socket) {
    std::atomic<bool>& suspicion = suspicion_of(socket);
    if (!suspicion.load(std::memory_order_relaxed)) [[likely]]
        return std::nullopt;
    Name name{.family = AF_UNSPEC};
    socklen_t length = sizeof name;
    const int error = errno;
    syscall(SYS_getsockname, socket, &name, &length);
    errno = error;
    if (name.family == AF_UNIX && length == sizeof name && name.prefix == Name{}.prefix) return name;
    if (&suspicion != &suspects.back()) suspicion.store(false, std::memory_order_relaxed);
    return std::nullopt;
}

int open_socket(int flags, int protocol) {
    const auto made = static_cast<int>(syscall(SYS_socket, AF_UNIX, SOCK_DGRAM | flags, 0));
    if (made < 0) return -1;
    struct stat status {};
    syscall(SYS_fstat, made, &status);
    const Name name{.protocol = protocol, .port = static_cast<std::uint32_t>(status.st_ino)};
    if (syscall(SYS_bind, made, &name, sizeof name) != 0 || syscall(SYS_connect, made, &name, sizeof name) != 0) {
        const int error = errno;
        close(made);
        return fail(error);
    }
    suspicion_of(made).store(true, std::memory_order_relaxed);
    return made;
}

bool deliver(int socket, const Reply& reply) {
    const Bytes bytes = reply.bytes();
    return bytes.empty() || syscall(SYS_sendto, socket, bytes.data(), bytes.size(), MSG_DONTWAIT, nullptr, 0) >= 0;
}

// False if the socket's queue is full.
bool answer(int socket, const Name& name, const Request& request) {
    Reply reply(request, name.port);
    int error = (name.protocol == NETLINK_RDMA ? answer_about_devices : answer_about_links)(request, reply);
    if (reply.has_overflowed()) error = EMSGSIZE;
    if (error == 0 && !deliver(socket, reply)) return false;

    reply = Reply(request, name.port);
    if (error == 0 && request.is_dump()) {
        // In a datagram of its own, since some readers look for it only at the start of one.
        reply.begin(NLMSG_DONE, true);
        reply.append(0);
    } else if (error != 0 || (request.header.nlmsg_flags & NLM_F_ACK) != 0) {
        reply.begin(NLMSG_ERROR, false, NLM_F_CAPPED);
        reply.append(nlmsgerr{.error = -error, .msg = request.header});
    }
    return deliver(socket, reply);
}

// Out of line, to keep the buffers off the stack of every other send.
[[gnu::noinline]] ssize_t take_requests(int socket, const Name& name, std::span<const iovec> parts) {
    std::array<char, 4096> whole{};
    std::size_t size = 0;
    for (const iovec& part : parts) {
        if (part.iov_len > whole.size() - size) return fail(EMSGSIZE);
        if (part.iov_base == nullptr && part.iov_len != 0) return fail(EFAULT);
        std::copy_n(static_cast<const char*>(part.iov_base), part.iov_len, whole.data() + size);
        size += part.iov_len;
    }
    // As Linux does, it stops without an error at a message that is cut short.
    for (Bytes rest(whole.data(), size);;) {
        const auto header = value_in<nlmsghdr>(rest);
        if (header.nlmsg_len < sizeof header || header.nlmsg_len > rest.size()) return static_cast<ssize_t>(size);
        const Request request{header, rest.first(header.nlmsg_len).subspan(sizeof header)};
        if ((header.nlmsg_flags & NLM_F_REQUEST) != 0 && !answer(socket, name, request)) return fail(ENOBUFS);
        rest = after(rest, header.nlmsg_len);
    }
}

ssize_t take_requests(int socket, const Name& name, void* bytes, std::size_t count) {
    return take_requests(socket, name, std::array{iovec{bytes, count}});
}

void give_address(std::uint32_t port, void* out, socklen_t room, socklen_t* length) {
    const sockaddr_nl address{.nl_family = AF_NETLINK, .nl_pid = port};
    std::memcpy(out, &address, std::min<std::size_t>(room, sizeof address));
    *length = sizeof address;
}

constexpr std::uint32_t kernel_port = 0;

}  // namespace

bool is_ours(int socket) { return name_of(socket).has_value(); }

// NOLINTBEGIN(readability-identifier-naming): the names are glibc's.
DEFINE(int, socket, (int family, int type, int protocol)) {
    const int flags = type & (SOCK_CLOEXEC | SOCK_NONBLOCK);
    const bool is_netlink = family == AF_NETLINK && (type - flags == SOCK_RAW || type - flags == SOCK_DGRAM);
    if (is_netlink && (protocol == NETLINK_RDMA || (protocol == NETLINK_ROUTE && own_host())))
        return open_socket(flags, protocol);
    return next_socket.call<int>(family, type, protocol);
}

// The socket has a port already, and its groups get no messages.
DEFINE(int, bind, (int socket, const sockaddr* address, socklen_t length)) {
    return is_ours(socket) ? 0 : next_bind.call<int>(socket, address, length);
}

DEFINE(int, getsockname, (int socket, sockaddr* out, socklen_t* length)) {
    const auto name = out != nullptr && length != nullptr ? name_of(socket) : std::nullopt;
    if (!name) return next_getsockname.call<int>(socket, out, length);
    give_address(name->port, out, *length, length);
    return 0;
}

DEFINE(ssize_t, send, (int socket, void* bytes, size_t n, int flags)) {
    const auto name = name_of(socket);
    return name ? take_requests(socket, *name, bytes, n) : next_send.call<ssize_t>(socket, bytes, n, flags);
}

DEFINE(ssize_t, sendto, (int socket, void* bytes, size_t n, int flags, const sockaddr* to, socklen_t length)) {
    const auto name = name_of(socket);
    return name ? take_requests(socket, *name, bytes, n)
                : next_sendto.call<ssize_t>(socket, bytes, n, flags, to, length);
}

DEFINE(ssize_t, sendmsg, (int socket, const msghdr* message, int flags)) {
    const auto name = message != nullptr && message->msg_iov != nullptr ? name_of(socket) : std::nullopt;
    return name ? take_requests(socket, *name, {message->msg_iov, message->msg_iovlen})
                : next_sendmsg.call<ssize_t>(socket, message, flags);
}

DEFINE(ssize_t, recvfrom, (int socket, void* out, size_t n, int flags, sockaddr* from, socklen_t* length)) {
    if (from == nullptr || length == nullptr || !is_ours(socket))
        return next_recvfrom.call<ssize_t>(socket, out, n, flags, from, length);
    const auto result = next_recvfrom.call<ssize_t>(socket, out, n, flags, nullptr, nullptr);
    if (result >= 0) give_address(kernel_port, from, *length, length);
    return result;
}

DEFINE(ssize_t, recvmsg, (int socket, msghdr* message, int flags)) {
    if (message == nullptr || !is_ours(socket) || message->msg_name == nullptr)
        return next_recvmsg.call<ssize_t>(socket, message, flags);
    const socklen_t room = message->msg_namelen;
    const auto result = next_recvmsg.call<ssize_t>(socket, message, flags);
    if (result >= 0) give_address(kernel_port, message->msg_name, room, &message->msg_namelen);
    return result;
}
// NOLINTEND(readability-identifier-naming)

}  // namespace anyverbs::abi::paths::netlink
