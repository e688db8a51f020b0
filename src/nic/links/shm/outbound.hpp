// The requester's end of a channel: the route to one worker.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "nic/base/intrusive_list.hpp"
#include "nic/base/reactor.hpp"
#include "nic/links/shm/active_set.hpp"
#include "nic/links/shm/channel_end.hpp"
#include "nic/links/shm/data_ring.hpp"
#include "nic/links/shm/hold_off.hpp"
#include "nic/links/shm/introductions.hpp"
#include "nic/links/shm/layout.hpp"
#include "nic/links/shm/own_file.hpp"
#include "nic/links/shm/peer_process.hpp"
#include "nic/links/shm/pending_table.hpp"
#include "nic/links/shm/proxy.hpp"
#include "nic/links/shm/route_choice.hpp"
#include "nic/links/shm/shared_copy.hpp"
#include "nic/links/shm/shortcut.hpp"
#include "nic/transport/describe.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::shm {

class ShmLink;
struct Outgoing;

class alignas(apart) Outbound final : public LocalRoute, private Sender {
public:
    // Requests can be queued at once, without waiting for the peer. They go to the worker of `first_qpn`.
    Outbound(ShmLink& link, Outgoing& connection, std::uint32_t first_qpn);
    ~Outbound() override;

    // Once the peer has been met.
    void face_peer() noexcept;

    SendStatus transmit(Transfer& transfer) noexcept override;
    // For multicast: whether a datagram must wait. If so, the requester is kept until it need not.
    bool holds_back(Transfer& transfer) noexcept;

    bool progress(PollMode mode) noexcept { return !is_idle() && !hold_off_.skips(mode) && attend(); }
    // For a peer that has gone: settles all that is outstanding.
    void give_up() noexcept;

    // As those of a Link.
    bool revoke(const Revoked& revoked) noexcept;
    bool recall(std::uint32_t qpn, std::uint64_t since_ns) noexcept;
    // From a timer. Sees whether the peer has stopped, and leaves the active set if nothing has happened since last
    // time.
    void watch() noexcept;
    // Whether a request has left so lately that no card could have brought its answer yet.
    [[nodiscard]] bool has_just_sent() const noexcept;
    [[nodiscard]] bool is_idle() const noexcept { return retired_ == produced_ && awaiting_helper_.empty(); }
    void deactivate() noexcept;

    [[nodiscard]] std::uint64_t channel_offset() const noexcept { return channel_offset_; }
    [[nodiscard]] const std::shared_ptr<ChannelMapping>& mapping() const noexcept { return mapping_; }
    [[nodiscard]] ShmLink& link() const noexcept { return link_; }
    [[nodiscard]] std::uint32_t lane() const noexcept { return lane_; }
    [[nodiscard]] Shortcut& shortcut() noexcept { return shortcut_; }

    std::uint32_t place = inactive;  // In its link's ActiveSet.

private:
    friend LocalRoute;

    static constexpr std::uint32_t prefetch_distance = 8;  // In slots, for a stream.

    // Lets those that wait for room go on, for as long as there is any.
    void run() noexcept override;
    bool find_memory(const Cookie& /*cookie*/, std::uint32_t /*offset*/, std::uint32_t /*length*/,
                     IoVector& /*iov*/) noexcept override {
        return false;
    }
    void notify() noexcept {
        if (rarely(end_.may_be_unwatched() || channel_.dormant.load(std::memory_order_relaxed))) notify_slowly();
    }
    [[gnu::noinline]] void notify_slowly() noexcept;
    void activate() noexcept;
    [[nodiscard]] bool is_too_soon(const Transfer& transfer) const noexcept;
    [[nodiscard]] bool can_take_shortcut() noexcept;
    [[nodiscard]] bool has_choice(const Transfer& transfer) const noexcept;
    // Only where a stop of the peer could not hold the request up. See Inbound::serve_copies() and withdraw_copies().
    [[nodiscard]] bool may_choose_ring(std::uint32_t key) const noexcept {
        return Cancellable::is_restartable() && !has_withdrawn_ && !(is_proxy_ && proxy_.is_still_away(lane_)) &&
               worker_.hooks == nullptr && !channel_.responder.is_inspected.load(std::memory_order_relaxed) &&
               shortcut_.needs_system_call(key) && shortcut_.is_plain(key);
    }
    [[nodiscard]] bool can_put_off_waking() noexcept;
    std::size_t copy_batch(Request& request, std::span<const BatchEntry> batch) noexcept;
    [[gnu::cold, gnu::noinline]] SendStatus await_helper(Transfer& transfer) noexcept;
    [[gnu::cold, gnu::noinline]] bool act_as_proxy() noexcept;
    [[gnu::cold]] void withdraw_copies() noexcept;
    [[gnu::cold, gnu::noinline]] void suspect_stop(std::uint64_t now) noexcept;
    // `is_chosen` says that it could have taken a system call instead.
    SendStatus enqueue(Transfer& transfer, bool is_chosen) noexcept;
    [[nodiscard]] bool could_refer(const Transfer& transfer) const noexcept;
    [[gnu::cold, gnu::noinline]] SendStatus hold(Transfer& transfer) noexcept;
    [[nodiscard]] Slot& next_slot() const noexcept { return channel_.slot(produced_); }

    // These take the place that its bytes would have in the slot, and their length.
    [[nodiscard]] bool has_room(std::uint32_t place_in_slot, std::uint32_t length) const noexcept;
    [[nodiscard]] bool makes_room(std::uint32_t place_in_slot, std::uint32_t length) noexcept;
    std::byte* room_for(Slot& slot, std::uint32_t place_in_slot, std::uint32_t length) const noexcept;
    void take_room(Slot& slot, std::uint32_t place_in_slot, std::uint32_t length) noexcept;
    // For a slot whose request is written. The caller fills in its entry of pending_, and notifies the peer.
    void publish(Slot& slot, std::uint32_t index, std::uint32_t outstanding, bool is_short, Carriage carriage,
                 bool fills_slot) noexcept;
    void notify_of_chosen() noexcept;
    const Cookie& whole_cookie(std::uint32_t index) noexcept;
    void on_datagram_lifetime() noexcept;
    [[gnu::noinline]] bool attend() noexcept;
    [[gnu::cold, gnu::noinline]] void note_nak(Verdict verdict) noexcept;
    [[gnu::noinline]] void retire(Verdict verdict) noexcept;
    void retire_short_sends(std::uint32_t consumed) noexcept;
    [[gnu::noinline]] void release_waiting() noexcept;
    [[gnu::noinline]] void watch_for_stall() noexcept;

    ShmLink& link_;
    Outgoing& connection_;
    Worker& worker_;
    std::uint64_t channel_offset_;
    std::shared_ptr<ChannelMapping> mapping_;
    Channel& channel_;
    std::uint32_t produced_ = 0;
    std::uint32_t retired_ = 0;
    DataRing data_;
    std::uint32_t references_ = 0;
    std::uint32_t answer_time_ns_ = 0;  // An estimate of how soon a lone request can be answered.
    HoldOff hold_off_;
    std::uint32_t suspect_segments_ = 0;  // After a fault, this many go by value, which shows whose it is.

    std::uint32_t idle_looks_ = 0;
    std::uint64_t stalled_hazard_ = 0;
    std::uint64_t prod_at_ns_ = 0;
    bool congested_ = false;      // Datagrams have waited their lifetime for room, and are now dropped.
    bool owes_wake_ = false;      // See can_put_off_waking().
    bool has_withdrawn_ = false;  // And the peer has served nothing since.
    bool is_proxy_ = false;       // The peer was stopped when we last looked.
    std::uint32_t lane_ = 0;
    ChannelEnd end_;
    Introduction hello_;
    SharedCopy shared_copy_{end_, [this] { notify(); }};
    Visits visits_;
    Shortcut shortcut_;
    Proxy proxy_;
    RouteChoice choice_;
    std::uint32_t produced_at_last_watch_ = 0;
    struct {
        std::uint32_t at;  // The oldest outstanding slot.
        std::uint64_t since_ns;
        std::uint64_t next_look_ns;
    } stall_{};
    std::optional<std::uint32_t> stuck_at_;  // Where the peer was when a recall last waited for it in vain.
    std::uint64_t recalled_ns_ = 0;
    IntrusiveList<Sender> waiting_;
    IntrusiveList<Sender> awaiting_helper_;
    Timer datagram_lifetime_;
    PendingTable pending_;
};

inline bool Outbound::has_room(std::uint32_t place_in_slot, std::uint32_t length) const noexcept {
    return !pending_.is_full(produced_ - retired_) &&
           (Slot::carriage_for(place_in_slot, length) == Carriage::in_slot || data_.has_room(length));
}

inline std::byte* Outbound::room_for(Slot& slot, std::uint32_t place_in_slot, std::uint32_t length) const noexcept {
    return Slot::carriage_for(place_in_slot, length) == Carriage::in_slot ? slot.at(place_in_slot)
                                                                          : data_.room_for(length);
}

inline void Outbound::take_room(Slot& slot, std::uint32_t place_in_slot, std::uint32_t length) noexcept {
    slot.place = Slot::carriage_for(place_in_slot, length) == Carriage::in_slot ? place_in_slot
                                                                                : data_.take(length) / cache_line;
}

// The responder is polling the slot, and takes its cache line back between stores that are not close together.
inline void Outbound::publish(Slot& slot, std::uint32_t index, std::uint32_t outstanding, bool is_short,
                              Carriage carriage, bool fills_slot) noexcept {
    const auto show = [&](bool in_stream) {
        slot.form = Slot::Form{carriage, is_short, in_stream, 0};
        slot.recalled.store(false, std::memory_order_relaxed);
        slot.turn.store(index + 1, std::memory_order_release);  // Pairs with the acquire in Inbound::is_next().
        produced_ = index + 1;
    };
    if (outstanding < prefetch_distance) {
        show(false);
        if (outstanding == 0) hold_off_.start(answer_time_ns_);
        return;
    }
    show(true);
    Slot& later = channel_.slot(index + prefetch_distance);
    prefetch_to_write(&later);
    if (fills_slot) prefetch_to_write(later.at(cache_line));
}

}  // namespace anyverbs::nic::shm
