#include "nic/memory/key_table.hpp"

#include <tuple>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"
#include "nic/inspect/diagnosis.hpp"
#include "nic/memory/address_space.hpp"

namespace anyverbs::nic {
namespace {

// With the 14 bits that change on reuse, a stale key stays invalid for four million registrations or more.
constexpr std::size_t slots_kept_free = 256;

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

void KeyTable::enable(const KeyRecord& record, Pin* pin) noexcept {
    const std::uint32_t slot = slot_of(record.key);
    Entry& entry = entries_[slot];
    entry.record = record;
    if (pin != nullptr) {
        entry.record.paged = pin->is_displaced;
        pinned_[slot] = {pin, 0, std::exchange(pin->first_key_slot, slot)};
        pinned_[pinned_[slot].next].previous = slot;
    }
    entry.plain = record.kind == KeyKind::region && !entry.record.paged;
    publish(slot);
}

void KeyTable::disable(std::uint32_t key) noexcept {
    const std::uint32_t slot = slot_of(key);
    if (entries_[slot].record.key != 0) withdraw(slot);
    entries_[slot].record = {};
    entries_[slot].plain = false;
    if (pinned_[slot].pin == nullptr) return;
    const auto [pin, previous, next] = std::exchange(pinned_[slot], {});
    (previous != 0 ? pinned_[previous].next : pin->first_key_slot) = next;
    pinned_[next].previous = previous;
}

void KeyTable::displace(Pin& pin) noexcept {
    if (std::exchange(pin.is_displaced, true)) return withdraw(slot_of(pin.region_key));
    for (std::uint32_t slot = pin.first_key_slot; slot != 0; slot = pinned_[slot].next) {
        withdraw(slot);
        entries_[slot].record.paged = true;
        entries_[slot].plain = false;
    }
}

bool KeyTable::is_displaced(std::uint32_t slot) const noexcept {
    return entries_[slot].record.paged && pinned_[slot].pin != nullptr;
}

void KeyTable::publish(std::uint32_t slot) noexcept {
    if (engine().link && !is_displaced(slot)) engine().link->publish(entries_[slot].record);
}

void KeyTable::withdraw(std::uint32_t slot) noexcept {
    KeyRecord record = entries_[slot].record;
    // Requests may then refer to its memory at any address.
    if (is_displaced(slot)) std::tie(record.address, record.length) = std::pair(0, UINT64_MAX);
    if (engine().link) engine().link->withdraw(record);
}

void KeyTable::publish_all() noexcept {
    for (std::uint32_t slot = 1; slot < slots_used_; ++slot) {
        if (entries_[slot].record.key != 0) publish(slot);
    }
}

void KeyTable::add_displaced(const Pin& pin, std::uint64_t address, std::uint32_t length, bool writing, Pieces& pieces,
                             std::uint32_t for_qpn) noexcept {
    if (length == 0) return;
    pieces.mark_displaced();
    std::byte* together = pin.find(address, length, writing);
    together != nullptr ? pieces.add(together, length) : pieces.add({&pin, address, for_qpn}, length);
}

KeyFault KeyTable::page_in(std::byte* address, std::uint32_t length, bool writing) noexcept {
    return fault_in(address_of(address), length, writing) ? KeyFault::none : KeyFault::absent;
}

KeyFault KeyTable::diagnose(const KeyUse& use) const noexcept {
    const KeyFault fault = check_key(record(use.key), use);
    if (fault != KeyFault::unknown || use.key == 0) return fault;
    const Entry& entry = entries_[slot_of(use.key)];
    if (entry.owner == nullptr && entry.issued == use.key) return KeyFault::deregistered;
    if (entry.owner != nullptr && entry.owner->kind() != ObjectKind::region && entry.issued >> 8 == use.key >> 8 &&
        entry.record.key != use.key)
        return KeyFault::invalidated;
    const std::uint32_t swapped = __builtin_bswap32(use.key);
    return swapped != use.key && record(swapped).key == swapped ? KeyFault::byte_swapped : fault;
}

void KeyTable::explain_fault(KeyFault fault, KeyUse use, std::uint32_t for_qpn) const noexcept {
    explain("qp {:#x}: {}", for_qpn,
            describe_key_fault(fault == KeyFault::unknown ? diagnose(use) : fault, use, &record(use.key)).view());
}

}  // namespace anyverbs::nic
