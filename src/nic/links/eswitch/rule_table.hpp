// The flow rules of one process, in shared memory. Only that process writes them. Every sender reads them without a
// lock, since the owner may be stopped or killed at any instruction.
//
// Rules with the same mask form a group, and are found by the hash of their value. So a look-up costs one probe for
// each group, however many rules there are.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "nic/base/system.hpp"
#include "nic/ethernet/flow_rule.hpp"

namespace anyverbs::nic::eswitch {

using ethernet::MatchKey;

struct RuleGroup {
    std::atomic<std::uint32_t>
        rules;             // Zero while it is free. The release that raises it pairs with each reader's acquire.
    std::uint32_t serial;  // Of two groups that match in one stage, the older wins.
    std::uint64_t digest;  // Of the mask.
    std::uint8_t rail;
    std::uint8_t stage;
    bool is_egress;
    // Only the words of the key that the mask touches are kept, here and in its rules.
    std::uint8_t word_count;
    std::array<std::uint8_t, MatchKey::word_count> places;
    std::array<std::uint64_t, MatchKey::word_count> masks;
};

struct alignas(cache_line) RuleEntry {
    std::atomic<std::uint32_t> next;  // A slot, or zero.
    std::uint32_t serial;
    std::uint32_t tag;
    std::uint16_t group;
    bool drops;
    std::array<std::uint64_t, MatchKey::word_count> words;
};

// A key as one group sees it.
struct MaskedKey {
    MaskedKey(const RuleGroup& group, std::uint32_t index, const MatchKey& key) noexcept
        : count(std::min<std::size_t>(group.word_count, MatchKey::word_count)), hash(index) {
        for (std::size_t i = 0; i != count; ++i) {
            words[i] = key.word(std::min<std::size_t>(group.places[i], MatchKey::word_count - 1)) & group.masks[i];
            hash = mixed(hash, words[i]);
        }
    }
    static std::uint64_t mixed(std::uint64_t hash, std::uint64_t word) noexcept {
        const __uint128_t product = __uint128_t{hash ^ word} * 0x9e3779b97f4a7c15;
        return static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64);
    }

    std::size_t count;
    std::uint64_t hash;
    std::array<std::uint64_t, MatchKey::word_count> words;
};

// All zeros is an empty one.
struct RuleTable {
    static constexpr std::uint32_t most_groups = 1024;
    static constexpr std::uint32_t most_rules = 65536;

    // Raised before a group or a slot is used again. A reader that finds it changed may have strayed, and starts over.
    std::atomic<std::uint32_t> reuses;
    std::atomic<std::uint32_t> groups_used;
    std::array<RuleGroup, most_groups> groups;
    std::array<std::atomic<std::uint32_t>, most_rules> buckets;
    std::array<RuleEntry, most_rules + 1> entries;  // Slot zero is none.

    static std::size_t bucket_of(const MaskedKey& key) noexcept { return key.hash % most_rules; }

    // The slot of the group's rule for that key, or zero.
    [[nodiscard]] std::uint32_t find(std::uint32_t group, const MatchKey& key) const noexcept {
        const MaskedKey masked(groups[group], group, key);
        // These loads pair with the releases in OwnRules.
        std::uint32_t slot = buckets[bucket_of(masked)].load(std::memory_order_acquire);
        for (std::uint32_t steps = 0; slot - 1 < most_rules && steps != most_rules; ++steps) {
            const RuleEntry& entry = entries[slot];
            std::uint64_t difference = entry.group ^ group;
            for (std::size_t i = 0; i != masked.count; ++i) difference |= entry.words[i] ^ masked.words[i];
            if (difference == 0) return slot;
            slot = entry.next.load(std::memory_order_acquire);
        }
        return 0;
    }

    // Calls `visit` with each group that has rules, and its index. False if what it has seen must be thrown away.
    template <class Visit>
    bool read(Visit visit) const {
        const std::uint32_t before = reuses.load(std::memory_order_acquire);
        const std::uint32_t end = std::min(groups_used.load(std::memory_order_relaxed), most_groups);
        for (std::uint32_t index = 0; index != end; ++index) {
            if (groups[index].rules.load(std::memory_order_acquire) != 0) visit(groups[index], index);
        }
        std::atomic_thread_fence(std::memory_order_acquire);  // Pairs with the fence in OwnRules::announce_reuse().
        return reuses.load(std::memory_order_relaxed) == before;
    }
};

}  // namespace anyverbs::nic::eswitch
