// The requester's end of a channel: the route to one process.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "nic/base/intrusive_list.hpp"
#include "nic/base/reactor.hpp"
#include "nic/local/bulk_choice.hpp"
#include "nic/local/data_ring.hpp"
#include "nic/local/hold_off.hpp"
#include "nic/local/introductions.hpp"
#include "nic/local/layout.hpp"
#include "nic/local/own_file.hpp"
#include "nic/local/peer.hpp"
#include "nic/local/pending_table.hpp"
#include "nic/local/shared_copy.hpp"
#include "nic/local/shortcut.hpp"
#include "nic/local/write_stream.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::local {

// What this process tells the peers that it meets.
struct Identity {
    std::uint32_t node;
    OwnFile& file;
    Introductions& introductions;
};

class Outbound final : public LocalRoute {
public:
    // Requests can be queued at once, without waiting for the peer.
    Outbound(Descriptor socket, std::uint32_t node, const Identity& self, Peer::OnClosed on_closed);
    virtual ~Outbound() = default;

    Carried carry(Transfer& transfer) noexcept override;
    // For multicast: whether a datagram must wait. If so, the requester is kept until it need not.
    bool holds_back(Transfer& transfer) noexcept;

    bool progress(Look look) noexcept {
        return (retired_ != produced_ || shared_copy_.was_late()) && !hold_off_.skips(look) && attend();
    }
    // For a peer that has gone: settles all that is outstanding.
    void give_up() noexcept;

    // Returns once the peer has let go of that memory. Requests that referred to it come back, to be sent again.
    void revoke(const Revoked& revoked) noexcept;
    // Returns once none of that queue pair's requests can still take effect.
    void recall(std::uint32_t qpn, bool to_self) noexcept;

    [[nodiscard]] std::uint64_t channel_offset() const noexcept { return channel_offset_; }
    [[nodiscard]] Peer& peer() noexcept { return peer_; }
    [[nodiscard]] std::uint32_t node() const noexcept { return node_; }

private:
    friend LocalRoute;

    [[nodiscard]] bool is_too_soon(const Transfer& transfer) const noexcept;
    bool on_message(const Message& message, std::span<Descriptor> files, const Identity& self) noexcept;
    [[nodiscard]] bool starts_stream(const Transfer& transfer) noexcept;
    [[gnu::cold, gnu::noinline]] void recall_stalled_writes() noexcept;
    Carried enqueue(Transfer& transfer) noexcept;
    [[nodiscard]] bool could_refer(const Transfer& transfer) const noexcept;
    [[nodiscard]] bool has_room(std::uint32_t length) const noexcept;
    [[nodiscard]] bool makes_room(std::uint32_t length) noexcept;
    [[gnu::cold, gnu::noinline]] Carried hold(Transfer& transfer) noexcept;
    [[nodiscard]] Slot& next_slot() const noexcept { return channel_.slot(produced_); }
    std::byte* room_for(Slot& slot, std::uint32_t length) const noexcept;
    void take_room(std::uint32_t length) noexcept;
    [[gnu::noinline]] bool send_any_short(const Request& request, const std::byte* bytes, std::uint32_t epoch,
                                          std::uint32_t work) noexcept;
    template <bool addressed, bool in_slot>
    bool send_short(const Request& request, const std::byte* bytes, std::uint32_t epoch, std::uint32_t work) noexcept;
    // Returns its index. The caller fills in that entry of pending_, and notifies the peer.
    std::uint32_t publish(Slot& slot, const Request& request, bool is_short, Carriage carriage,
                          const std::byte* bytes) noexcept;
    [[gnu::noinline]] bool attend() noexcept;
    [[gnu::cold, gnu::noinline]] void note_refusal(Verdict verdict) noexcept;
    [[gnu::noinline]] void retire(Verdict verdict) noexcept;
    void retire_short_sends(std::uint32_t consumed) noexcept;
    [[gnu::noinline]] void release_waiting() noexcept;
    [[gnu::noinline]] void watch_for_stall() noexcept;

    std::uint64_t channel_offset_;
    Mapping mapping_;
    Channel& channel_;
    std::uint32_t produced_ = 0;
    std::uint32_t retired_ = 0;
    DataRing data_{channel_};
    std::uint32_t references_ = 0;
    std::uint32_t answer_time_ns_ = 0;  // An estimate of how soon a lone request can be answered.
    HoldOff hold_off_;
    std::uint32_t suspect_segments_ = 0;  // After a fault, this many go by value, which shows whose it is.

    std::uint32_t idle_looks_ = 0;
    std::uint64_t stalled_hazard_ = 0;
    std::uint64_t prod_at_ns_ = 0;
    bool congested_ = false;  // Datagrams have waited their lifetime for room, and are now dropped.

    std::uint32_t node_;
    Peer peer_;
    Introduction hello_{peer_, [this] { release_waiting(); }};
    SharedCopy shared_copy_{peer_};
    Shortcut shortcut_{peer_, shared_copy_};
    BulkChoice bulk_choice_;
    WriteStream write_stream_;
    std::uint32_t consumed_at_last_look_ = 0;
    std::optional<std::uint32_t> stuck_at_;  // Where the peer was when a recall last waited for it in vain.
    Timer write_watch_;
    IntrusiveList<Sender> waiting_;
    Timer datagram_lifetime_;
    PendingTable pending_;
};

}  // namespace anyverbs::nic::local
