#include "nic/memory/key_table.hpp"

#include <tuple>

#include "nic/base/refusal.hpp"
#include "nic/memory/address_space.hpp"
#include "nic/protocol/causes.hpp"
#include "nic/protocol/numbers.hpp"

namespace anyverbs::nic {
namespace {

// With the 14 bits that change on reuse, a stale key stays invalid for four million registrations or more.
constexpr std::size_t slots_kept_free = 256;

// What a key without an owner does.
struct NoOwner final : KeyOwner {
    virtual ~NoOwner() = default;
};

}  // namespace

bool KeyOwner::bind(const WindowBinding& binding, std::uint32_t /*pdn*/, std::uint32_t qpn) noexcept {
    return explained(
        false, "qp {:#x}: cannot bind rkey {:#x}: only its low 8 bits may differ from a window's key. Use ibv_inc_rkey",
        qpn, binding.new_key);
}

bool KeyOwner::invalidate(std::uint32_t key, std::uint32_t /*pdn*/, std::uint32_t qpn, bool /*by_peer*/) noexcept {
    return explained(
        false, "qp {:#x}: cannot invalidate {:#x}: it is not the key of a type 2 window in this protection domain", qpn,
        key);
}

bool KeyTable::bind(const WindowBinding& binding, std::uint32_t pdn, std::uint32_t qpn) const noexcept {
    KeyOwner* found = owner(binding.new_key);
    return found != nullptr ? found->bind(binding, pdn, qpn) : NoOwner().bind(binding, pdn, qpn);
}

bool KeyTable::invalidate(std::uint32_t key, std::uint32_t pdn, std::uint32_t qpn, bool by_peer) const noexcept {
    KeyOwner* found = owner(key);
    return found != nullptr ? found->invalidate(key, pdn, qpn, by_peer) : NoOwner().invalidate(key, pdn, qpn, by_peer);
}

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

std::uint32_t KeyTable::reserve(KeyOwner& owner, KeyForm form) {
    const std::uint32_t slot = at_random_ ? random_slot() : next_slot();
    if (slot == 0) refuse(ENOMEM, "all {} memory keys are in use. Deregister some memory", key_slots - 1);
    KeyEntry& entry = entries_[slot];
    const auto reuses = entry.issued == 0 || at_random_ ? static_cast<std::uint32_t>(random_bits())
                                                        : ((entry.issued & 0xff) << 6 | entry.issued >> 26) + 1;
    entry.issued = reuses << 26 | slot << 8 | (reuses >> 6 & 0xff);
    if (form.tag) entry.issued = (entry.issued & ~0xffU) | *form.tag;
    // Its tag has the top of the slot, and six bits that change at each reuse.
    if (form.is_short) entry.issued = (entry.issued & ~0xffU) | slot >> 16 << 6 | (reuses & 63);
    // In ConnectX's WQEs, 0x100 ends a scatter list and 0x400 begins a repeat block.
    if (entry.issued == 0x100 || entry.issued == 0x400) entry.issued |= 1U << 26;
    entry.owner = &owner;
    return entry.issued;
}

std::uint32_t KeyTable::lengthen(std::uint32_t bits) const noexcept {
    const std::uint32_t issued = entries_[(bits >> 6 & 3) << 16 | bits >> 8].issued;
    return (issued & low_24_bits) == bits ? issued : bits;
}

void KeyTable::release(std::uint32_t key) noexcept {
    disable(key);
    entries_[slot_of(key)].owner = nullptr;
    try {
        if (!at_random_) free_slots_.push_back(slot_of(key));
    } catch (const std::bad_alloc&) {  // The slot is lost, and the key is gone all the same.
    }
}

void KeyTable::enable(const KeyRecord& record, Pin* pin, const Layout* foreign) noexcept {
    const std::uint32_t slot = slot_of(record.key);
    KeyEntry& entry = entries_[slot];
    KeyRecord contents = record;
    if (pin != nullptr) {
        contents.paged = pin->is_displaced;
        pinned_[slot] = {pin, 0, std::exchange(pin->first_key_slot, slot)};
        pinned_[pinned_[slot].next].previous = slot;
    }
    if (foreign != nullptr) {
        contents.paged = true;
        pinned_[slot].foreign = foreign;
    }
    entry.plain = record.kind == KeyKind::region && !contents.paged;
    entry.record.open(contents);
    publish(slot);
}

void KeyTable::disable(std::uint32_t key) noexcept {
    const std::uint32_t slot = slot_of(key);
    if (entries_[slot].record.key != 0) withdraw(slot, false);
    entries_[slot].record = {};
    entries_[slot].plain = false;
    if (pinned_[slot].foreign != nullptr) pinned_[slot] = {};
    if (pinned_[slot].pin == nullptr) return;
    const auto [pin, previous, next, foreign] = std::exchange(pinned_[slot], {});
    (previous != 0 ? pinned_[previous].next : pin->first_key_slot) = next;
    pinned_[next].previous = previous;
}

void KeyTable::displace(Pin& pin) noexcept {
    if (std::exchange(pin.is_displaced, true)) {
        if (pin.region_key != 0) withdraw(slot_of(pin.region_key), true);
        return;
    }
    for (std::uint32_t slot = pin.first_key_slot; slot != 0; slot = pinned_[slot].next) {
        withdraw(slot, true);
        entries_[slot].record.paged = true;
        entries_[slot].plain = false;
    }
}

bool KeyTable::is_displaced(std::uint32_t slot) const noexcept {
    return entries_[slot].record.paged && pinned_[slot].pin != nullptr;
}

void KeyTable::publish(std::uint32_t slot) noexcept {
    KeyRecord record = entries_[slot].record;
    record.opaque = is_displaced(slot) || pinned_[slot].foreign != nullptr || record.kind == KeyKind::indirect ||
                    record.kind == KeyKind::null_region;
    if (record.key != 0) publisher_.publish(record);
}

void KeyTable::withdraw(std::uint32_t slot, bool stays_valid) noexcept {
    KeyRecord record = entries_[slot].record;
    record.opaque = stays_valid;
    // Requests may then refer to its memory at any address.
    if (is_displaced(slot)) std::tie(record.address, record.length) = std::pair(0, UINT64_MAX);
    publisher_.withdraw(record);
}

void KeyTable::publish_all() noexcept {
    for (std::uint32_t slot = 1; slot < slots_used_; ++slot) {
        if (entries_[slot].record.key != 0) publish(slot);
    }
}

void KeyTable::add_displaced(const Pin& pin, std::uint64_t address, std::uint32_t length, bool writing, IoVector& iov,
                             std::uint32_t for_qpn) noexcept {
    if (length == 0) return;
    iov.mark_displaced();
    std::byte* together = pin.find(address, length, writing);
    together != nullptr ? iov.add(together, length) : iov.add({&pin, address, for_qpn}, length);
}

KeyFault KeyTable::page_in(std::byte* address, std::uint32_t length, bool writing) noexcept {
    return fault_in(address_of(address), length, writing) ? KeyFault::none : KeyFault::absent;
}

KeyFault KeyTable::diagnose(const KeyUse& use) const noexcept {
    const KeyFault fault = check_key(record(use.key), use);
    if (fault != KeyFault::unknown || use.key == 0) return fault;
    const KeyEntry& entry = entries_[slot_of(use.key)];
    if (entry.owner == nullptr && entry.issued == use.key) return KeyFault::deregistered;
    if (entry.owner != nullptr && !entry.owner->is_region() && entry.issued >> 8 == use.key >> 8 &&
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
