// What the processes of one run tell the command that supervises it. They map the file that the variable names.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "settings/fault_rule.hpp"
#include "settings/held_lines.hpp"

namespace anyverbs::settings {

inline constexpr const char* run_record_variable = "ANYVERBS_RUN_RECORD";

struct RunRecord {
    static constexpr std::uint64_t expected_mark = 0x616e7972756e0003;  // Change it with the layout.

    std::uint64_t mark = expected_mark;
    std::atomic<std::uint64_t> processes{0};  // That have listed the devices.
    std::atomic<std::uint64_t> errors{0};
    std::atomic<std::uint64_t> advice{0};
    std::atomic<std::uint64_t> suppressed{0};
    std::atomic<std::uint32_t> liberties{0};  // A bit for each that --chaos has taken.
    // A process that was given other rules than the run's sets none of these.
    std::uint64_t rules_digest = 0;
    std::array<std::atomic<bool>, max_fault_rules> fired{};
    HeldLines held;
};

// That of the run which this process is part of. Null if there is none, or it cannot be reached.
RunRecord* map_run_record() noexcept;

inline std::uint64_t digest_of(const std::vector<FaultRule>& rules) noexcept {
    std::uint64_t digest = 0;
    for (const FaultRule& rule : rules) {
        for (const unsigned char letter : rule.text) digest = (digest ^ letter) * 0x100000001b3;
    }
    return digest;
}

}  // namespace anyverbs::settings
