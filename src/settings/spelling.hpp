// Forgiving comparison of what people type: letter case and '-' against '_' never matter.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace anyverbs::settings {

inline bool has(std::string_view text, std::string_view part) noexcept {
    return text.find(part) != std::string_view::npos;
}

inline std::string folded(std::string_view text) {
    std::string result(text);
    for (char& letter : result) {
        if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
        if (letter == '_') letter = '-';
    }
    return result;
}

inline std::size_t edit_distance(std::string_view from, std::string_view to) {
    std::vector<std::size_t> row(to.size() + 1);
    std::iota(row.begin(), row.end(), 0);
    for (const char letter : from) {
        std::size_t diagonal = row[0]++;
        for (std::size_t i = 1; i < row.size(); ++i) {
            const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
            diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
        }
    }
    return row.back();
}

// " Did you mean 'x'?" if one of the candidates is close to what was typed, else nothing.
inline std::string suggestion(std::string_view typed, const std::vector<std::string>& candidates) {
    const std::string word = folded(typed);
    const std::string* best = nullptr;
    std::size_t best_distance = std::min<std::size_t>(3, word.size());
    for (const std::string& candidate : candidates) {
        const bool abbreviates = word.size() >= 3 && folded(candidate).starts_with(word);
        const std::size_t distance = abbreviates ? 1 : edit_distance(word, folded(candidate));
        if (distance < best_distance) {
            best = &candidate;
            best_distance = distance;
        }
    }
    return best != nullptr ? " Did you mean '" + *best + "'?" : "";
}

// Gives the bit of one of the names. Throws std::invalid_argument, with the remedy.
inline std::uint32_t choose_bit(std::string_view text, std::span<const std::string_view> names) {
    const auto found = std::ranges::find(names, folded(text));
    if (found != names.end()) return 1U << (found - names.begin());
    std::string listed;
    for (const std::string_view name : names) listed.append(listed.empty() ? "" : ", ").append(name);
    throw std::invalid_argument("use " + listed + "." + suggestion(text, {names.begin(), names.end()}));
}

}  // namespace anyverbs::settings
