// Lists as people type them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>

namespace anyverbs::settings {

// Without the blanks around it. Editors and web pages add no-break spaces and byte order marks, which nobody sees.
inline std::string_view trimmed(std::string_view text) {
    for (std::size_t before = 0; std::exchange(before, text.size()) != text.size();) {
        for (const std::string_view blank : {" ", "\t", "\xc2\xa0", "\xef\xbb\xbf"}) {
            if (text.starts_with(blank)) text.remove_prefix(blank.size());
            if (text.ends_with(blank)) text.remove_suffix(blank.size());
        }
    }
    return text;
}

// Empty items count too, so that the action can refuse them.
template <class Action>
void for_each_item(std::string_view text, char separator, Action action) {
    for (std::size_t start = 0; start <= text.size();) {
        const std::size_t end = std::min(text.find(separator, start), text.size());
        action(text.substr(start, end - start));
        start = end + 1;
    }
}

}  // namespace anyverbs::settings
