#include "nic/local/peer.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/base/valgrind.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"

namespace anyverbs::nic::local {

Peer::Peer(Descriptor socket, Listener listener, OnClosed on_closed)
    : pid_(peer_pid(socket)),
      listener_(std::move(listener)),
      on_closed_(std::move(on_closed)),
      socket_(std::move(socket)),
      watch_(engine().reactor, socket_.get(), [this] { on_readable(); }) {}

void Peer::on_readable() {
    // Bounded, so that one peer cannot keep the thread. The socket stays readable if there is more.
    for (int count = 0; count < 64; ++count) {
        Message message;
        std::array<Descriptor, max_files_in_message> files;
        const Received received = receive_message(socket_, &message, sizeof message, files);
        if (received == Received::nothing) return;
        if (received == Received::message && message.version != protocol) {
            // Not a warning each time, since every retry of a request meets it anew.
            complain(
                fmt::format("process {} runs another version of anyverbs (protocol {}, and ours is {}), and cannot be "
                            "talked to. Use one version, or separate them with --fabric",
                            pid_, message.version, protocol));
            send({.kind = Message::Kind::wake});  // So that it can say the same.
        } else if (received == Received::message &&
                   (message.kind == Message::Kind::wake || listener_(message, files))) {
            continue;
        }
        const auto on_closed = std::move(on_closed_);
        on_closed(*this);
        return;
    }
}

void Peer::meet(const Descriptor& directory_file, const Directory& own) noexcept {
    met_ = true;
    try {
        if (!directory_file) refuse(EMFILE, "too many open files. Raise the limit with `ulimit -n`");
        mapping_ = std::make_shared<Mapping>(directory_file, sizeof(Directory));
    } catch (const std::exception& error) {
        explain("process {} will be reached only through its NIC thread: {}", pid_, error.what());
        return;
    }
    directory_ = mapping_->as<Directory>();
    is_self_ = directory_->incarnation == own.incarnation;
    thread_ = static_cast<pid_t>(directory_->life.load(std::memory_order_relaxed) & FUTEX_TID_MASK);
    // In another PID namespace, that number means something else.
    if (own.own_address == 0 || directory_->own_address == 0 || pid_ != directory_->pid || thread_ == 0) return;

    std::uint64_t seen = 0;
    const int error = copy(Direction::from_peer, reinterpret_cast<std::byte*>(&seen),
                           directory_->own_address + offsetof(Directory, incarnation), sizeof seen);
    set_can_copy(error == 0 && seen == directory_->incarnation);
}

void Peer::take_introduction() noexcept {
    Message message;
    std::array<Descriptor, max_files_in_message> files;
    if (met_ || receive_message(socket_, &message, sizeof message, files) != Received::message) return;
    // The watch then reports it as closed.
    if (message.version != protocol || !listener_(message, files)) shutdown(socket_.get(), SHUT_RDWR);
}

void Peer::set_can_copy(bool can) noexcept {
    can_copy_ = can;
    ours_->can_copy.store(can, std::memory_order_relaxed);
}

bool Peer::send(const Message& message, std::initializer_list<int> files) const noexcept {
    return send_message(socket_, &message, sizeof message, files);
}

void Peer::wake_if_asleep() noexcept {
    if (!met_) return;  // Whoever meets it notifies it.
    if (directory_ != nullptr) {
        std::atomic_thread_fence(std::memory_order_seq_cst);  // Pairs with the fence in NicThread::announce().
        const std::uint32_t word = directory_->attention.load(std::memory_order_relaxed);
        if (attention_in(word) != Attention::asleep || std::exchange(sleep_ended_, word) == word) return;
    }
    send({.kind = Message::Kind::wake});
}

void Peer::prod() const noexcept {
    if (directory_ != nullptr &&
        attention_in(directory_->attention.load(std::memory_order_relaxed)) == Attention::polled) {
        send({.kind = Message::Kind::wake});
    }
}

void Peer::await(const std::function<bool()>& over, std::uint64_t limit_ns) const noexcept {
    constexpr int spins = 2000;
    constexpr long longest_pause_ns = 10'000'000;
    constexpr std::uint64_t time_to_die_ns = 100'000'000;
    constexpr std::uint64_t time_to_explain_ns = 2'000'000'000;
    for (int spin = 0; spin < spins && !over(); ++spin) spin_pause();
    const std::uint64_t start = now_ns();
    std::uint64_t last_alive = start;
    bool told = false;
    for (long pause_ns = 50'000; !over() && now_ns() - start < limit_ns;
         pause_ns = std::min(pause_ns * 2, longest_pause_ns)) {
        // The socket closes only when all the peer's threads are gone. The mark can come a moment before that.
        pollfd socket{.fd = socket_.get(), .events = 0, .revents = 0};
        timespec pause{0, pause_ns};
        if (syscall(SYS_ppoll, &socket, 1, &pause, nullptr, 0) > 0) return;
        if (directory_ == nullptr || alive()) last_alive = now_ns();
        if (now_ns() - last_alive > time_to_die_ns) return;
        if (now_ns() - start > time_to_explain_ns && !std::exchange(told, true)) {
            warn("waiting for process {}, which has stopped in the middle of copying our memory. Continue or kill it",
                 pid_);
        }
    }
}

int Peer::copy(Direction direction, std::span<const iovec> own, std::span<const iovec> remote) noexcept {
    std::size_t length = 0;
    for (const iovec& piece : remote) length += piece.iov_len;
    const valgrind::Unwatched as_dma;
    // Not libc's wrappers: a sanitizer in the program would take memory under concurrent DMA for a bug.
    const long copied = syscall(direction == Direction::to_peer ? SYS_process_vm_writev : SYS_process_vm_readv, thread_,
                                own.data(), own.size(), remote.data(), remote.size(), 0);
    if (copied >= 0) return static_cast<std::size_t>(copied) == length ? 0 : EFAULT;
    const int error = errno;
    if (error != EFAULT && error != ENOMEM) set_can_copy(false);
    return error;
}

int Peer::copy(Direction direction, std::byte* own, std::uint64_t remote, std::size_t length) noexcept {
    const iovec here{own, length};
    const iovec there{to_pointer(remote), length};
    return copy(direction, {&here, 1}, {&there, 1});
}

}  // namespace anyverbs::nic::local
