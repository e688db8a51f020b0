#include "nic/queues/completion_buffer.hpp"

#include <array>
#include <cerrno>
#include <new>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {

CompletionBuffer::Storage::Storage(const QueueAllocator* allocator, std::uint32_t most, std::uint32_t payload_room)
    : capacity(most),
      entries(allocator, QueueMemory::Purpose::completion_queue, places_for(most) * sizeof(Completion)),
      payloads(nullptr, QueueMemory::Purpose::completion_queue,
               payload_room != 0 ? places_for(most) * sizeof(HeldPayload) : 0) {}

CompletionBuffer::CompletionBuffer(const QueueAllocator* allocator, std::uint32_t capacity, std::uint32_t payload_room)
    : capacity_(capacity),
      mask_(places_for(capacity) - 1),
      payload_room_(payload_room),
      storage_(allocator, capacity, payload_room) {}

void CompletionBuffer::check_room_in(const Storage& other) const {
    if (is_exported()) refuse(EOPNOTSUPP, "cq {:#x} is exported, and its ring cannot move. Resize it first", number_);
    if (capacity_ == 0) refuse(EINVAL, "cq {:#x} has overrun, and can only be destroyed", number_);
    if (size() > other.capacity)
        refuse(EINVAL, "{} completions do not fit in {} entries. Poll them first", size(), other.capacity);
}

void CompletionBuffer::move_to(Storage& other) noexcept {
    const std::uint32_t mask = places_for(other.capacity) - 1;
    for (std::uint32_t index = head_; index != tail_; ++index) {
        reinterpret_cast<Completion*>(other.entries.data())[index & mask] = at(index);
        if (at(index).origin.held != 0)
            reinterpret_cast<HeldPayload*>(other.payloads.data())[index & mask] = payload(index);
    }
    storage_.entries.swap(other.entries);
    storage_.payloads.swap(other.payloads);
    capacity_ = storage_.capacity = other.capacity;
    mask_ = mask;
}

void CompletionBuffer::deliver_payloads() noexcept {
    mark_destroyed();
    // The parent delivers its own, perhaps to memory that we share.
    for (std::uint32_t index = tail_ - std::min(unpolled(), tail_ - inherited_end_); index != tail_; ++index) {
        std::uint8_t& length = at(index).origin.held;
        // A program that has posted to a ring takes the payload by itself, and may have reused the buffer since.
        if (is_exported() && at(index).origin.slots == 0) continue;
        if (length != 0 && length != Origin::orphaned && payload(index).deliver(length)) length = 0;
    }
}

void CompletionBuffer::fail_delivery(std::uint32_t index) noexcept {
    ibv_wc& wc = at(index).wc;
    wc.status = IBV_WC_LOC_PROT_ERR;
    if (!payload(index).is_misdirected()) return explain(memory_gone_cause, wc.qp_num);
    explain(
        "qp {:#x}: {} bytes came in the completion, for a buffer whose address is not its place in this process. "
        "On hardware the poll would crash. Use MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE or MLX5_SCATTER_TO_CQE=0",
        wc.qp_num, at(index).origin.held);
}

void CompletionBuffer::purge(const std::function<bool(const Completion&)>& matches) noexcept {
    release_polled();
    finish_purges();
    std::uint32_t kept = head_;
    for (std::uint32_t index = head_; index != tail_; ++index) {
        Completion& entry = at(index);
        if (matches(entry)) {
            entry.release_slots();
            entry.origin.released = &slots_of_nobody_;
            if (!is_exported()) {
                // Positions after it move up with the entries.
                for (std::uint32_t* end : {&announced_end_, &urgent_end_})
                    *end -= *end - kept - 1 < tail_ - kept ? 1 : 0;
                continue;
            }
        }
        if (entry.origin.held != 0 && payload_room_ != 0) payload(kept) = payload(index);
        at(kept++) = entry;
    }
    tail_ = kept;
}

bool CompletionBuffer::purge_later(const std::uint32_t& released) noexcept {
    constexpr std::uint32_t quickly_searched = 256;
    if (size() <= quickly_searched || is_exported()) return false;
    try {
        if (!destroyed_) destroyed_ = std::make_unique<Destroyed>();
        (*destroyed_)[&released] = tail_;
        return true;
    } catch (const std::bad_alloc&) {
        return false;
    }
}

void CompletionBuffer::purge_destroyed() noexcept {
    mark_destroyed();
    destroyed_.reset();
    purge([this](const Completion& entry) { return entry.origin.released == &slots_of_nobody_; });
}

// It frees nothing, since a hook in libc calls it.
void CompletionBuffer::mark_destroyed() noexcept {
    if (!destroyed_) return;
    for (std::uint32_t index = head_; index != tail_; ++index) {
        const auto found = destroyed_->find(at(index).origin.released);
        if (found != destroyed_->end() && index - head_ < found->second - head_)
            at(index).origin = {.released = &slots_of_nobody_};
    }
}

void CompletionBuffer::orphan(std::uint32_t qpn) noexcept {
    release_polled();
    for (std::uint32_t index = head_; index != tail_; ++index) {
        if (at(index).wc.qp_num == qpn) at(index).origin = {.released = &slots_of_nobody_, .held = Origin::orphaned};
    }
}

bool CompletionBuffer::make_room() noexcept {
    finish_purges();
    if (size() < capacity_) return true;
    // What the program has read from the ring itself frees no slot of a work queue, as on hardware.
    if (const std::uint32_t read = is_exported() ? (ring_->consumed() - head_) & low_24_bits : 0;
        capacity_ != 0 && read != 0 && read <= size()) {
        head_ += read;
        return true;
    }
    if (ignore_overrun_) {
        const std::uint32_t oldest = head_.load(std::memory_order_relaxed);
        at(oldest).release_slots();
        head_.store(oldest + 1, std::memory_order_relaxed);
        return true;
    }
    if (capacity_ != 0) {
        const Line cause = describe_overrun();
        capacity_ = 0;
        explain("{}", cause.view());
        on_overrun(cause.view());
    }
    return false;
}

Line CompletionBuffer::describe_overrun() const noexcept {
    struct Source {
        std::uint32_t qpn;
        bool receives;
        std::uint32_t count;
    };
    std::array<Source, 6> sources{};
    std::uint32_t others = 0;
    for (std::uint32_t index = head_; index != tail_; ++index) {
        const Completion& entry = at(index);
        const std::uint32_t qpn = FrameFacts::queue_of(entry);
        Source* source = std::ranges::find_if(sources, [&](const Source& known) {
            return known.count == 0 || (known.qpn == qpn && known.receives == entry.is_receive());
        });
        if (source != sources.end()) *source = {qpn, entry.is_receive(), source->count + 1};
        others += source == sources.end() ? 1 : 0;
    }
    Line line;
    line.add("cq {:#x} has overrun: all its {} entries wait to be polled", number_, capacity_);
    for (const Source& source : sources) {
        if (source.count != 0)
            line.add(", {} from the {} queue of qp {:#x}", source.count, source.receives ? "receive" : "send",
                     source.qpn);
    }
    if (others != 0) line.add(", and {} from others", others);
    return line.add(". Poll sooner, or make it as large as the queues that use it");
}

}  // namespace anyverbs::nic
