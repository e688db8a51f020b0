#include "cli/text.hpp"

#include <fmt/core.h>

#include <array>
#include <bit>
#include <cstdint>

namespace anyverbs::cli {
namespace {

// Takes one character of UTF-8 from the front. A byte that begins none counts as the replacement character.
std::uint32_t take_character(std::string_view& text) {
    constexpr std::uint32_t replacement = 0xfffd;
    constexpr std::array<std::uint32_t, 5> least{0, 0, 0x80, 0x800, 0x10000};
    const auto first = static_cast<unsigned char>(text.front());
    const std::size_t length = std::countl_one(first);
    text.remove_prefix(1);
    if (length == 0) return first;
    if (length == 1 || length > 4 || length - 1 > text.size()) return replacement;
    std::uint32_t code = first & 0x7fU >> length;
    for (const char next : text.substr(0, length - 1)) {
        if ((next & 0xc0) != 0x80) return replacement;
        code = code << 6 | (next & 0x3f);
    }
    if (code < least[length] || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff)) return replacement;
    text.remove_prefix(length - 1);
    return code;
}

}  // namespace

std::string printable(std::string_view text) {
    std::string result;
    for (const char letter : text) {
        if (letter >= ' ' && letter <= '~' && letter != '\\') {
            result += letter;
        } else {
            result += fmt::format("\\x{:02x}", static_cast<unsigned char>(letter));
        }
    }
    return result;
}

std::string json_text(std::string_view text) {
    std::string result = "\"";
    while (!text.empty()) {
        if (const std::uint32_t code = take_character(text); code > 0xffff) {
            result += fmt::format("\\u{:04x}\\u{:04x}", 0xd800 + ((code - 0x10000) >> 10), 0xdc00 + (code & 0x3ff));
        } else if (code < ' ' || code > '~' || code == '"' || code == '\\') {
            result += fmt::format("\\u{:04x}", code);
        } else {
            result += static_cast<char>(code);
        }
    }
    return result + '"';
}

std::string json_text_or_null(std::string_view text) { return text.empty() ? "null" : json_text(text); }

}  // namespace anyverbs::cli
