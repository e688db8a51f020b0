// What the processes of a run say to its collector, which adds up their counts and outlives them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "settings/count_record.hpp"

namespace anyverbs::settings {

// It lists the collectors of all the runs that a process is part of, the outermost first.
inline constexpr const char* collectors_variable = "ANYVERBS_COLLECTORS";
// The abstract name of a collector's socket is anyverbs/UID//collector/ID. It belongs to no fabric.
inline constexpr std::string_view collector_folder = "collector/";

struct CollectorName {
    std::uint64_t id;      // Never zero.
    std::uint64_t output;  // The digest of its run's --counters.
};

std::uint64_t digest_of_output(std::string_view path) noexcept;
// Leaves out whatever it cannot read.
std::vector<CollectorName> collectors_in_environment();
std::string list_of(const std::vector<CollectorName>& collectors);

// A text ends at its first zero, or with its array.
struct Identity {
    std::int32_t pid;
    std::int32_t host;  // Negative unless it is a simulated one.
    std::array<char, 256> program;
};

using SiteName = std::array<char, 64>;
SiteName site_name(std::string_view site) noexcept;

// Questions and answers alike.
struct CollectorMessage {
    static constexpr std::uint32_t expected_format = 1;  // Change it with any layout here or in count_record.hpp.

    enum class Kind : std::uint32_t {
        output,  // With the file that the sender's line goes to.
        counts,  // With the file that its counts lie in from now on.
        finish,  // Its line is due. The answer comes when that has been written.
        ports,   // The answer has the ports of a site.
        total,   // The answer has the sum of the run.
    };

    std::uint32_t format = expected_format;
    Kind kind{};
    Identity sender{};
    SiteName site{};  // With `counts`, it is empty if another collector adds up the sender's ports.
    std::uint64_t workers_offset = 0;
    std::uint64_t visitors_offset = 0;
    std::uint64_t processes = 0;  // From a process: one, unless it has had a line already.
    Counts counts{};
};
static_assert(std::has_unique_object_representations_v<CollectorMessage>);

// The bytes that --require-traffic asks for, or zero. Throws std::invalid_argument.
std::uint64_t parse_required_traffic(std::string_view text);

// The line of --counters. `total` is over so many processes, and includes `own`.
std::string counters_line(const Identity& process, const Counts& own, const Counts& total, std::uint64_t processes);

}  // namespace anyverbs::settings
