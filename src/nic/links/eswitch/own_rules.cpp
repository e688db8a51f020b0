#include "nic/links/eswitch/own_rules.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <optional>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic::eswitch {
namespace {

std::uint64_t digest_of(const MatchKey& mask) noexcept {
    std::uint64_t digest = 0;
    for (std::size_t place = 0; place != MatchKey::word_count; ++place)
        digest = MaskedKey::mixed(digest + place + 1, mask.word(place));
    return digest;
}

std::optional<std::uint32_t> find_group(const RuleTable& table, std::uint8_t rail,
                                        const ethernet::Match& match) noexcept {
    const std::uint64_t digest = digest_of(match.mask);
    std::optional<std::uint32_t> found;
    do {
        found.reset();
    } while (!table.read([&](const RuleGroup& group, std::uint32_t index) {
        if (group.digest == digest && group.rail == rail && group.stage == match.stage &&
            group.is_egress == match.is_egress)
            found = index;
    }));
    return found;
}

// The second is there even if it counts nothing, so that each flow keeps the rule.
std::array<OwnRules::Action, 2> actions_of(const Steering& steering) noexcept {
    return {{{.target = steering.target}, {.count = steering.count}}};
}

auto find_action(OwnRules::Rule& rule, const OwnRules::Action& wanted) noexcept {
    return std::ranges::find_if(rule.actions, [&](const OwnRules::Action& action) {
        return action.target == wanted.target && action.count == wanted.count;
    });
}

std::uint8_t rail_of(const Steering& steering) noexcept { return position_of(steering.device.port()); }

}  // namespace

std::uint32_t find_same(const RuleTable& table, std::uint8_t rail, const ethernet::Match& match) noexcept {
    const std::optional<std::uint32_t> group = find_group(table, rail, match);
    return group ? table.find(*group, match.value) : 0;
}

OwnRules::OwnRules(const Seat& seat) : board_(seat.board), memory_(seat.file, table_bytes, table_offset(seat.number)) {}

void OwnRules::announce_reuse() noexcept {
    ++table_.reuses;
    std::atomic_thread_fence(std::memory_order_release);  // Pairs with the fence in RuleTable::read().
}

// A new group stays free until it has its rule.
std::uint32_t OwnRules::group_for(std::uint8_t rail, const ethernet::Match& match) {
    if (const auto found = find_group(table_, rail, match)) return *found;
    const auto* free = std::ranges::find_if(table_.groups, [](const RuleGroup& group) { return group.rules == 0; });
    if (free == table_.groups.end())
        refuse(
            ENOSPC,
            "this process's flow rules have {} different masks and priorities, which is the limit. Let more share one",
            RuleTable::most_groups);
    const auto index = static_cast<std::uint32_t>(free - table_.groups.begin());
    announce_reuse();
    RuleGroup& group = table_.groups[index];
    group.serial = board_.next_serial();
    group.digest = digest_of(match.mask);
    group.rail = rail;
    group.stage = match.stage;
    group.is_egress = match.is_egress;
    group.word_count = 0;
    for (std::uint8_t place = 0; place != MatchKey::word_count; ++place) {
        if (match.mask.word(place) == 0) continue;
        group.places[group.word_count] = place;
        group.masks[group.word_count++] = match.mask.word(place);
    }
    table_.groups_used = std::max(table_.groups_used.load(), index + 1);
    return index;
}

// It stays free until its rule is linked.
std::uint32_t OwnRules::free_slot() {
    if (!free_slots_.empty()) return free_slots_.back();
    if (rules_.size() > RuleTable::most_rules)
        refuse(ENOSPC, "this process has {} flow rules, which is the limit. Destroy some first", RuleTable::most_rules);
    rules_.emplace_back();
    free_slots_.reserve(rules_.capacity());  // So that removing a rule allocates nothing.
    return free_slots_.emplace_back(static_cast<std::uint32_t>(rules_.size() - 1));
}

void OwnRules::add(const Steering& steering, const ethernet::Match& match, std::uint32_t tag) {
    const std::uint32_t index = group_for(rail_of(steering), match);
    RuleGroup& group = table_.groups[index];
    const std::uint32_t shared = group.rules != 0 ? table_.find(index, match.value) : 0;
    const std::uint32_t slot = shared != 0 ? shared : free_slot();
    Rule& rule = rules_[slot];
    rule.actions.reserve(std::bit_ceil(rule.actions.size() + 2));
    for (const Action& wanted : actions_of(steering)) {
        const auto found = find_action(rule, wanted);
        ++(found != rule.actions.end() ? *found : rule.actions.emplace_back(wanted)).flows;
    }
    if (shared != 0) return;

    free_slots_.pop_back();
    announce_reuse();
    const MaskedKey masked(group, index, match.value);
    RuleEntry& entry = table_.entries[slot];
    rule.serial = entry.serial = board_.next_serial();
    rule.tag = entry.tag = tag;
    rule.device = &steering.device;
    entry.group = static_cast<std::uint16_t>(index);
    entry.drops = steering.rule.drops;
    std::copy_n(masked.words.begin(), masked.count, entry.words.begin());
    auto& bucket = table_.buckets[RuleTable::bucket_of(masked)];
    entry.next = bucket.load();
    bucket.store(slot, std::memory_order_release);  // Pairs with the acquire in RuleTable::find().
    ++group.rules;
}

void OwnRules::remove(const Steering& steering, const ethernet::Match& match) noexcept {
    const std::uint32_t slot = find_same(table_, rail_of(steering), match);
    Rule& rule = rules_[slot];
    for (const Action& leaving : actions_of(steering)) {
        if (const auto found = find_action(rule, leaving); found != rule.actions.end() && --found->flows == 0)
            rule.actions.erase(found);
    }
    if (slot != 0 && rule.actions.empty()) unlink(slot, match);
}

// A reader that stands on the entry can still go on from it.
void OwnRules::unlink(std::uint32_t slot, const ethernet::Match& match) noexcept {
    const RuleEntry& entry = table_.entries[slot];
    RuleGroup& group = table_.groups[entry.group];
    auto* link = &table_.buckets[RuleTable::bucket_of(MaskedKey(group, entry.group, match.value))];
    while (*link != slot) link = &table_.entries[*link].next;
    *link = entry.next.load();
    --group.rules;
    rules_[slot].serial = 0;
    free_slots_.push_back(slot);
    while (table_.groups_used != 0 && table_.groups[table_.groups_used - 1].rules == 0) --table_.groups_used;
}

}  // namespace anyverbs::nic::eswitch
