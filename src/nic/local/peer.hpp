// The other process, as one end of a channel sees it: waking it, knowing that it lives, and reaching its memory.
#pragma once

#include <linux/futex.h>
#include <sys/types.h>
#include <sys/uio.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>

#include "nic/base/reactor.hpp"
#include "nic/base/system.hpp"
#include "nic/local/layout.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::local {

enum class Direction : std::uint8_t { to_peer, from_peer };

class Peer {
public:
    // Gets each message, with any files that came with it, and says whether to keep the connection.
    using Listener = std::function<bool(const Message&, std::span<Descriptor>)>;

    // `on_closed` may destroy this object.
    Peer(Descriptor socket, Listener listener, std::function<void()> on_closed);

    void join(Side& ours, Side& theirs) noexcept {
        ours_ = &ours;
        theirs_ = &theirs;
    }
    // Maps the peer's directory, and finds out whether its memory can be reached.
    void meet(const Descriptor& directory_file, const Directory& own) noexcept;
    // Most callers need not check: a full socket already has something in it to wake the peer.
    bool send(const Message& message, std::initializer_list<int> files = {}) const noexcept;  // NOLINT(*-nodiscard)

    [[nodiscard]] int socket() const noexcept { return socket_.get(); }
    [[nodiscard]] bool met() const noexcept { return met_; }
    [[nodiscard]] bool is_self() const noexcept { return is_self_; }
    [[nodiscard]] bool can_copy() const noexcept { return can_copy_; }
    // Null before meeting, or if it could not be mapped.
    [[nodiscard]] Directory* directory() const noexcept { return directory_; }
    [[nodiscard]] const std::shared_ptr<Mapping>& directory_mapping() const noexcept { return mapping_; }
    [[nodiscard]] Side& ours() const noexcept { return *ours_; }
    [[nodiscard]] Side& theirs() const noexcept { return *theirs_; }
    // Needs the directory.
    [[nodiscard]] bool alive() const noexcept {
        return (directory_->life.load(std::memory_order_relaxed) & FUTEX_OWNER_DIED) == 0;
    }

    // After leaving the peer something to do.
    void notify() noexcept {
        std::atomic_signal_fence(std::memory_order_seq_cst);  // The NIC thread's extra tick stands in for a real fence.
        if (directory_ == nullptr ||
            attention_in(directory_->attention.load(std::memory_order_relaxed)) != Attention::polled) [[unlikely]] {
            wake_if_asleep();
        }
    }
    // For a peer that is thought to be polling, and is not answering.
    void prod() const noexcept;

    // Returns once the peer has left any access to our memory that it is in. The caller has made a full fence.
    void await_hazard() const noexcept {
        if (theirs_ == nullptr) return;
        // Pairs with the release in ~Hazard().
        if (const std::uint32_t seen = theirs_->hazard.load(std::memory_order_acquire); seen % 2 != 0)
            await_change(seen);
    }

    // Returns 0 or an errno. A denial turns can_copy() off.
    int copy(Direction direction, std::span<const iovec> own, std::span<const iovec> remote) noexcept;
    int copy(Direction direction, std::byte* own, std::uint64_t remote, std::size_t length) noexcept;

private:
    void on_readable();
    [[gnu::noinline]] void wake_if_asleep() noexcept;
    void await_change(std::uint32_t seen) const noexcept;
    void set_can_copy(bool can) noexcept;

    Directory* directory_ = nullptr;
    Side* ours_ = nullptr;
    Side* theirs_ = nullptr;
    bool met_ = false;
    bool is_self_ = false;
    bool can_copy_ = false;
    pid_t pid_;
    std::uint32_t sleep_ended_ = 1;  // The attention word for which we last woke it.
    std::shared_ptr<Mapping> mapping_;
    Listener listener_;
    std::function<void()> on_closed_;
    Descriptor socket_;
    Watch watch_;
};

// While one exists, the peer will not finish taking away anything that was open to us after it was made.
class Hazard {
public:
    explicit Hazard(Side& ours) noexcept : word_(ours.hazard) {
        // A full fence, which pairs with the one in LocalLink::quiesce().
        entered_ = word_.fetch_add(1, std::memory_order_seq_cst) + 1;
#if !defined(__x86_64__)
        std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
    }
    Hazard(const Hazard&) = delete;
    Hazard& operator=(const Hazard&) = delete;
    // Pairs with the acquire in Peer::await_hazard().
    ~Hazard() { word_.store(entered_ + 1, std::memory_order_release); }

private:
    std::atomic<std::uint32_t>& word_;
    std::uint32_t entered_;
};

}  // namespace anyverbs::nic::local
