// The responder's end of a channel: the requests of one process.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <unordered_set>
#include <vector>

#include "nic/local/hold_off.hpp"
#include "nic/local/layout.hpp"
#include "nic/local/outbound.hpp"
#include "nic/local/peer.hpp"
#include "nic/local/shared_copy.hpp"

namespace anyverbs::nic::local {

class Inbound {
public:
    Inbound(Descriptor socket, const Identity& self, Peer::OnClosed on_closed);

    bool progress(Look look) noexcept {
        if (channel_ == nullptr || hold_off_.skips(look)) return false;
        if (has_request()) return serve();
        if (idle_looks_ < looks_in_conversation) {
            ++idle_looks_;
            prefetch_to_write(&channel_->consumed);  // Takes it back from the requester, before it is needed.
        }
        return shared_copy_.help();
    }
    // Returns once the peer has let go of that memory. The caller has made a full fence.
    void revoke(const Revoked& revoked) noexcept;
    void forget_share(std::uint32_t serial) noexcept;
    // While this is set, a request may land although it has just been recalled.
    [[nodiscard]] bool is_serving() const noexcept {
        return channel_ != nullptr && channel_->serving.load(std::memory_order_relaxed);
    }
    void set_serving(bool serving) noexcept {
        channel_->serving.store(serving, std::memory_order_release);  // Pairs with the acquire in Outbound::recall().
        std::atomic_signal_fence(std::memory_order_seq_cst);
    }

    [[nodiscard]] Peer& peer() noexcept { return peer_; }
    [[nodiscard]] std::uint32_t node() const noexcept { return node_; }

private:
    static constexpr std::uint32_t looks_in_conversation = 256;

    [[nodiscard]] Slot& next_slot() const noexcept { return channel_->slot(consumed_); }
    [[nodiscard]] bool has_request() const noexcept {
        // Pairs with the release in Outbound::publish().
        return next_slot().turn.load(std::memory_order_acquire) == consumed_ + 1;
    }
    bool on_message(const Message& message, std::span<Descriptor> files, const Identity& self) noexcept;
    void lend_share(std::uint32_t serial);
    [[gnu::noinline]] bool serve() noexcept;
    [[gnu::noinline]] std::uint32_t serve_run(const Request& first, std::uint32_t end, std::uint32_t bytes) noexcept;
    bool serve_at_once(const Slot& slot, const std::byte* bytes) const noexcept;
    [[gnu::noinline]] Verdict serve_initiator(const Request& request, const Slot& slot, std::byte* bytes) noexcept;
    [[gnu::noinline]] Verdict serve_in_full(Slot& slot, std::byte* bytes) noexcept;
    Verdict pull(const Request& request, const Slot& slot) noexcept;

    Channel* channel_ = nullptr;  // Null until the peer has said hello.
    std::uint32_t consumed_ = 0;
    std::uint32_t node_ = 0;
    std::uint32_t idle_looks_ = 0;
    std::uint32_t last_round_ = 0;
    bool serving_writes_ = false;
    HoldOff hold_off_;
    Mapping mapping_;
    Peer peer_;
    Introduction welcome_{peer_, {}};
    SharedCopy shared_copy_{peer_};
    std::unordered_set<std::uint32_t> lent_shares_;
    std::vector<QueueAddress> refused_initiators_;  // Those of DC whose last request was refused.
};

}  // namespace anyverbs::nic::local
