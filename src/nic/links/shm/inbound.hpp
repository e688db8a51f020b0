// The responder's end of a channel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "nic/links/shm/active_set.hpp"
#include "nic/links/shm/channel_end.hpp"
#include "nic/links/shm/channel_mapping.hpp"
#include "nic/links/shm/hold_off.hpp"
#include "nic/links/shm/layout.hpp"
#include "nic/links/shm/shared_copy.hpp"
#include "nic/transport/qp_context.hpp"
#include "nic/transport/worker.hpp"

namespace anyverbs::nic::shm {

class ShmLink;

class alignas(apart) Inbound {
public:
    // It is active from the start.
    Inbound(ShmLink& link, PeerProcess& peer, std::shared_ptr<ChannelMapping> mapping, std::uint32_t node,
            std::uint32_t their_worker);
    ~Inbound();

    bool progress(PollMode mode) noexcept {
        if (hold_off_.skips(mode)) return false;
        if (Slot& slot = next_slot(); is_next(slot)) return serve(slot);
        if (++idle_looks_ < looks_in_conversation) {
            prefetch_to_write(&channel_.consumed);  // Takes it back from the requester, before it is needed.
        } else if (rarely(idle_looks_ % looks_before_rest == 0)) {
            rest();
        }
        return shared_copy_.help();
    }

    // Whether more than so many requests wait.
    [[nodiscard]] bool has_more_than(std::uint32_t count) const noexcept {
        return count < Channel::slot_count &&
               channel_.slot(consumed_ + count).turn.load(std::memory_order_relaxed) == consumed_ + count + 1;
    }
    // For a requester that has announced an arrival.
    void wake_up() noexcept;
    void after_proxy() noexcept;
    // For a peer that has gone: serves what it has left.
    void drain() noexcept;
    // Whether the peer has let go of that memory. The caller has made a full fence.
    bool revoke(const Revoked& revoked) noexcept;

    [[nodiscard]] ShmLink& link() const noexcept { return link_; }
    [[nodiscard]] std::uint32_t node() const noexcept { return node_; }

    std::uint32_t place = inactive;  // In its link's ActiveSet.

private:
    // How much one round takes in. The requester hears of it only at the end.
    static constexpr std::uint32_t requests_in_round = 32;
    static constexpr std::uint32_t bytes_in_round = 16 * 1024;

    static constexpr std::uint32_t head_start_ns = 800;
    static constexpr std::uint32_t prefetch_distance = 6;  // In slots, for a stream.
    static constexpr std::uint32_t looks_in_conversation = 256;
    static constexpr std::uint32_t looks_before_rest = 1024;

    [[nodiscard]] Slot& next_slot() const noexcept { return channel_.slot(consumed_); }
    [[nodiscard]] bool is_next(const Slot& slot) const noexcept {
        // Pairs with the release in Outbound::publish().
        return slot.turn.load(std::memory_order_acquire) == consumed_ + 1;
    }
    [[nodiscard]] bool has_request() const noexcept { return is_next(next_slot()); }
    [[gnu::cold, gnu::noinline]] void rest() noexcept;
    std::byte* payload_of(Slot& slot) noexcept;
    void prefetch(std::uint32_t index, bool both_lines) const noexcept {
        Slot& slot = channel_.slot(index);
        prefetch_to_read(&slot);
        if (both_lines) prefetch_to_read(slot.at(cache_line));
    }
    void prefetch_payloads() const noexcept;

    [[gnu::noinline]] bool serve(Slot& slot) noexcept;
    [[gnu::noinline]] bool serve_round() noexcept;
    [[gnu::noinline]] bool serve_copies() noexcept;
    bool serve_copy(Slot& slot, const Request& request, const Cancellable& guard) noexcept;
    template <bool is_words>
    [[gnu::noinline]] std::uint32_t serve_run(QpContext& target, std::uint32_t most, std::uint32_t budget) noexcept;
    bool serve_fast(const Slot& slot, const std::byte* bytes) const noexcept;
    enum class Served : std::uint8_t { yes, needs_all_workers, by_proxy };
    [[gnu::noinline]] Served serve_in_full(Slot& slot, std::byte* bytes, bool has_all) noexcept;
    [[gnu::cold, gnu::noinline]] void serve_with_all_workers() noexcept;
    [[gnu::cold, gnu::noinline]] bool yield_to_proxy() noexcept;
    void acknowledge() noexcept;
    [[gnu::cold, gnu::noinline]] void acknowledge_late() noexcept;
    [[nodiscard]] bool can_be_taken_over() const noexcept;
    [[nodiscard]] bool is_interruptible(const Request& request) const noexcept;
    Verdict copy_long(const Request& request, const Slot& slot, std::byte* bytes) noexcept;
    int pull(const Request& request, const IoVector& memory, std::size_t tail, std::uint64_t source,
             const Hazard& hazard) noexcept;

    Channel& channel_;
    Worker& worker_;
    std::uint32_t consumed_;
    std::uint32_t idle_looks_ = 0;
    std::uint32_t tag_;
    std::uint32_t open_size_ = Channel::narrow_size;
    std::uint32_t node_;
    bool was_taken_over_ = false;
    HoldOff hold_off_;
    ChannelEnd end_;
    SharedCopy shared_copy_{end_, [this] { end_.notify(); }};
    std::uint64_t dormant_since_ns_ = 0;
    ShmLink& link_;
    std::shared_ptr<ChannelMapping> mapping_;
};

inline std::byte* Inbound::payload_of(Slot& slot) noexcept {
    if (slot.form.carriage == Carriage::in_data && rarely(slot.place * cache_line + slot.request.length > open_size_)) {
        mapping_->widen();
        open_size_ = Channel::data_size;
    }
    return channel_.payload_of(slot);
}

}  // namespace anyverbs::nic::shm
