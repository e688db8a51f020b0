// The liberties that --chaos can take, by the names that --chaos=LIST uses.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace anyverbs::settings {

enum class Liberty : std::uint8_t {
    late_work,
    late_completions,
    srd_order,
    write_order,
    read_order,
    error_fields,
    early_data,
    private_data,
    no_grace,
};

inline constexpr std::array<std::string_view, 9> liberty_names{"late-work",   "late-completions", "srd-order",
                                                               "write-order", "read-order",       "error-fields",
                                                               "early-data",  "private-data",     "no-grace"};

inline constexpr std::uint32_t all_liberties = (1U << liberty_names.size()) - 1;

constexpr std::uint32_t bit_of(Liberty liberty) noexcept { return 1U << static_cast<unsigned>(liberty); }

constexpr std::string_view name_of(Liberty liberty) noexcept { return liberty_names[static_cast<unsigned>(liberty)]; }

// What a run that has failed says of the liberties that were `taken`, a bit for each.
std::string after_failed_chaos(std::uint32_t taken, std::uint64_t seed);

}  // namespace anyverbs::settings
