// The memory keys of this process, and the way from a key to memory.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <deque>
#include <span>

#include "nic/memory/indirect_layout.hpp"
#include "nic/memory/key_record.hpp"
#include "nic/memory/pieces.hpp"
#include "nic/memory/pins.hpp"
#include "nic/number_table.hpp"
#include "nic/objects/object.hpp"

namespace anyverbs::nic {

class KeyTable {
public:
    // A new key, which allows nothing until it is enabled.
    std::uint32_t reserve(Object& owner);
    void release(std::uint32_t key) noexcept;

    // `pin` holds the memory, unless that is on demand, the device's own, or behind other keys.
    void enable(const KeyRecord& record, Pin* pin = nullptr) noexcept;
    // When this returns, nothing in any process is using the key.
    void disable(std::uint32_t key) noexcept;
    // When this returns, nothing in any process reaches that memory but through its pin.
    void displace(Pin& pin) noexcept;
    // Tells a new link of the keys that were enabled before it.
    void publish_all() noexcept;

    // The object of that kind that the key belongs to, whatever its tag, or null.
    template <class T>
    [[nodiscard]] T* owner(std::uint32_t key, ObjectKind kind) const noexcept {
        const Entry& entry = entries_[slot_of(key)];
        const bool found = entry.issued >> 8 == key >> 8 && entry.owner != nullptr && entry.owner->kind() == kind;
        return found ? static_cast<T*>(entry.owner) : nullptr;
    }
    [[nodiscard]] const KeyRecord& record(std::uint32_t key) const noexcept { return entries_[slot_of(key)].record; }
    [[nodiscard]] Pin* pin_of(std::uint32_t key) const noexcept { return pinned_[slot_of(key)].pin; }

    // Checks all of `use`, and adds `length` bytes of it from `offset` to `pieces`. Explains a failure.
    bool resolve(const KeyUse& use, std::uint32_t offset, std::uint32_t length, Pieces& pieces,
                 std::uint32_t for_qpn) const noexcept {
        const KeyRecord& found = record(use.key);
        KeyFault fault = check_key(found, use);
        std::byte* address = to_pointer(found.translate(use.iova) + offset);
        if (found.paged && fault == KeyFault::none) [[unlikely]] {
            const bool writing = (use.access & (IBV_ACCESS_LOCAL_WRITE | remote_changes)) != 0;
            if (found.kind == KeyKind::indirect) {
                return reinterpret_cast<const IndirectLayout*>(found.address)
                    ->resolve(use.iova - found.iova + offset, length, writing, pieces, for_qpn);
            }
            if (const Pin* pin = pin_of(use.key)) {
                add_displaced(*pin, address_of(address), length, writing, pieces, for_qpn);
                return true;
            }
            fault = page_in(address, length, writing);
        }
        if (fault != KeyFault::none) [[unlikely]] {
            explain_fault(fault, use, for_qpn);
            return false;
        }
        pieces.add(found.kind == KeyKind::null_region ? nullptr : address, length);
        return true;
    }

    // As check_key(), but tells why a key is unknown.
    [[gnu::cold]] KeyFault diagnose(const KeyUse& use) const noexcept;

    // The address of all of `entry`, if that is allowed and takes no more than a pointer. Otherwise null.
    [[nodiscard]] std::byte* find_plain(const ibv_sge& entry, std::uint32_t domain,
                                        std::uint32_t access) const noexcept {
        const Entry& slot = entries_[slot_of(entry.lkey)];
        const KeyRecord& found = slot.record;
        const bool plain = slot.plain && found.key == entry.lkey && found.domain == domain &&
                           (found.access & access) == access && found.covers(entry.addr, entry.length);
        return rarely(!plain) ? nullptr : to_pointer(found.translate(entry.addr));
    }

    // As resolve(), for the part of a scatter/gather list that `length` bytes from `offset` touch.
    bool resolve(std::span<const ibv_sge> list, std::uint32_t domain, std::uint32_t access, std::uint32_t offset,
                 std::uint32_t length, Pieces& pieces, std::uint32_t for_qpn) const noexcept {
        for (const ibv_sge& entry : list) {
            if (length == 0) break;
            if (offset >= entry.length) {
                offset -= entry.length;
                continue;
            }
            const std::uint32_t part = entry.length - offset < length ? entry.length - offset : length;
            if (!resolve({entry.lkey, domain, 0, access, entry.addr, entry.length}, offset, part, pieces, for_qpn)) {
                return false;
            }
            offset = 0;
            length -= part;
        }
        return true;
    }

private:
    struct Entry {
        KeyRecord record;
        Object* owner;
        std::uint32_t issued;  // The key that reserve() last gave for this slot.
        bool plain;            // An enabled region of memory that is always present.
    };

    // The keys of one pin, a region's and its windows', are listed by their slots.
    struct Pinned {
        Pin* pin;
        std::uint32_t previous;
        std::uint32_t next;
    };

    [[nodiscard]] bool is_displaced(std::uint32_t slot) const noexcept;
    void publish(std::uint32_t slot) noexcept;
    void withdraw(std::uint32_t slot) noexcept;
    [[gnu::noinline]] static void add_displaced(const Pin& pin, std::uint64_t address, std::uint32_t length,
                                                bool writing, Pieces& pieces, std::uint32_t for_qpn) noexcept;
    // These two give zero if there is none.
    std::uint32_t next_slot();
    std::uint32_t random_slot() noexcept;
    static KeyFault page_in(std::byte* address, std::uint32_t length, bool writing) noexcept;
    [[gnu::cold, gnu::noinline]] void explain_fault(KeyFault fault, KeyUse use, std::uint32_t for_qpn) const noexcept;

    ZeroedArray<Entry> entries_{key_slots};
    ZeroedArray<Pinned> pinned_{key_slots};
    std::uint32_t slots_used_ = 1;  // Slot zero stays empty, so that small numbers are never keys.
    std::deque<std::uint32_t> free_slots_;
};

}  // namespace anyverbs::nic
