#include "nic/profiles/efa/work_rings.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <memory>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/profiles/efa/send_entry.hpp"

namespace anyverbs::nic::efa {
namespace {

// Pairs with the program's barrier between writing the entries and ringing.
std::uint16_t count_in(const WorkRings::Ring& ring) noexcept {
    return static_cast<std::uint16_t>(std::atomic_ref(*ring.doorbell).load(std::memory_order_acquire));
}

std::size_t pages_for(const WorkRings::Ring& ring) noexcept {
    return round_up(std::size_t{ring.count} * ring.entry_size, page_size());
}

const std::byte* entry_at(const WorkRings::Ring& ring, std::uint32_t index) noexcept {
    return ring.entries + std::size_t{index & (ring.count - 1)} * ring.entry_size;
}

std::uint32_t send_entry_size(const QpContext& owner) noexcept {
    const bool is_wide = has_wide_entries(owner.attributes().cap.max_inline_data, owner.options().inline_writes);
    return is_wide ? sizeof(SendEntry) : SendEntry::narrow_length;
}

}  // namespace

WorkRings& WorkRings::of(QueuePair& queue_pair) {
    const Exclusive all(queue_pair.core());
    queue_pair.check_not_inherited();
    if (queue_pair.rings() == nullptr) {
        queue_pair.send_queue().widen(caps.max_inline);
        queue_pair.core().workers.place_with_doorbells(queue_pair);
        auto rings = std::make_unique<WorkRings>(queue_pair);
        queue_pair.use_rings(*rings);
        queue_pair.vendor_rings = std::move(rings);
    }
    return static_cast<WorkRings&>(*queue_pair.rings());
}

WorkRings::WorkRings(QpContext& owner)
    : owner_(owner),
      sends_{.entry_size = send_entry_size(owner), .count = std::max(owner.attributes().cap.max_send_wr, 1U)},
      receives_{.entry_size = sizeof(ReceiveEntry),
                .count = std::bit_ceil(owner.attributes().cap.max_recv_wr * owner.attributes().cap.max_recv_sge)},
      memory_(pages_for(sends_) + pages_for(receives_)) {
    Doorbells& all = owner.core().doorbells;
    registers_.emplace(all, Registers::Size::small);
    sends_.entries = &memory_[0];
    sends_.doorbell = registers_->word_at(0);
    receives_.entries = &memory_[pages_for(sends_)];
    receives_.doorbell = registers_->word_at(apart);
    doorbell_.emplace(all, sends_.doorbell, Doorbell::Kind::counting, [this](std::uint32_t) { on_doorbell(); });
}

void WorkRings::close() noexcept {
    doorbell_.reset();
    registers_.reset();
}

void WorkRings::rewind() noexcept {
    next_send_ = rung_end_ = next_receive_ = 0;
    doorbell_->clear();
    std::atomic_ref(*receives_.doorbell) = 0;
}

void WorkRings::read_record() noexcept { rung_end_ = count_in(sends_); }

void WorkRings::on_doorbell() noexcept {
    read_record();
    if (owner_.state() >= IBV_QPS_RTS) return owner_.requester().run();
    explain("qp {:#x}: its doorbell was rung before RTS, and the work waits until then", owner_.number());
}

// Each entry is copied first, so that the program cannot change it between the checks and the use.
bool WorkRings::fetch(std::uint32_t outstanding) noexcept {
    SendQueue& queue = owner_.send_queue();
    const std::uint32_t first = queue.posted();
    for (; next_send_ != rung_end_ && outstanding <= sends_.count; ++outstanding) {
        SendEntry entry{};
        std::memcpy(&entry, entry_at(sends_, next_send_), sends_.entry_size);
        Work& work = queue.at(queue.posted());
        if (outstanding + static_cast<std::uint16_t>(rung_end_ - next_send_) > sends_.count) {
            reject_entry(entry, owner_, "the doorbell counts more unfinished entries than the ring has", work);
            next_send_ = rung_end_;
        } else {
            read_entry(entry, {sends_.entry_size, (next_send_ & sends_.count) != 0}, owner_, work);
            ++next_send_;
        }
        queue.count_from_ring();
    }
    return owner_.note_fetched(first);
}

std::uint32_t WorkRings::unread() const noexcept {
    return registers_ ? static_cast<std::uint16_t>(count_in(receives_) - next_receive_) : 0;
}

void WorkRings::read(Receive& receive) noexcept {
    const std::uint32_t room = owner_.attributes().cap.max_recv_sge;
    std::uint32_t count = 0;
    ReceiveEntry entry{};
    receive.num_sge = 0;
    for (std::uint32_t left = unread(); left != 0 && (entry.key_and_marks & ReceiveEntry::last) == 0; --left, ++count) {
        std::memcpy(&entry, entry_at(receives_, next_receive_++), sizeof entry);
        receive.num_sge = static_cast<std::uint8_t>(std::min(count + 1, room));
        if (count < room)
            receive.sges()[count] = {entry.address, entry.length,
                                     owner_.core().keys.lengthen(entry.key_and_marks & low_24_bits)};
    }
    receive.wr_id = entry.request_id;
    if (count > room || (entry.key_and_marks & ReceiveEntry::last) == 0) {
        explain("qp {:#x}: the receive with req_id {} has no entry marked as the last within its max_recv_sge of {}",
                owner_.number(), entry.request_id, room);
    }
}

}  // namespace anyverbs::nic::efa
