#include "nic/profiles/efa/completion_ring.hpp"

#include <endian.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <cstring>
#include <memory>
#include <utility>

#include "nic/base/refusal.hpp"
#include "nic/profiles/efa/address_numbers.hpp"

namespace anyverbs::nic::efa {
namespace {

constexpr std::uint32_t index_bits = 0xffff;  // These three are of the doorbell.
constexpr std::uint32_t unused_bits = 0x1fff0000;
constexpr std::uint32_t arming_bit = 1U << 31;

void describe_receive(const Core& core, const Completion& completion, CompletionEntry& entry) noexcept {
    const ibv_wc& wc = completion.wc;
    const bool is_write = wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
    entry.head.flags = CompletionEntry::of_receive |
                       (completion.origin.unsolicited ? CompletionEntry::unsolicited : 0) |
                       ((wc.wc_flags & IBV_WC_WITH_IMM) != 0 ? CompletionEntry::with_immediate : 0) |
                       static_cast<unsigned>(is_write ? RingOperation::write : RingOperation::send)
                           << CompletionEntry::operation_shift;
    if (wc.status != IBV_WC_SUCCESS) return;
    entry.length = static_cast<std::uint16_t>(wc.byte_len);
    entry.address_number = wc.slid;
    entry.source = static_cast<std::uint16_t>(wc.src_qp);
    entry.immediate = be32toh(wc.imm_data);
    if (is_write) {
        entry.length_high = static_cast<std::uint16_t>(wc.byte_len >> 16);
    } else if (wc.slid == unknown_address_number) {
        entry.source_gid = gid_of(core, completion.origin.address_number).value_or(ibv_gid{});
    }
}

}  // namespace

CompletionRing& CompletionRing::of(CompletionQueue& queue) {
    const Exclusive all(queue.core());
    if (!queue.is_exported()) {
        queue.core().workers.place_with_doorbells(queue);
        queue.ring = std::make_unique<CompletionRing>(queue);
        queue.export_ring();
        queue.ignore_overrun();
    }
    return static_cast<CompletionRing&>(*queue.ring);
}

void CompletionRing::place(CompletionQueue& queue, const DmaBufPart& part, void* shown) {
    PinnedMemory memory(queue.core(), part, true);
    const std::size_t needed = queue.handle.cqe * sizeof(CompletionEntry);
    if (part.length < needed || part.offset % sizeof(CompletionEntry) != 0) {
        refuse(EINVAL, "{} entries need {} bytes at a multiple of 32, and ext_mem_dmabuf has {} from offset {}",
               queue.handle.cqe, needed, part.length, part.offset);
    }
    CompletionRing& ring = of(queue);
    const Exclusive all(queue.core());
    ring.programs_.emplace(std::move(memory)).pin(queue.registry());
    ring.shown_ = shown;
}

CompletionRing::CompletionRing(CompletionQueue& owner)
    : owner_(owner), count_(static_cast<std::uint32_t>(owner.handle.cqe)), entries_(count_) {
    Doorbells& all = owner.core().doorbells;
    registers_.emplace(all, Registers::Size::small);
    if (owner.has_channel())
        doorbell_.emplace(all, doorbell(), Doorbell::Kind::counting, [this](std::uint32_t word) { on_doorbell(word); });
}

void CompletionRing::close() noexcept {
    doorbell_.reset();
    registers_.reset();
}

// Programs also store to it after polling, which may have overwritten a request that we never saw. Its event would be
// due.
void CompletionRing::on_doorbell(std::uint32_t word) noexcept {
    if ((word & arming_bit) == 0) return owner_.raise_doubtful_event();
    doorbell_->replace(word, unused_bits);
    owner_.arm_through_ring(word, index_bits, false);
}

void CompletionRing::write(std::uint32_t index, const Completion& completion, const HeldPayload& /*payload*/,
                           bool /*solicited*/) noexcept {
    CompletionEntry entry{
        .head = {static_cast<std::uint16_t>(completion.wc.wr_id), static_cast<std::uint8_t>(completion.wc.vendor_err)},
        .queue_pair = static_cast<std::uint16_t>(completion.wc.qp_num)};
    if (completion.is_receive()) {
        describe_receive(owner_.core(), completion, entry);
    } else {
        entry.head.flags = CompletionEntry::of_send | completion.origin.ring_opcode << CompletionEntry::operation_shift;
    }
    if ((index & count_) == 0) entry.head.flags |= CompletionEntry::phase;
    constexpr std::uint32_t head = sizeof entry.head;
    const auto put_rest = [&](std::byte* place) {
        std::memcpy(place, reinterpret_cast<const std::byte*>(&entry) + head, sizeof entry - head);
    };
    // Pairs with the program's barrier after it has seen the phase.
    const auto put_head = [&](std::byte* place) {
        std::atomic_ref(*reinterpret_cast<std::uint32_t*>(place))
            .store(std::bit_cast<std::uint32_t>(entry.head), std::memory_order_release);
    };
    const std::size_t offset = (index & (count_ - 1)) * sizeof entry;
    if (programs_) {
        programs_->change(offset + head, sizeof entry - head, put_rest);
        return programs_->change(offset, head, put_head);
    }
    std::byte* place = reinterpret_cast<std::byte*>(&entries_[0]) + offset;
    put_rest(place + head);
    put_head(place);
}

}  // namespace anyverbs::nic::efa
