#include "nic/base/rendezvous.hpp"

#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "nic/base/refusal.hpp"

// The calls that libc makes cancellation points go through syscall() here: our callers hold the control lock.

namespace anyverbs::nic {
namespace {

class Address {
public:
    Address(std::string_view prefix, std::string_view name) {
        // The leading zero byte makes the name abstract.
        const auto result = fmt::format_to_n(&address_.sun_path[1], sizeof address_.sun_path - 1, "{}{}", prefix, name);
        if (result.size >= sizeof address_.sun_path) refuse(ENAMETOOLONG, "socket name {}{} is too long", prefix, name);
        length_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + result.size);
    }
    [[nodiscard]] bool bind(const Descriptor& socket) const {
        if (syscall(SYS_bind, socket.get(), &address_, length_) == 0) return true;
        if (errno != EADDRINUSE) refuse_errno("bind an abstract Unix socket");
        return false;
    }
    [[nodiscard]] bool connect(const Descriptor& socket) const {
        if (syscall(SYS_connect, socket.get(), &address_, length_) == 0) return true;
        if (errno != ECONNREFUSED) refuse_errno("connect to an abstract Unix socket");
        return false;
    }

private:
    sockaddr_un address_{.sun_family = AF_UNIX, .sun_path = {}};
    socklen_t length_ = 0;
};

Descriptor open_socket(int type) {
    const Descriptor::Handover handover;
    return Descriptor::checked(socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "create a Unix socket");
}

ucred credentials(const Descriptor& socket) noexcept {
    ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1), .gid = 0};
    socklen_t length = sizeof peer;
    getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
    return peer;
}

bool is_one_of_our_users(uid_t user) noexcept { return user == geteuid() || user == first_user(); }

// A listener keeps the credentials that its process had when it began to listen.
Descriptor& own_badge() noexcept {
    alignas(Descriptor) static std::array<std::byte, sizeof(Descriptor)> storage;
    static auto* const badge = new (storage.data()) Descriptor;  // Never destroyed: the NIC thread may outlive exit().
    return *badge;
}

Address badge_of(pid_t process) { return {"anyverbs/0//badge/", std::to_string(process)}; }

bool has_been_root(pid_t process) {
    const Descriptor probe = open_socket(SOCK_SEQPACKET);
    return process != 0 && badge_of(process).connect(probe) && credentials(probe).uid == 0 &&
           credentials(probe).pid == process;
}

bool is_this_user(const Descriptor& socket) {
    const ucred peer = credentials(socket);
    if (is_one_of_our_users(peer.uid)) return true;
    return first_user() == 0 && has_been_root(peer.pid);
}

std::string prefix_for(uid_t user, std::string_view fabric) { return fmt::format("anyverbs/{}/{}/", user, fabric); }

struct alignas(cmsghdr) FileSpace {
    std::array<char, CMSG_SPACE(max_files_in_message * sizeof(int))> bytes{};
};

}  // namespace

uid_t first_user() noexcept {
    static const uid_t user = geteuid();
    return user;
}

void wear_badge() noexcept {
    try {
        if (own_badge() || geteuid() != 0) return;
        Descriptor socket = open_socket(SOCK_SEQPACKET);
        if (badge_of(getpid()).bind(socket) && listen(socket.get(), SOMAXCONN) == 0) own_badge() = std::move(socket);
    } catch (const std::exception&) {  // Only peers that stay root will miss it.
    }
}

bool drop_badge() noexcept { return static_cast<bool>(std::exchange(own_badge(), {})); }

Rendezvous::Rendezvous(std::string_view fabric) : fabric_(fabric), prefix_(prefix_for(first_user(), fabric)) {}

Descriptor Rendezvous::claim(std::string_view name) const {
    Descriptor socket = open_socket(SOCK_SEQPACKET);
    if (!Address(prefix_, name).bind(socket)) return {};
    if (listen(socket.get(), SOMAXCONN) != 0) refuse_errno("listen on a Unix socket");
    return socket;
}

// A process keeps the names of its first user. So ours may be under the user that we have become, or under root.
Descriptor Rendezvous::connect(std::string_view name) const {
    const auto dial = [name](const std::string& prefix) {
        Descriptor socket = open_socket(SOCK_SEQPACKET);
        return Address(prefix, name).connect(socket) ? std::move(socket) : Descriptor();
    };
    if (Descriptor socket = dial(prefix_); socket && is_this_user(socket)) return socket;
    if (geteuid() != first_user()) {
        if (Descriptor socket = dial(prefix_for(geteuid(), fabric_)); socket && is_this_user(socket)) return socket;
    }
    if (is_one_of_our_users(0)) return {};
    Descriptor socket = dial(prefix_for(0, fabric_));
    if (!socket) return {};
    // Only a process that has become our user can be sent a signal.
    const ucred owner = credentials(socket);
    const bool is_ours =
        is_one_of_our_users(owner.uid) || (owner.uid == 0 && owner.pid != 0 && kill(owner.pid, 0) == 0);
    return is_ours ? std::move(socket) : Descriptor();
}

Descriptor Rendezvous::accept(const Descriptor& listener) {
    // Those who have looked at the badge are still in its backlog.
    while (own_badge() && geteuid() != 0 &&
           Descriptor::from_call(SYS_accept4, own_badge().get(), nullptr, nullptr, SOCK_CLOEXEC)) {
    }
    while (true) {
        Descriptor socket =
            Descriptor::from_call(SYS_accept4, listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (!socket && errno == EAGAIN) return {};
        if (!socket && errno != ECONNABORTED) refuse_errno("accept a peer");
        if (socket && is_this_user(socket)) return socket;
    }
}

Descriptor Rendezvous::mark(std::string_view name) const {
    Descriptor socket = open_socket(SOCK_DGRAM);
    if (!Address(prefix_, name).bind(socket)) return {};
    return socket;
}

bool Rendezvous::is_marked(std::string_view name) const {
    return Address(prefix_, name).connect(open_socket(SOCK_DGRAM));
}

Descriptor Rendezvous::open_mailbox(std::string_view name) const {
    Descriptor socket = mark(name);
    const int on = 1;
    if (socket) setsockopt(socket.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof on);
    return socket;
}

bool Rendezvous::post(std::string_view name, std::span<const std::byte> mail) const {
    const Descriptor socket = open_socket(SOCK_DGRAM);
    if (!Address(prefix_, name).connect(socket)) return false;
    send_message(socket, mail.data(), mail.size());
    return true;
}

std::size_t Rendezvous::take_mail(const Descriptor& mailbox, std::span<std::byte> mail) noexcept {
    iovec piece{mail.data(), mail.size()};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred))> space{};
    msghdr header{.msg_iov = &piece, .msg_iovlen = 1, .msg_control = space.data(), .msg_controllen = space.size()};
    const long length = syscall(SYS_recvmsg, mailbox.get(), &header, 0);
    const cmsghdr* sender = length > 0 ? CMSG_FIRSTHDR(&header) : nullptr;
    const bool ours = sender != nullptr && sender->cmsg_type == SCM_CREDENTIALS &&
                      is_one_of_our_users(reinterpret_cast<const ucred*>(CMSG_DATA(sender))->uid);
    return ours ? static_cast<std::size_t>(length) : 0;
}

pid_t peer_pid(const Descriptor& socket) noexcept { return credentials(socket).pid; }

bool send_message(const Descriptor& socket, const void* message, std::size_t length,
                  std::initializer_list<int> files) noexcept {
    iovec piece{const_cast<void*>(message), length};
    FileSpace space;
    msghdr header{};
    header.msg_iov = &piece;
    header.msg_iovlen = 1;
    if (const std::size_t bytes = std::min(files.size(), max_files_in_message) * sizeof(int); bytes != 0) {
        header.msg_control = space.bytes.data();
        header.msg_controllen = CMSG_SPACE(bytes);
        auto* rights = reinterpret_cast<cmsghdr*>(space.bytes.data());
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        rights->cmsg_len = CMSG_LEN(bytes);
        std::memcpy(CMSG_DATA(rights), files.begin(), bytes);
    }
    return syscall(SYS_sendmsg, socket.get(), &header, MSG_NOSIGNAL) >= 0;
}

Received receive_message(const Descriptor& socket, void* message, std::size_t length,
                         std::span<Descriptor> files) noexcept {
    std::memset(message, 0, length);
    iovec piece{message, length};
    FileSpace space;
    msghdr header{};
    header.msg_iov = &piece;
    header.msg_iovlen = 1;
    header.msg_control = space.bytes.data();
    header.msg_controllen = space.bytes.size();
    const Descriptor::Handover handover;
    long got = syscall(SYS_recvmsg, socket.get(), &header, MSG_CMSG_CLOEXEC);
    // A peer that closes with messages unread is reported once, ahead of the messages that it did send.
    if (got < 0 && errno == ECONNRESET) got = syscall(SYS_recvmsg, socket.get(), &header, MSG_CMSG_CLOEXEC);
    if (got < 0 && errno == EAGAIN) return Received::nothing;
    if (got <= 0) return Received::closed;

    if (const cmsghdr* rights = CMSG_FIRSTHDR(&header); rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
        for (std::size_t i = 0; CMSG_LEN((i + 1) * sizeof(int)) <= rights->cmsg_len; ++i) {
            int fd = -1;
            std::memcpy(&fd, CMSG_DATA(rights) + i * sizeof(int), sizeof fd);
            Descriptor file(fd);
            if (i < files.size()) files[i] = std::move(file);
        }
    }
    return Received::message;
}

}  // namespace anyverbs::nic
