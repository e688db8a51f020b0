// Posted send work: what may be posted, and where it waits for the requester.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "nic/memory/key_table.hpp"
#include "nic/protocol/qp_plan.hpp"
#include "nic/protocol/work.hpp"
#include "nic/queues/completion.hpp"
#include "nic/queues/queue_memory.hpp"

namespace anyverbs::nic {

inline constexpr std::uint32_t max_fast_length = 4096;  // The longest message that takes a fast path.

class SendQueue {
public:
    SendQueue(const Device& device, const QueuePairPlan& plan, std::uint32_t pdn, PlainKeys keys,
              const QueueAllocator* allocator);

    // These return 0 or an errno, which they explain.
    int append(const ibv_send_wr& wr, std::uint32_t qpn) noexcept;
    int append(const ibv_send_wr& wr, const Destination& destination, std::uint32_t qpn) noexcept;
    [[gnu::cold, gnu::noinline, nodiscard]] int refuse_full(std::uint32_t qpn) const noexcept;
    // For a send or a write of one SGE: its bytes if they are few and plain, and the queue has room. Otherwise null.
    template <ShortForm form>
    [[nodiscard]] const std::byte* short_payload(const ibv_send_wr& wr) const noexcept {
        const ibv_sge& sge = *wr.sg_list;
        if (rarely(full())) return nullptr;
        if ((wr.send_flags & IBV_SEND_INLINE) != 0)
            return rarely(sge.length - 1 >= max_inline_) ? nullptr : to_pointer(sge.addr);
        return rarely(form != ShortForm::words && sge.length - 1 >= max_fast_length) ? nullptr
                                                                                     : keys_.find(sge, pdn_, 0);
    }
    [[nodiscard]] ShortWork describe_short(const ibv_send_wr& wr, std::uint32_t length) const noexcept {
        return {head_of(wr.opcode, wr.send_flags | flags_of_all_), length, wr.imm_data, wr.wr.rdma.remote_addr,
                wr.wr.rdma.rkey};
    }
    // For a header and a payload that fit `joined` together. Returns their length, or 0.
    using Joined = std::array<std::byte, 64>;
    [[nodiscard]] std::uint32_t join_two_sges(const ibv_send_wr& wr, Joined& joined) const noexcept;
    // For what a requester has started before it was queued. It keeps its SGE, since a card reads that again for a
    // retry.
    template <ShortForm form>
    void describe_sent(Work& work, const ibv_send_wr& wr, const ShortWork& sent) const noexcept {
        describe_head(work, wr, sent);
        work.immediate = sent.immediate;
        if (form == ShortForm::write) {
            work.remote_address = sent.remote_address;
            work.key = sent.key;
        }
        if ((wr.send_flags & IBV_SEND_INLINE) == 0) return copy_sges(work.sges().data(), wr.sg_list, 1);
        const std::byte* bytes = to_pointer(wr.sg_list->addr);
        if (form != ShortForm::words) return copy_bytes(work.data(), bytes, sent.length);
        std::uint32_t done = 0;
        do {
            std::memcpy(work.data() + done, bytes + done, 8);
            std::atomic_signal_fence(std::memory_order_seq_cst);  // Keeps the compiler from making a call of it.
        } while ((done += 8) != sent.length);
    }
    // All that finished work needs.
    static void describe_head(Work& work, const ibv_send_wr& wr, const ShortWork& sent) noexcept {
        work.wr_id = wr.wr_id;
        std::memcpy(&work.operation, &sent.head, sizeof sent.head);
        work.length = sent.length;
        work.stream = 0;
        work.ring_index = UINT16_MAX;
    }
    void count_sent() noexcept { ++posted_; }
    Work& take_entry() noexcept { return at(posted_++); }
    [[nodiscard]] bool has_plain_flags(const ibv_send_wr& wr) const noexcept {
        return ((wr.send_flags & ~unsigned{IBV_SEND_INLINE}) | flags_of_all_) == IBV_SEND_SIGNALED;
    }
    // The path of an address that needs no closer look. Otherwise null.
    [[nodiscard]] const Path* plain_path(const Destination& destination) const noexcept;
    // For the WQE of an exported ring that has been read into at(posted()).
    void count_from_ring() noexcept { ++posted_, ++released_; }
    // So much unfinished work still leaves an entry for all that the library may post.
    [[nodiscard]] std::uint32_t room_for_ring() const noexcept { return capacity() - depth_; }
    // Takes back what was appended since `posted` was read, before the requester has seen it.
    void truncate(std::uint32_t posted) noexcept { posted_ = posted; }
    void clear() noexcept { released_ = posted_; }
    // Makes room in each entry for a WQE of that length, and adds entries for those of a ring.
    void widen(std::uint32_t longest_wqe);

    // Sets the length of work whose entries add up to `length`, or has it fail.
    void set_length(Work& work, std::uint64_t length, std::uint32_t qpn,
                    std::uint32_t atomic_length = 8) const noexcept;

    // In place of that, for raw packet work whose header, if it has one, is in its place.
    void set_frames(Work& work, Offloads offloads, std::uint64_t length, std::uint32_t qpn) const noexcept;

    // Slots that no polled completion has freed yet.
    [[nodiscard]] std::uint32_t held() const noexcept { return posted_ - released_; }
    [[nodiscard]] bool full() const noexcept { return held() == depth_; }
    [[nodiscard]] std::uint32_t posted() const noexcept { return posted_; }
    [[nodiscard]] std::uint32_t capacity() const noexcept { return mask_ + 1; }
    [[nodiscard]] Work& at(std::uint32_t index) const noexcept {
        return *reinterpret_cast<Work*>(memory_.data() + (index & mask_) * stride_);
    }
    // Where scattered work keeps what it has fetched.
    [[nodiscard]] std::byte* response_of(Work& work) const noexcept {
        return reinterpret_cast<std::byte*>(&work) + stride_ - response_room_;
    }
    [[nodiscard]] std::uint32_t& released() noexcept { return released_; }
    [[nodiscard]] bool owns(const Completion& completion) const noexcept {
        return completion.origin.released == &released_;
    }

private:
    int append_blindly(const ibv_send_wr& wr, std::uint32_t qpn) noexcept;
    int describe_payload(const ibv_send_wr& wr, Work& work, std::uint32_t qpn) const noexcept;
    int describe_frames(const ibv_send_wr& wr, Work& work, std::uint64_t length, std::uint32_t qpn) const noexcept;
    int describe_destination(const Destination& destination, Work& work, std::uint32_t qpn) const noexcept;
    int describe_memory(const ibv_send_wr& wr, Work& work, std::uint32_t qpn) const noexcept;
    [[nodiscard]] int check_plain(const ibv_send_wr& wr, std::uint32_t qpn) const noexcept;

    std::uint32_t posted_ = 0;
    std::uint32_t released_ = 0;
    std::uint32_t depth_;
    std::uint32_t mask_;
    std::uint32_t max_sge_;
    std::uint32_t max_inline_;
    std::uint32_t pdn_;
    std::uint32_t response_room_;
    std::uint32_t max_datagram_;
    std::uint16_t max_tso_header_;
    std::uint16_t header_place_;
    std::size_t stride_;
    std::uint64_t operations_;
    const Caps& caps_;
    PlainKeys keys_;
    TransportType transport_;
    bool inline_writes_;
    unsigned flags_of_all_;  // IBV_SEND_SIGNALED, with sq_sig_all.
    QueueMemory memory_;
};

}  // namespace anyverbs::nic
