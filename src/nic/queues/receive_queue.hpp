// Posted receives, of one queue pair or shared. Messages take them in order, but may finish with them in any order.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "nic/base/refusal.hpp"
#include "nic/memory/io_vector.hpp"
#include "nic/protocol/directory.hpp"
#include "nic/queues/completion.hpp"
#include "nic/queues/completion_buffer.hpp"

namespace anyverbs::nic {

struct Receive {
    std::uint64_t wr_id;
    std::uint32_t next;
    std::uint8_t num_sge;
    std::uint8_t slots;  // Zero if the program wrote it to an exported ring.
    std::uint16_t ring_index;

    // The scatter list follows it in the queue's memory.
    [[nodiscard]] std::span<ibv_sge> sges() noexcept { return {reinterpret_cast<ibv_sge*>(this + 1), num_sge}; }
};

// A ring in a vendor's format, to which the program writes receives itself.
class ReceiveSource {
public:
    // As if so many receives had been posted and taken.
    virtual void start_after(std::uint32_t receives) noexcept = 0;
    // Receives that the program has written, and that have not been read, or else their entries.
    [[nodiscard]] virtual std::uint32_t unread() const noexcept = 0;
    // How many of those it has room for.
    [[nodiscard]] virtual std::uint32_t capacity() const noexcept = 0;
    // The index that the completion of the next receive will give, whether that is read or shown.
    [[nodiscard]] virtual std::uint16_t position() const noexcept = 0;
    // Fills in the next one's scatter list, and its wr_id if the format has one.
    virtual void read(Receive& receive) noexcept = 0;
    // For a receive that the library has posted, when none is unread.
    virtual void show(std::span<const ibv_sge> list) noexcept = 0;

protected:
    ~ReceiveSource() = default;
};

// The receives that wait. A proxy reads this, and the entries, from a process that may have stopped at any instruction
// of a post. So a receive is counted only once it is whole and linked.
struct ReceiveList {
    std::byte* entries;
    std::size_t stride;
    ReceiveSource* ring = nullptr;
    std::uint32_t pdn;
    std::uint32_t waiting = 0;
    std::uint32_t oldest = 0;
    // Those of `waiting` that a proxy has used, and the last of them.
    struct Claims {
        std::uint32_t count;
        std::uint32_t last;
    } claims{};
};

class ReceiveQueue {
public:
    ReceiveQueue(const Caps& caps, std::uint32_t pdn, const QueueAllocator* allocator, QueueMemory::Purpose purpose,
                 std::uint32_t depth, std::uint32_t max_sge)
        : caps_(caps),
          depth_(depth),
          max_sge_(max_sge),
          min_sge_(caps.min_recv_sge),
          memory_(allocator, purpose, depth * stride_for(max_sge)),
          list_{.entries = memory_.data(), .stride = stride_for(max_sge), .pdn = pdn} {}

    [[nodiscard]] ReceiveList& list() noexcept { return list_; }

    // Posts the chain up to the first receive that it cannot take, and returns that one.
    ibv_recv_wr* post(ibv_recv_wr* chain) noexcept {
        if (rarely(list_.ring != nullptr)) return post_and_show(chain);
        while (chain != nullptr && append(*chain)) {
            chain = chain->next;
            if (!rarely(chain != nullptr)) break;
        }
        return chain;
    }
    // For one receive of one entry, in a queue that takes such and has no ring. Declines anything else, having done
    // nothing.
    bool post_fast(const ibv_recv_wr& wr) noexcept {
        if (rarely(wr.next != nullptr) || rarely(wr.num_sge != 1) || rarely(outstanding() == depth_)) return false;
        append_unchecked(wr, 1);
        return true;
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
        return *reinterpret_cast<Receive*>(list_.entries + index * list_.stride);
    }
    [[nodiscard]] std::uint32_t waiting() const noexcept {
        return list_.waiting + (list_.ring != nullptr ? list_.ring->unread() : 0);
    }
    // Without those that are still in the ring.
    [[nodiscard]] std::uint32_t fetched() const noexcept { return list_.waiting; }
    [[nodiscard]] std::uint32_t outstanding() const noexcept { return posted_ - released_; }
    [[nodiscard]] const std::uint32_t& released() const noexcept { return released_; }
    [[nodiscard]] std::uint32_t depth() const noexcept { return depth_; }
    [[nodiscard]] std::uint32_t max_sge() const noexcept { return max_sge_; }
    [[nodiscard]] bool owns(const Completion& completion) const noexcept {
        return completion.origin.released == &released_;
    }

    // Whether a receive waits here or in the ring.
    [[nodiscard]] bool has_any() noexcept { return !rarely(list_.waiting == 0) || fetch(); }
    // If one does: the first entry of the oldest, or null.
    [[nodiscard]] const ibv_sge* next_entry() const noexcept {
        return rarely(at(list_.oldest).num_sge == 0) ? nullptr : at(list_.oldest).sges().data();
    }
    // After next_entry() has given one: whether another follows it.
    [[nodiscard]] bool has_second_entry() const noexcept { return at(list_.oldest).num_sge > 1; }
    // The oldest receive, or no_receive.
    std::uint32_t take() noexcept { return has_any() ? take_fetched() : no_receive; }
    std::uint32_t take_fetched() noexcept {
        --list_.waiting;
        return std::exchange(list_.oldest, at(list_.oldest).next);
    }
    // Takes and ends up to `most` that have been fetched, for as long as `use(count, receive)` is true. Returns how
    // many.
    template <class Use>
    std::uint32_t use_oldest(std::uint32_t most, Use use) noexcept {
        std::byte* const entries = list_.entries;
        const std::size_t stride = list_.stride;
        std::uint32_t index = list_.oldest;
        std::uint32_t count = 0;
        Receive* last = nullptr;
        for (const std::uint32_t end = std::min(most, list_.waiting); count != end; ++count) {
            auto* receive = reinterpret_cast<Receive*>(entries + index * stride);
            if (!use(count, *receive)) break;
            last = receive;
            index = receive->next;
        }
        if (rarely(last == nullptr)) return 0;
        last->next = std::exchange(free_, std::exchange(list_.oldest, index));
        list_.waiting -= count;
        return count;
    }
    // One that waits, and is nearly always the oldest.
    void take(std::uint32_t index) noexcept;
    // For a message that was abandoned half way.
    void put_back(std::uint32_t index) noexcept {
        at(index).next = std::exchange(list_.oldest, index);
        if (list_.waiting++ == 0) newest_ = index;
    }
    // Ends a taken receive with a completion. False if the completion queue has overrun.
    template <class Fill>
    bool complete(std::uint32_t index, CompletionBuffer& completions, bool solicited, Fill fill) noexcept {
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
    bool complete_none(CompletionBuffer& completions, Fill fill) noexcept {
        return completions.push(released_, 0, false, fill);
    }
    bool fail(std::uint32_t index, CompletionBuffer& completions, ibv_wc_status status, std::uint32_t qpn) noexcept;
    void clear() noexcept {
        posted_ = released_ = list_.waiting = never_used_ = 0;
        free_ = no_receive;
    }
    // From now on, receives also come from the ring, and those of the library are shown there.
    void use_ring(ReceiveSource& ring) noexcept;
    [[nodiscard]] bool has_ring() const noexcept { return list_.ring != nullptr; }

private:
    [[gnu::noinline]] ibv_recv_wr* post_and_show(ibv_recv_wr* chain) noexcept;
    [[gnu::noinline]] bool fetch() noexcept;
    [[nodiscard]] bool has_free_entry() const noexcept { return free_ != no_receive || never_used_ != depth_; }
    static std::size_t stride_for(std::uint32_t max_sge) noexcept {
        return sizeof(Receive) + max_sge * sizeof(ibv_sge);
    }

    template <class Fill>
    [[gnu::always_inline]] void enqueue(Fill fill) noexcept {
        const bool is_fresh = rarely(free_ == no_receive);
        const std::uint32_t index = is_fresh ? never_used_++ : free_;
        Receive& receive = at(index);
        if (!is_fresh) free_ = receive.next;
        const std::uint32_t before = list_.waiting;
        (before == 0 ? list_.oldest : at(newest_).next) = index;
        newest_ = index;
        fill(receive);
        std::atomic_signal_fence(std::memory_order_release);  // For a proxy, which finds us stopped.
        list_.waiting = before + 1;
    }
    bool append(const ibv_recv_wr& wr) noexcept {
        const auto count = static_cast<std::uint32_t>(wr.num_sge);
        if (rarely(outstanding() == depth_ || count > max_sge_ || count < min_sge_)) return false;
        append_unchecked(wr, count);
        return true;
    }
    [[gnu::always_inline]] void append_unchecked(const ibv_recv_wr& wr, std::uint32_t count) noexcept {
        enqueue([&](Receive& receive) {
            receive.wr_id = wr.wr_id;
            receive.num_sge = static_cast<std::uint8_t>(count);
            receive.slots = 1;
            receive.ring_index = static_cast<std::uint16_t>(posted_);
            copy_sges(receive.sges().data(), wr.sg_list, count);
        });
        ++posted_;
    }

    const Caps& caps_;
    std::uint32_t depth_;
    std::uint32_t max_sge_;
    std::uint32_t min_sge_;
    QueueMemory memory_;
    ReceiveList list_;
    std::uint32_t posted_ = 0;
    std::uint32_t released_ = 0;
    std::uint32_t newest_ = 0;
    std::uint32_t free_ = no_receive;
    std::uint32_t never_used_ = 0;  // Entries from here on have not been touched, and so take no memory.
};

}  // namespace anyverbs::nic
