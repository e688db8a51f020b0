#include "settings/suppressions.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <system_error>

#include "settings/findings.hpp"
#include "settings/lists.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::settings {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t longest_file = 1 << 20;
constexpr std::size_t longest_quotation = 200;

[[noreturn]] void mistake(const std::string& remedy) { throw std::invalid_argument(remedy); }

std::string contents_of(const std::string& path) {
    std::error_code error;
    const fs::file_status status = fs::status(path, error);
    if (error) mistake("cannot read " + path + ": " + error.message() + ". Name a file; a ':' separates two.");
    if (fs::is_directory(status)) mistake(path + " is a folder. Name a file in it.");
    if (!fs::is_regular_file(status) && path != "/dev/null")
        mistake(path + " is a pipe or a device, and each process has to read it. Save the lines to a file.");
    std::ifstream file(path, std::ios::binary);
    if (!file) mistake("cannot read " + path + ": " + std::strerror(errno) + ".");
    if (fs::is_regular_file(status) && fs::file_size(path, error) > longest_file)
        mistake(path + " is over the limit of 1 MiB. Is it the right file?");
    std::string text;
    std::getline(file, text, '\0');
    if (!file.eof()) mistake(path + " is UTF-16, or is not text. Save it as UTF-8.");
    return text;
}

// The name of a C++ lambda has a '#' too, but never after a space.
std::string_view without_comment(std::string_view line) {
    return line.starts_with('#') ? "" : trimmed(line.substr(0, std::min(line.find(" #"), line.find("\t#"))));
}

// Only '*' and the anchors are special: C++ names have brackets.
std::string glob_of(std::string_view pattern) {
    const bool starts = pattern.starts_with('^');
    const bool ends = pattern.ends_with('$');
    pattern = trimmed(pattern.substr(starts ? 1 : 0, pattern.size() - (starts ? 1 : 0) - (ends ? 1 : 0)));
    if (pattern.empty()) mistake("give a function, a file or a module after the colon, or * for any.");
    if ((pattern.front() == '"' || pattern.front() == '\'') && pattern.back() == pattern.front())
        mistake("leave out the quotes.");
    std::string glob = starts ? "" : "*";
    for (const char letter : pattern)
        glob.append(letter == '?' || letter == '[' || letter == '\\' ? 1 : 0, '\\') += letter;
    return ends ? glob : glob + '*';
}

Suppression parse_line(std::string_view line) {
    const std::size_t colon = line.find(':');
    if (colon == std::string_view::npos) mistake("write KIND:PATTERN, such as leak:open_connection.");
    const std::string_view kind = trimmed(line.substr(0, colon));
    return {kind == "*" ? UINT32_MAX : choose_bit(kind, finding_names), glob_of(trimmed(line.substr(colon + 1)))};
}

std::string quotation(std::string_view line) {
    std::string shown(line.substr(0, longest_quotation));
    std::ranges::replace_if(
        shown, [](unsigned char letter) { return letter < ' ' || letter == 127; }, ' ');
    return line.size() > longest_quotation ? shown + "..." : shown;
}

}  // namespace

bool Suppression::matches(const std::string& name) const noexcept {
    return fnmatch(glob.c_str(), name.c_str(), FNM_CASEFOLD) == 0;
}

std::vector<Suppression> read_suppressions(const std::string& path) {
    std::vector<Suppression> found;
    std::size_t number = 0;
    for_each_item(contents_of(path), '\n', [&](std::string_view ended) {
        // A lone CR ends a line too.
        for_each_item(ended.substr(0, ended.find_last_not_of('\r') + 1), '\r', [&](std::string_view whole) {
            ++number;
            const std::string_view line = without_comment(trimmed(whole));
            try {
                if (!line.empty()) found.push_back(parse_line(line));
            } catch (const std::invalid_argument& remedy) {
                mistake("line " + std::to_string(number) + " of " + path + " is '" + quotation(line) +
                        "': " + remedy.what());
            }
        });
    });
    return found;
}

std::string suppression_for(std::string_view kind, std::string_view name) {
    std::string pattern = name.empty() ? "*" : "^" + std::string(name) + "$";
    for (std::size_t i = 1; i < pattern.size(); ++i) {
        const auto letter = static_cast<unsigned char>(pattern[i]);
        if (letter < ' ' || letter > '~' || letter == '"' || letter == '\'' || letter == '\\' ||
            (letter == '#' && pattern[i - 1] == ' '))
            pattern[i] = '*';
    }
    return std::string(kind) + ":" + pattern;
}

std::string were_suppressed(std::uint64_t count) {
    return std::to_string(count) + (count == 1 ? " finding was" : " findings were") + " suppressed";
}

}  // namespace anyverbs::settings
