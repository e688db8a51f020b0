// Another process, as one connection to it has it: its messages, its directory, and the way into its memory.
#pragma once

#include <linux/futex.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "nic/links/shm/layout.hpp"
#include "nic/links/shm/own_file.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::shm {

enum class Direction : std::uint8_t { to_peer, from_peer };

struct Copied {
    int error;
    std::size_t bytes;  // From the start, even after an error.
};

// Any worker may use it. What changes it needs all workers.
class PeerProcess {
public:
    // Gets each message but a wake, with any file that came with it, and says whether to keep the connection.
    using Listener = std::function<bool(const Message&, const Descriptor&)>;
    // It may destroy the PeerProcess. Both are called with all workers.
    using OnClosed = std::function<void()>;

    PeerProcess(Core& core, Descriptor socket, Listener listener, OnClosed on_closed);

    // Maps the peer's directory, and finds out whether its memory can be reached.
    void meet(const Descriptor& directory_file, const OwnFile& own) noexcept;
    // Without waiting for the NIC thread to see them.
    void take_messages() noexcept;
    // For a peer that has not answered: its file, from /proc. Empty if that is not allowed.
    [[nodiscard]] Descriptor fetch_file(std::uint32_t node) const noexcept;

    // Most callers need not check: a full socket already has something in it to wake the peer.
    bool send(const Message& message, std::initializer_list<int> files = {}) const noexcept;

    [[nodiscard]] bool met() const noexcept { return met_; }
    [[nodiscard]] bool is_self() const noexcept { return is_self_; }
    [[nodiscard]] bool can_copy() const noexcept { return can_copy_.load(std::memory_order_relaxed); }
    [[nodiscard]] pid_t pid() const noexcept { return pid_; }
    // Null before meeting, or if it could not be mapped.
    [[nodiscard]] Directory* directory() const noexcept { return directory_; }
    [[nodiscard]] const std::shared_ptr<Mapping>& directory_mapping() const noexcept { return mapping_; }

    // Needs the directory. The mark can come a moment before the peer's other threads have ended.
    [[nodiscard]] bool alive() const noexcept {
        return (directory_->life.load(std::memory_order_relaxed) & FUTEX_OWNER_DIED) == 0;
    }
    // These make system calls. The first is for a caller that has been waiting since that time.
    [[nodiscard]] bool has_ended(std::uint64_t waiting_since_ns) const noexcept;
    [[nodiscard]] bool is_stopped() const noexcept;
    [[nodiscard]] bool has_unread_messages() const noexcept;

    // A denial turns can_copy() off.
    Copied copy(Direction direction, std::span<const iovec> own, std::span<const iovec> remote) noexcept;
    // Returns 0 or an errno.
    int copy(Direction direction, void* own, std::uint64_t remote, std::size_t length) noexcept;

private:
    void on_readable();
    // False if the connection must close.
    bool read_messages() noexcept;

    Core& core_;
    Directory* directory_ = nullptr;
    bool met_ = false;
    bool is_self_ = false;
    std::atomic<bool> can_copy_{false};
    pid_t pid_;
    pid_t thread_ = 0;  // Its NIC thread, by which we copy. Unlike its pid, that does not live on after an exec.
    std::shared_ptr<Mapping> mapping_;
    Listener listener_;
    OnClosed on_closed_;
    Descriptor socket_;
    Watch watch_;
};

// The source of a write as two ranges, which has its tail stored last: the kernel finishes one before it starts on the
// next. Splitting the remote range would do that too, but has the last page pinned twice.
inline std::array<iovec, 2> tail_last(std::byte* source, std::size_t length, std::size_t tail) noexcept {
    return {{{source, length - tail}, {source + length - tail, tail}}};
}

}  // namespace anyverbs::nic::shm
