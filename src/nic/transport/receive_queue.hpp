// Posted receives, of one queue pair or shared. Messages take them in order, but may finish with them in any order.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <span>

#include "nic/memory/pieces.hpp"
#include "nic/mlx5/receive_ring.hpp"
#include "nic/objects/completion_queue.hpp"
#include "nic/objects/domains.hpp"

namespace anyverbs::nic {

inline constexpr std::uint32_t no_receive = UINT32_MAX;

struct Receive {
    std::uint64_t wr_id;
    std::uint32_t next;
    std::uint8_t entry_count;
    std::uint8_t slots;  // Zero if the program wrote it to an exported ring.
    std::uint16_t ring_index;

    // The scatter list follows it in the queue's memory.
    [[nodiscard]] std::span<ibv_sge> entries() noexcept { return {reinterpret_cast<ibv_sge*>(this + 1), entry_count}; }
    [[nodiscard]] std::uint64_t capacity() noexcept {
        std::uint64_t sum = 0;
        for (const ibv_sge& entry : entries()) sum += entry.length;
        return sum;
    }
};

class ReceiveQueue {
public:
    ReceiveQueue(ProtectionDomain* domain, QueueMemory::Purpose purpose, std::uint32_t depth, std::uint32_t max_entries)
        : depth_(depth),
          max_entries_(max_entries),
          stride_(sizeof(Receive) + max_entries * sizeof(ibv_sge)),
          memory_(domain, purpose, depth * stride_) {}

    // Posts the chain up to the first receive that it cannot take, and returns that one.
    ibv_recv_wr* post(ibv_recv_wr* chain) noexcept {
        if (rarely(ring_ != nullptr)) return post_and_show(chain);
        while (chain != nullptr && append(*chain)) {
            chain = chain->next;
            if (!rarely(chain != nullptr)) break;
        }
        return chain;
    }
    // For one receive of one entry. Declines anything else, having done nothing.
    bool post_at_once(const ibv_recv_wr& wr) noexcept {
        return !rarely(wr.next != nullptr || wr.num_sge != 1 || ring_ != nullptr) && append(wr, 1);
    }
    // As post(), for a queue without a ring, which calls `posted` with the index of each.
    template <class Posted>
    ibv_recv_wr* post_each(ibv_recv_wr* chain, Posted posted) noexcept {
        for (; chain != nullptr && append(*chain); chain = chain->next) posted(newest_);
        return chain;
    }
    // The errno for a receive that it could not take. `kind` and `number` name the queue in the explanation.
    [[gnu::cold, gnu::noinline]] int refuse(const ibv_recv_wr& wr, const char* kind,
                                            std::uint32_t number) const noexcept;

    [[nodiscard]] Receive& at(std::uint32_t index) const noexcept {
        return *reinterpret_cast<Receive*>(memory_.data() + index * stride_);
    }
    [[nodiscard]] std::uint32_t waiting() const noexcept { return waiting_ + (ring_ != nullptr ? ring_->unread() : 0); }
    [[nodiscard]] std::uint32_t outstanding() const noexcept { return posted_ - released_; }
    [[nodiscard]] std::uint32_t depth() const noexcept { return depth_; }
    [[nodiscard]] std::uint32_t max_entries() const noexcept { return max_entries_; }
    [[nodiscard]] bool owns(const Completion& completion) const noexcept {
        return completion.origin.released == &released_;
    }

    // Whether a receive waits here. The first also looks in the ring.
    [[nodiscard]] bool has_any() noexcept { return !rarely(waiting_ == 0) || fetch(); }
    [[nodiscard]] bool has_fetched() const noexcept { return waiting_ != 0; }
    // If one does: the first entry of the oldest, or null.
    [[nodiscard]] const ibv_sge* next_entry() const noexcept {
        return rarely(at(oldest_).entry_count == 0) ? nullptr : at(oldest_).entries().data();
    }
    // After next_entry() has given one: whether another follows it.
    [[nodiscard]] bool has_second_entry() const noexcept { return at(oldest_).entry_count > 1; }
    // The oldest receive, or no_receive.
    std::uint32_t take() noexcept { return has_any() ? take_fetched() : no_receive; }
    std::uint32_t take_fetched() noexcept {
        --waiting_;
        return std::exchange(oldest_, at(oldest_).next);
    }
    // For a message that was abandoned half way.
    void put_back(std::uint32_t index) noexcept {
        at(index).next = std::exchange(oldest_, index);
        if (waiting_++ == 0) newest_ = index;
    }
    // Ends a taken receive with a completion. False if the completion queue has overrun.
    template <class Fill>
    bool complete(std::uint32_t index, CompletionQueue& completions, bool solicited, Fill fill) noexcept {
        Receive& receive = at(index);
        receive.next = std::exchange(free_, index);
        return completions.push(released_, receive.slots, solicited, [&](ibv_wc& wc, Origin& origin) {
            wc.wr_id = receive.wr_id;
            wc.opcode = IBV_WC_RECV;
            origin.ring_index = receive.ring_index;
            fill(wc, origin);
        });
    }
    // A completion that takes no receive.
    template <class Fill>
    bool complete_none(CompletionQueue& completions, Fill fill) noexcept {
        return completions.push(released_, 0, false, fill);
    }
    bool fail(std::uint32_t index, CompletionQueue& completions, ibv_wc_status status, std::uint32_t qpn) noexcept;
    void clear() noexcept {
        posted_ = released_ = waiting_ = never_used_ = 0;
        free_ = no_receive;
    }
    // From now on, receives also come from the ring, and those of the library are shown there.
    void use_ring(mlx5::ReceiveRing& ring) noexcept;
    // EFA's device never sees a receive that has none.
    void require_an_entry() noexcept { least_entries_ = 1; }
    [[nodiscard]] bool has_ring() const noexcept { return ring_ != nullptr; }

private:
    [[gnu::noinline]] ibv_recv_wr* post_and_show(ibv_recv_wr* chain) noexcept;
    [[gnu::noinline]] bool fetch() noexcept;
    [[nodiscard]] bool has_free_entry() const noexcept { return free_ != no_receive || never_used_ != depth_; }
    Receive& enqueue() noexcept {
        const std::uint32_t index = rarely(free_ == no_receive) ? never_used_++ : std::exchange(free_, at(free_).next);
        (waiting_++ == 0 ? oldest_ : at(newest_).next) = index;
        newest_ = index;
        return at(index);
    }
    bool append(const ibv_recv_wr& wr) noexcept { return append(wr, static_cast<std::uint32_t>(wr.num_sge)); }
    [[gnu::always_inline]] bool append(const ibv_recv_wr& wr, std::uint32_t count) noexcept {
        if (rarely(posted_ - released_ == depth_ || count > max_entries_ || count < least_entries_)) return false;
        Receive& receive = enqueue();
        receive.wr_id = wr.wr_id;
        receive.entry_count = static_cast<std::uint8_t>(count);
        receive.slots = 1;
        receive.ring_index = static_cast<std::uint16_t>(posted_);
        copy_entries(receive.entries().data(), wr.sg_list, count);
        ++posted_;
        return true;
    }

    std::uint32_t depth_;
    std::uint32_t max_entries_;
    std::uint32_t least_entries_ = 0;
    std::size_t stride_;
    QueueMemory memory_;
    mlx5::ReceiveRing* ring_ = nullptr;
    std::uint32_t posted_ = 0;
    std::uint32_t released_ = 0;
    std::uint32_t waiting_ = 0;
    std::uint32_t oldest_ = 0;
    std::uint32_t newest_ = 0;
    std::uint32_t free_ = no_receive;
    std::uint32_t never_used_ = 0;  // Entries from here on have not been touched, and so take no memory.
};

}  // namespace anyverbs::nic
