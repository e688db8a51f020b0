// The files of --suppress, whose lines silence findings by kind and stack frame.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace anyverbs::settings {

struct Suppression {
    std::uint32_t kinds;  // A bit for each FindingKind.
    std::string glob;     // For fnmatch().

    // `name` is that of a function, a source file or a module.
    [[nodiscard]] bool matches(const std::string& name) const noexcept;
};

// Throws std::invalid_argument, whose text has the file, the line and the remedy.
std::vector<Suppression> read_suppressions(const std::string& path);

// A line that matches this name. It is plain ASCII, and needs no escaping in a terminal or in JSON.
std::string suppression_for(std::string_view kind, std::string_view name);

std::string were_suppressed(std::uint64_t count);

}  // namespace anyverbs::settings
