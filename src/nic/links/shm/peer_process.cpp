#include "nic/links/shm/peer_process.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <utility>

#include "nic/base/rendezvous.hpp"
#include "nic/base/threads.hpp"
#include "nic/base/valgrind.hpp"

namespace anyverbs::nic::shm {

PeerProcess::PeerProcess(Core& core, Descriptor socket, Listener listener, OnClosed on_closed)
    : core_(core),
      pid_(peer_pid(socket)),
      listener_(std::move(listener)),
      on_closed_(std::move(on_closed)),
      socket_(std::move(socket)),
      watch_(core.reactor, socket_.get(), [this] { on_readable(); }) {}

void PeerProcess::on_readable() {
    if (read_messages()) return;
    const Exclusive all(core_);
    const auto on_closed = std::move(on_closed_);
    on_closed();
}

void PeerProcess::take_messages() noexcept {
    if (!read_messages()) shutdown(socket_.get(), SHUT_RDWR);  // The watch then reports it as closed.
    core_.reactor.wake();                                      // One of them may have been for the NIC thread.
}

// Bounded, so that one peer cannot keep the thread. The socket stays readable if there is more.
bool PeerProcess::read_messages() noexcept {
    for (int count = 0; count < 64; ++count) {
        Message message;
        std::array<Descriptor, max_files_in_message> files;
        const Received received = receive_message(socket_, &message, sizeof message, files);
        if (received != Received::message) return received == Received::nothing;
        if (message.version != protocol) {
            // Not a warning each time, since every retry of a request meets it anew.
            complain(Line()
                         .add("process {} runs another version of anyverbs (protocol {}, and ours is {}), and cannot "
                              "be talked to. Use one version, or separate them with --fabric",
                              pid_, message.version, protocol)
                         .view());
            send({.kind = Message::Kind::wake});  // So that it can say the same.
            return false;
        }
        if (message.kind != Message::Kind::wake) {
            const Exclusive all(core_);
            if (!listener_(message, files[0])) return false;
        } else if (message.number != 0) {
            core_.workers.for_each([](Worker& worker) { worker.record->wants_turn = true; });
        }
    }
    return true;
}

void PeerProcess::meet(const Descriptor& directory_file, const OwnFile& own_file) noexcept {
    met_ = true;
    try {
        if (!directory_file) refuse(EMFILE, "too many open files. Raise the limit with `ulimit -n`");
        mapping_ = std::make_shared<Mapping>(directory_file, sizeof(Directory));
    } catch (const std::exception& error) {
        explain("process {} will be reached only through its NIC thread: {}", pid_, error.what());
        return;
    }
    const Directory& own = own_file.directory();
    is_self_ = mapping_->as<Directory>()->incarnation == own.incarnation;
    if (is_self_) mapping_ = own_file.directory_mapping();  // A race detector knows memory by its address.
    directory_ = mapping_->as<Directory>();
    thread_ = static_cast<pid_t>(directory_->life.load(std::memory_order_relaxed) & FUTEX_TID_MASK);
    // In another PID namespace, that number means something else.
    if (pid_ != directory_->pid) thread_ = 0;
    if (own.own_address == 0 || directory_->own_address == 0 || thread_ == 0) return;
    std::uint64_t seen = 0;
    const int error =
        copy(Direction::from_peer, &seen, directory_->own_address + offsetof(Directory, incarnation), sizeof seen);
    can_copy_ = error == 0 && seen == directory_->incarnation;
}

// It may also hold the files of its own peers for a moment.
Descriptor PeerProcess::fetch_file(std::uint32_t node) const noexcept {
    const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(Line().add("/proc/{}/fd", pid_).view().data()), closedir);
    const Line wanted = Line().add("/memfd:{} ", OwnFile::label);
    while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
        std::array<char, 64> target{};
        if (readlinkat(dirfd(folder.get()), &entry->d_name[0], target.data(), target.size() - 1) < 0 ||
            !std::string_view(target.data()).starts_with(wanted.view()))
            continue;
        Descriptor file(
            static_cast<int>(syscall(SYS_openat, dirfd(folder.get()), &entry->d_name[0], O_RDWR | O_CLOEXEC)));
        try {
            const Mapping mapping(file, sizeof(Directory));
            Directory& found = *mapping.as<Directory>();
            if (found.version == protocol && found.pid == pid_ && found.records_of(node) != nullptr) return file;
        } catch (const std::exception&) {
            break;
        }
    }
    return {};
}

bool PeerProcess::send(const Message& message, std::initializer_list<int> files) const noexcept {
    return send_message(socket_, &message, sizeof message, files);
}

// The socket closes only when all the peer's threads are gone, and a child that it has forked may keep it open.
bool PeerProcess::has_ended(std::uint64_t waiting_since_ns) const noexcept {
    constexpr std::uint64_t time_to_die_ns = 100'000'000;
    pollfd socket{.fd = socket_.get(), .events = 0, .revents = 0};
    timespec no_time{};
    if (syscall(SYS_ppoll, &socket, 1, &no_time, nullptr, 0) > 0) return true;
    return directory_ != nullptr && !alive() && now_ns() - waiting_since_ns > time_to_die_ns;
}

bool PeerProcess::has_unread_messages() const noexcept {
    int bytes = 0;
    return ioctl(socket_.get(), SIOCOUTQ, &bytes) == 0 && bytes != 0;
}

bool PeerProcess::is_stopped() const noexcept {
    return pid_ != 0 && state_of_thread(thread_ != 0 ? thread_ : pid_) == RunState::stopped;
}

Copied PeerProcess::copy(Direction direction, std::span<const iovec> own, std::span<const iovec> remote) noexcept {
    std::size_t length = 0;
    for (const iovec& piece : own) length += piece.iov_len;
    const valgrind::Unwatched as_dma;
    // Not libc's wrappers: a sanitizer in the program would take memory under concurrent DMA for a bug.
    const long copied = syscall(direction == Direction::to_peer ? SYS_process_vm_writev : SYS_process_vm_readv, thread_,
                                own.data(), own.size(), remote.data(), remote.size(), 0);
    if (const auto bytes = static_cast<std::size_t>(copied); copied >= 0) return {bytes == length ? 0 : EFAULT, bytes};
    const int error = errno;
    if (error != EFAULT && error != ENOMEM) can_copy_ = false;
    return {error, 0};
}

int PeerProcess::copy(Direction direction, void* own, std::uint64_t remote, std::size_t length) noexcept {
    const iovec here{own, length};
    const iovec there{to_pointer(remote), length};
    return copy(direction, {&here, 1}, {&there, 1}).error;
}

}  // namespace anyverbs::nic::shm
