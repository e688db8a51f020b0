// What a memory key allows. Peers read copies of these records, and apply the same check.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "nic/base/system.hpp"

namespace anyverbs::nic {

// A key is, from the top: 6 bits that change when its slot is reused, the slot, and a tag that window binds change.
inline constexpr std::uint32_t key_slots = 1U << 18;
constexpr std::uint32_t slot_of(std::uint32_t key) noexcept { return (key >> 8) % key_slots; }

inline constexpr std::uint32_t remote_changes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr std::uint32_t remote_rights = remote_changes | IBV_ACCESS_REMOTE_READ;

enum class KeyKind : std::uint8_t { region, null_region, window, indirect };

struct KeyRecord {
    std::uint32_t key;  // Zero while nothing may be accessed through this slot.
    std::uint32_t pdn;
    std::uint32_t access;
    std::uint32_t bound_qpn;  // The only queue pair that may use a type 2 window, or zero.
    std::uint64_t iova;
    std::uint64_t length;
    std::uint64_t address;  // Where `iova` is in the owner's address space; of an indirect key, where its layout is.
    std::uint32_t share;    // Names the file that peers can map instead, or is zero.
    KeyKind kind;
    bool paged;  // The memory may be absent, displaced or behind other keys: it must be looked for at each use.

    bool opaque;  // In the directory: the slot is closed to peers, but its owner may still take its key.

    // Pairs with the release in open(). The other fields change only while it is zero.
    [[nodiscard]] std::uint32_t open_key() const noexcept { return __atomic_load_n(&key, __ATOMIC_ACQUIRE); }
    void open(KeyRecord contents) noexcept {
        const std::uint32_t opened = contents.key;
        constexpr std::size_t rest = offsetof(KeyRecord, pdn);
        std::memcpy(reinterpret_cast<std::byte*>(this) + rest, &contents.pdn, sizeof contents - rest);
        __atomic_store_n(&key, opened, __ATOMIC_RELEASE);
    }
    void close() noexcept { __atomic_store_n(&key, 0, __ATOMIC_SEQ_CST); }

    [[nodiscard]] bool covers(std::uint64_t start, std::uint64_t count) const noexcept {
        std::uint64_t end = 0;
        return !__builtin_add_overflow(start - iova, count, &end) && end <= length;
    }
    [[nodiscard]] std::uint64_t translate(std::uint64_t wanted) const noexcept { return address + (wanted - iova); }
};

struct KeyUse {
    std::uint32_t key;
    std::uint32_t pdn;
    std::uint32_t qpn;  // The responder, for a remote access. Zero for a local one.
    std::uint32_t access;
    std::uint64_t iova;
    std::uint64_t length;
};

enum class KeyFault : std::uint8_t {
    none,
    unknown,
    other_domain,
    other_queue_pair,
    no_right,
    out_of_bounds,
    absent,
    gone,          // The key is good, and the copy has failed.
    byte_swapped,  // These three are closer looks at `unknown`.
    deregistered,
    invalidated
};

[[gnu::always_inline]] inline KeyFault check_rights(const KeyRecord& record, std::uint32_t pdn,
                                                    std::uint32_t access) noexcept {
    if (rarely(record.pdn != pdn)) return KeyFault::other_domain;
    return rarely((record.access & access) != access) ? KeyFault::no_right : KeyFault::none;
}

inline KeyFault check_key(const KeyRecord& record, const KeyUse& use) noexcept {
    if (rarely(record.open_key() != use.key || use.key == 0)) return KeyFault::unknown;
    if (rarely(record.kind == KeyKind::window)) {
        if (use.qpn == 0) return KeyFault::unknown;
        if (record.pdn == use.pdn && record.bound_qpn != 0 && record.bound_qpn != use.qpn)
            return KeyFault::other_queue_pair;
    }
    if (const KeyFault fault = check_rights(record, use.pdn, use.access); fault != KeyFault::none) return fault;
    return rarely(!record.covers(use.iova, use.length)) ? KeyFault::out_of_bounds : KeyFault::none;
}

// Calls `visit` with each SGE that `length` bytes from `offset` touch, and with its part of them, until that is false.
template <class Visit>
[[gnu::always_inline]] inline bool for_each_sge(std::span<const ibv_sge> list, std::uint32_t offset,
                                                std::uint32_t length, Visit visit) noexcept {
    for (const ibv_sge& sge : list) {
        if (length == 0) break;
        if (offset >= sge.length) {
            offset -= sge.length;
            continue;
        }
        const std::uint32_t part = sge.length - offset < length ? sge.length - offset : length;
        if (!visit(sge, offset, part)) return false;
        offset = 0;
        length -= part;
    }
    return true;
}

struct WindowBinding {
    std::uint32_t new_key;
    std::uint32_t region_key;
    std::uint64_t iova;
    std::uint64_t length;
    std::uint32_t access;
};

}  // namespace anyverbs::nic
