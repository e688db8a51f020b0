// The kinds of finding that --check makes, by the names that reports, --ignore and --suppress use.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace anyverbs::settings {

enum class FindingKind : std::uint8_t {
    buffer_changed,
    region_in_use,
    stale_region,
    overlapping_receives,
    cq_overrun,
    peer_mismatch,
    bad_handle,
    unacknowledged_events,
    leak,
    missing_fence,
    misuse,
    privilege,
};

inline constexpr std::array<std::string_view, 12> finding_names{
    "buffer-changed", "region-in-use",         "stale-region", "overlapping-receives", "cq-overrun", "peer-mismatch",
    "bad-handle",     "unacknowledged-events", "leak",         "missing-fence",        "misuse",     "privilege"};

constexpr std::uint32_t bit_of(FindingKind kind) noexcept { return 1U << static_cast<unsigned>(kind); }

}  // namespace anyverbs::settings
