// The memory keys of this process, and the way from a key to memory.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <span>

#include "nic/base/zeroed_array.hpp"
#include "nic/memory/indirect_layout.hpp"
#include "nic/memory/io_vector.hpp"
#include "nic/memory/pins.hpp"
#include "nic/protocol/key_record.hpp"

namespace anyverbs::nic {

// What a key belongs to. The work of queue pair `qpn`, in `pdn`, may change it. Each explains a failure.
class KeyOwner {
public:
    [[nodiscard]] virtual bool is_region() const noexcept { return false; }
    virtual bool bind(const WindowBinding& binding, std::uint32_t pdn, std::uint32_t qpn) noexcept;
    virtual bool invalidate(std::uint32_t key, std::uint32_t pdn, std::uint32_t qpn, bool by_peer) noexcept;

protected:
    ~KeyOwner() = default;
};

// Shows keys to other processes.
class KeyPublisher {
public:
    virtual void publish(const KeyRecord& record) noexcept = 0;
    // Returns once no peer is still touching memory on the strength of the key.
    virtual void withdraw(const KeyRecord& record) noexcept = 0;

protected:
    ~KeyPublisher() = default;
};

struct KeyForm {
    std::optional<std::uint8_t> tag;  // If the program chooses it.
    bool is_short = false;            // Its low 24 bits tell it from all other short keys.
};

struct KeyEntry {
    KeyRecord record;
    KeyOwner* owner;
    std::uint32_t issued;  // The key that reserve() last gave for this slot.
    bool plain;            // An enabled region of memory that is always present.
};

// The fast path's way into the table.
class PlainKeys {
public:
    explicit PlainKeys(const KeyEntry* entries) noexcept : entries_(entries) {}

    // Null unless the key is plain, and gives that domain those rights.
    [[nodiscard]] const KeyRecord* find_key(std::uint32_t key, std::uint32_t pdn, std::uint32_t access) const noexcept {
        const KeyEntry& entry = entries_[slot_of(key)];
        const bool allowed = !rarely(entry.record.open_key() != key) && !rarely(!entry.plain) &&
                             check_rights(entry.record, pdn, access) == KeyFault::none;
        return allowed ? &entry.record : nullptr;
    }
    // The address of all of `sge`, if that is allowed and takes no more than a pointer. Otherwise null.
    [[nodiscard]] std::byte* find(const ibv_sge& sge, std::uint32_t pdn, std::uint32_t access) const noexcept {
        const KeyRecord* key = find_key(sge.lkey, pdn, access);
        return rarely(key == nullptr) || rarely(!key->covers(sge.addr, sge.length))
                   ? nullptr
                   : to_pointer(key->translate(sge.addr));
    }

private:
    const KeyEntry* entries_;
};

// Any worker may look keys up. Making and enabling one needs the control lock, and taking one away needs all workers.
class KeyTable {
public:
    // Where other hosts can try keys, all 32 bits of one must be random.
    KeyTable(KeyPublisher& publisher, bool at_random) : publisher_(publisher), at_random_(at_random) {}

    // A new key, which allows nothing until it is enabled.
    std::uint32_t reserve(KeyOwner& owner, KeyForm form = {});
    // The short key with these low 24 bits, or else a key that is not valid.
    [[nodiscard]] std::uint32_t lengthen(std::uint32_t bits) const noexcept;
    void release(std::uint32_t key) noexcept;

    // `pin` holds the memory, unless that is on demand, the device's own, foreign, or behind other keys. `foreign` is
    // the only way to memory that has no plain address.
    void enable(const KeyRecord& record, Pin* pin = nullptr, const Layout* foreign = nullptr) noexcept;
    // When this returns, nothing in any process is using the key.
    void disable(std::uint32_t key) noexcept;
    // When this returns, nothing in any process reaches that memory but through its pin.
    void displace(Pin& pin) noexcept;
    // For a new directory.
    void publish_all() noexcept;

    // What the key belongs to, whatever its tag, if that is a T. Otherwise null.
    template <class T = KeyOwner>
    [[nodiscard]] T* owner(std::uint32_t key) const noexcept {
        const KeyEntry& entry = entries_[slot_of(key)];
        return entry.issued >> 8 == key >> 8 ? dynamic_cast<T*>(entry.owner) : nullptr;
    }
    // As those of its owner.
    bool bind(const WindowBinding& binding, std::uint32_t pdn, std::uint32_t qpn) const noexcept;
    bool invalidate(std::uint32_t key, std::uint32_t pdn, std::uint32_t qpn, bool by_peer = false) const noexcept;
    [[nodiscard]] const KeyRecord& record(std::uint32_t key) const noexcept { return entries_[slot_of(key)].record; }
    [[nodiscard]] Pin* pin_of(std::uint32_t key) const noexcept { return pinned_[slot_of(key)].pin; }
    [[nodiscard]] const Layout* foreign_of(std::uint32_t key) const noexcept { return pinned_[slot_of(key)].foreign; }

    // Checks all of `use`, and adds `length` bytes of it from `offset` to `iov`. Explains a failure.
    bool resolve(const KeyUse& use, std::uint32_t offset, std::uint32_t length, IoVector& iov,
                 std::uint32_t for_qpn) const noexcept {
        const KeyRecord& found = record(use.key);
        KeyFault fault = check_key(found, use);
        std::byte* address = fault == KeyFault::none ? to_pointer(found.translate(use.iova) + offset) : nullptr;
        if (fault == KeyFault::none && found.paged) [[unlikely]] {
            const bool writing = (use.access & (IBV_ACCESS_LOCAL_WRITE | remote_changes)) != 0;
            if (found.kind == KeyKind::indirect) {
                return reinterpret_cast<const IndirectLayout*>(found.address)
                    ->resolve(use.iova - found.iova + offset, length, writing, iov, for_qpn);
            }
            if (const Pin* pin = pin_of(use.key)) {
                add_displaced(*pin, address_of(address), length, writing, iov, for_qpn);
                return true;
            }
            if (const Layout* foreign = foreign_of(use.key)) {
                if (length != 0) iov.add({foreign, address_of(address), for_qpn}, length);
                return true;
            }
            fault = page_in(address, length, writing);
        }
        if (fault != KeyFault::none) [[unlikely]] {
            explain_fault(fault, use, for_qpn);
            return false;
        }
        iov.add(found.kind == KeyKind::null_region ? nullptr : address, length);
        return true;
    }

    // As check_key(), but tells why a key is unknown.
    [[gnu::cold]] KeyFault diagnose(const KeyUse& use) const noexcept;

    [[nodiscard]] PlainKeys plain() const noexcept { return PlainKeys(&entries_[0]); }

    // As resolve(), for the part of a scatter/gather list that `length` bytes from `offset` touch.
    bool resolve(std::span<const ibv_sge> list, std::uint32_t pdn, std::uint32_t access, std::uint32_t offset,
                 std::uint32_t length, IoVector& iov, std::uint32_t for_qpn) const noexcept {
        return for_each_sge(list, offset, length, [&](const ibv_sge& sge, std::uint32_t from, std::uint32_t part) {
            return resolve({sge.lkey, pdn, 0, access, sge.addr, sge.length}, from, part, iov, for_qpn);
        });
    }

private:
    // The keys of one pin, a region's and its windows', are listed by their slots.
    struct Pinned {
        Pin* pin;
        std::uint32_t previous;
        std::uint32_t next;
        const Layout* foreign;
    };

    [[nodiscard]] bool is_displaced(std::uint32_t slot) const noexcept;
    void publish(std::uint32_t slot) noexcept;
    void withdraw(std::uint32_t slot, bool stays_valid) noexcept;
    [[gnu::noinline]] static void add_displaced(const Pin& pin, std::uint64_t address, std::uint32_t length,
                                                bool writing, IoVector& iov, std::uint32_t for_qpn) noexcept;
    // These two give zero if there is none.
    std::uint32_t next_slot();
    std::uint32_t random_slot() noexcept;
    static KeyFault page_in(std::byte* address, std::uint32_t length, bool writing) noexcept;
    [[gnu::cold, gnu::noinline]] void explain_fault(KeyFault fault, KeyUse use, std::uint32_t for_qpn) const noexcept;

    KeyPublisher& publisher_;
    bool at_random_;
    ZeroedArray<KeyEntry> entries_{key_slots};
    ZeroedArray<Pinned> pinned_{key_slots};
    std::uint32_t slots_used_ = 1;  // Slot zero stays empty, so that small numbers are never keys.
    std::deque<std::uint32_t> free_slots_;
};

}  // namespace anyverbs::nic
