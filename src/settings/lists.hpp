// Lists as people type them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

namespace anyverbs::settings {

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
