#include "nic/memory/key_table.hpp"

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/memory/address_space.hpp"

namespace anyverbs::nic {
namespace {

// With the 14 bits that change on reuse, a stale key stays invalid for four million registrations or more.
constexpr std::size_t slots_kept_free = 256;

const char* name_of_right(std::uint32_t access) noexcept {
    switch (access) {
        case IBV_ACCESS_REMOTE_WRITE: return "IBV_ACCESS_REMOTE_WRITE";
        case IBV_ACCESS_REMOTE_READ: return "IBV_ACCESS_REMOTE_READ";
        case IBV_ACCESS_REMOTE_ATOMIC: return "IBV_ACCESS_REMOTE_ATOMIC";
        case IBV_ACCESS_LOCAL_WRITE: return "IBV_ACCESS_LOCAL_WRITE";
        default: return "IBV_ACCESS_MW_BIND or IBV_ACCESS_LOCAL_WRITE";
    }
}

}  // namespace

std::uint32_t KeyTable::next_slot() {
    if (free_slots_.size() > slots_kept_free || (slots_used_ == key_slots && !free_slots_.empty())) {
        const std::uint32_t slot = free_slots_.front();
        free_slots_.pop_front();
        return slot;
    }
    return slots_used_ != key_slots ? slots_used_++ : 0;
}

std::uint32_t KeyTable::random_slot() noexcept {
    slots_used_ = key_slots;
    for (std::uint64_t slot = random_bits() % key_slots, tries = 0; tries < key_slots;
         slot = (slot + 1) % key_slots, ++tries) {
        if (slot != 0 && entries_[slot].owner == nullptr) return static_cast<std::uint32_t>(slot);
    }
    return 0;
}

// Where other hosts can try keys, all 32 bits of one are random.
std::uint32_t KeyTable::reserve(Object& owner) {
    const bool at_random = engine().settings.net.has_value();
    const std::uint32_t slot = at_random ? random_slot() : next_slot();
    if (slot == 0) refuse(ENOMEM, "all {} memory keys are in use. Deregister some memory", key_slots - 1);
    Entry& entry = entries_[slot];
    const auto reuses = entry.issued == 0 || at_random ? static_cast<std::uint32_t>(random_bits())
                                                       : ((entry.issued & 0xff) << 6 | entry.issued >> 26) + 1;
    entry.issued = reuses << 26 | slot << 8 | (reuses >> 6 & 0xff);
    // In ConnectX's WQEs, 0x100 ends a scatter list and 0x400 begins a repeat block.
    if (entry.issued == 0x100 || entry.issued == 0x400) entry.issued |= 1U << 26;
    entry.owner = &owner;
    return entry.issued;
}

void KeyTable::release(std::uint32_t key) noexcept {
    disable(key);
    entries_[slot_of(key)].owner = nullptr;
    try {
        if (!engine().settings.net) free_slots_.push_back(slot_of(key));
    } catch (const std::bad_alloc&) {  // The slot is lost, and the key is gone all the same.
    }
}

void KeyTable::enable(const KeyRecord& record) noexcept {
    entries_[slot_of(record.key)].record = record;
    entries_[slot_of(record.key)].plain = record.kind == KeyKind::region && !record.paged;
    if (engine().link) engine().link->publish(record);
}

void KeyTable::disable(std::uint32_t key) noexcept {
    KeyRecord& record = entries_[slot_of(key)].record;
    if (record.key != 0 && engine().link) engine().link->withdraw(record);
    record = {};
    entries_[slot_of(key)].plain = false;
}

void KeyTable::publish_all() noexcept {
    for (std::uint32_t slot = 1; slot < slots_used_; ++slot) {
        if (entries_[slot].record.key != 0) engine().link->publish(entries_[slot].record);
    }
}

KeyFault KeyTable::page_in(std::byte* address, std::uint32_t length, bool writing) noexcept {
    return fault_in(address_of(address), length, writing) ? KeyFault::none : KeyFault::absent;
}

void KeyTable::explain_fault(KeyFault fault, KeyUse use, std::uint32_t for_qpn) const noexcept {
    const KeyRecord& found = record(use.key);
    const char* role = use.qpn != 0 ? "rkey" : "lkey";
    switch (fault) {
        case KeyFault::none: break;
        case KeyFault::unknown:
            explain("qp {:#x}: {} {:#x} is unknown, deregistered or invalidated", for_qpn, role, use.key);
            break;
        case KeyFault::other_domain:
            explain("qp {:#x}: {} {:#x} belongs to another protection domain", for_qpn, role, use.key);
            break;
        case KeyFault::other_queue_pair:
            explain("qp {:#x}: {} {:#x} is a window bound to qp {:#x}", for_qpn, role, use.key, found.bound_qpn);
            break;
        case KeyFault::no_right:
            explain("qp {:#x}: {} {:#x} lacks {}", for_qpn, role, use.key, name_of_right(use.access));
            break;
        case KeyFault::out_of_bounds:
            explain("qp {:#x}: {} bytes at {:#x} are not all within {} {:#x}, which covers {} bytes at {:#x}", for_qpn,
                    use.length, use.iova, role, use.key, found.length, found.iova);
            break;
        case KeyFault::absent:
            explain("qp {:#x}: the {} bytes at {:#x} under on-demand {} {:#x} are unmapped or protected", for_qpn,
                    use.length, use.iova, role, use.key);
            break;
    }
}

}  // namespace anyverbs::nic
