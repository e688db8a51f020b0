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

    // It may destroy the Peer.
    using OnClosed = std::function<void(const Peer&)>;

    Peer(Descriptor socket, Listener listener, OnClosed on_closed);

    void join(Side& ours, Side& theirs) noexcept {
        ours_ = &ours;
        theirs_ = &theirs;
    }
    // Maps the peer's directory, and finds out whether its memory can be reached.
    void meet(const Descriptor& directory_file, const Directory& own) noexcept;
    // Without waiting for the NIC thread to see it. A hello or a welcome comes before any other message.
    void take_introduction() noexcept;
    // Most callers need not check: a full socket already has something in it to wake the peer.
    bool send(const Message& message, std::initializer_list<int> files = {}) const noexcept;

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

    // Returns once the peer has left the Hazard that it is in, if that matters. The caller has made a full fence.
    template <class Predicate>
    void await_hazard(Predicate matters) const noexcept {
        const auto& hazard = theirs_->hazard;
        // Both loads pair with the release in ~Hazard().
        const std::uint64_t seen = hazard.load(std::memory_order_acquire);
        if (seen % 2 != 0 && matters(seen)) await([&] { return hazard.load(std::memory_order_acquire) != seen; });
    }
    // Returns once a copy of the peer's is over, the peer is dead, or that time has passed.
    [[gnu::cold, gnu::noinline]] void await(const std::function<bool()>& over,
                                            std::uint64_t limit_ns = UINT64_MAX) const noexcept;

    // Returns 0 or an errno. A denial turns can_copy() off.
    int copy(Direction direction, std::span<const iovec> own, std::span<const iovec> remote) noexcept;
    int copy(Direction direction, std::byte* own, std::uint64_t remote, std::size_t length) noexcept;

private:
    void on_readable();
    [[gnu::noinline]] void wake_if_asleep() noexcept;
    void set_can_copy(bool can) noexcept;

    Directory* directory_ = nullptr;
    Side* ours_ = nullptr;
    Side* theirs_ = nullptr;
    bool met_ = false;
    bool is_self_ = false;
    bool can_copy_ = false;
    pid_t pid_;
    pid_t thread_ = 0;  // Its NIC thread, by which we copy. Unlike its pid, that does not live on after an exec.
    std::uint32_t sleep_ended_ = 1;  // The attention word for which we last woke it.
    std::shared_ptr<Mapping> mapping_;
    Listener listener_;
    OnClosed on_closed_;
    Descriptor socket_;
    Watch watch_;
};

// While one exists, the peer will not finish taking away the queue pair or key that the request names.
class Hazard {
public:
    Hazard(Side& ours, const Request& request) noexcept : word_(ours.hazard) {
        entered_ = std::uint64_t{index_of(request.destination)} << queue_shift |
                   std::uint64_t{slot_of(request.key)} << key_shift |
                   (request.transport == Transport::xrc ? names_shared_queue : 0) |
                   (word_.load(std::memory_order_relaxed) + 1) % names_shared_queue;
        word_.exchange(entered_, std::memory_order_seq_cst);  // A full fence, which pairs with those in revoke().
#if !defined(__x86_64__)
        std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
    }
    Hazard(const Hazard&) = delete;
    Hazard& operator=(const Hazard&) = delete;
    // Pairs with the acquire in Peer::await_hazard().
    ~Hazard() { word_.store(entered_ + 1, std::memory_order_release); }

    static bool concerns(std::uint64_t word, const Revoked& revoked) noexcept {
        return (revoked.qpn != 0 && word >> queue_shift == index_of(revoked.qpn)) ||
               (revoked.key != 0 && (word >> key_shift) % key_slots == slot_of(revoked.key)) ||
               (revoked.shared_queue && (word & names_shared_queue) != 0);
    }

private:
    // Below these is a count, which is odd inside.
    static constexpr std::uint64_t names_shared_queue = 1U << 31;
    static constexpr unsigned key_shift = 32;
    static constexpr unsigned queue_shift = 64 - index_bits;

    std::atomic<std::uint64_t>& word_;
    std::uint64_t entered_;
};

}  // namespace anyverbs::nic::local
