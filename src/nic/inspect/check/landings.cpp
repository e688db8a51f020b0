#include "nic/inspect/check/landings.hpp"

#include <algorithm>
#include <iterator>

#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/check/digest.hpp"

namespace anyverbs::nic::check {
namespace {

constexpr std::uint32_t longest_tail = 64;

std::uint32_t tail_length(const Landings::Claim& claim) noexcept {
    return std::min(longest_tail, claim.entry.length - claim.skipped);
}

}  // namespace

std::optional<Landings::Claim> Landings::claim(const ibv_sge& entry, std::uint32_t skipped,
                                               std::uint32_t longest_head) {
    const KeyRecord& key = checker_.core.keys.record(entry.lkey);
    if (entry.length == 0 || key.key != entry.lkey || !checker_.findings.wants(FindingKind::buffer_changed))
        return std::nullopt;
    if (key.kind == KeyKind::indirect) lose_track();
    if (has_lost_track_ || key.kind != KeyKind::region || !key.covers(entry.addr, entry.length)) return std::nullopt;
    Claim made{.entry = entry, .start = key.translate(entry.addr), .peer_writes = peer_writes_, .skipped = skipped};
    if (!occupy(made.start, made.start + entry.length) || skipped == entry.length) return made;
    const std::uint32_t head_length = std::min(longest_head, entry.length - skipped);
    const auto head = digest_of(entry, skipped, head_length);
    const auto tail = digest_of(entry, entry.length - tail_length(made), tail_length(made));
    if (head && tail) {
        made.head_length = head_length;
        made.head = *head;
        made.tail = *tail;
    }
    return made;
}

// False if some of it was claimed already. All that overlap become one area, which is shared until its last claim ends.
bool Landings::occupy(std::uint64_t start, std::uint64_t end) {
    auto next = areas_.lower_bound(end);
    if (next == areas_.begin() || std::prev(next)->second.end <= start) {
        areas_.emplace_hint(next, start, Area{end, 1, false});
        return true;
    }
    auto joined = areas_.extract(std::prev(next));
    Area& area = joined.mapped();
    area = {std::max(area.end, end), area.claims + 1, true};
    while (next != areas_.begin() && std::prev(next)->second.end > start) {
        const auto earlier = areas_.extract(std::prev(next));
        area.claims += earlier.mapped().claims;
        joined.key() = earlier.key();
    }
    joined.key() = std::min(joined.key(), start);
    areas_.insert(next, std::move(joined));
    return false;
}

void Landings::release(std::uint64_t start) noexcept {
    const auto area = std::prev(areas_.upper_bound(start));
    if (--area->second.claims == 0) areas_.erase(area);
}

std::optional<std::uint64_t> Landings::digest_of(const ibv_sge& entry, std::uint32_t offset,
                                                 std::uint32_t length) const noexcept {
    const KeyTable& keys = checker_.core.keys;
    const std::byte* bytes = keys.plain().find(entry, keys.record(entry.lkey).pdn, 0);
    std::uint64_t digest = 0;
    return bytes != nullptr && add_to_digest(digest, bytes + offset, length) ? std::optional(digest) : std::nullopt;
}

Change Landings::change_in(const Claim& claim, std::uint64_t reach) const noexcept {
    if (claim.head_length == 0 || has_lost_track_ || std::prev(areas_.upper_bound(claim.start))->second.is_shared)
        return Change::none;
    const auto differs = [&](std::uint32_t offset, std::uint32_t length, std::uint64_t before) {
        return offset < reach && digest_of(claim.entry, offset, length).value_or(before) != before;
    };
    if (!differs(claim.skipped, claim.head_length, claim.head) &&
        !differs(claim.entry.length - tail_length(claim), tail_length(claim), claim.tail))
        return Change::none;
    if (claim.peer_writes != peer_writes_) return Change::none;
    return checker_.regions.is_open_to_peers(claim.entry) ? Change::by_program_or_peer : Change::by_program;
}

}  // namespace anyverbs::nic::check
