// Text that comes from users or other processes, as printable ASCII.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace anyverbs::cli {

// For a terminal.
std::string printable(std::string_view text);
// With its quotes.
std::string json_text(std::string_view text);
// The same, but null if it is empty.
std::string json_text_or_null(std::string_view text);

// One item to a line. `describe` gives its JSON.
template <class Item, class Describe>
std::string json_list(const std::vector<Item>& items, Describe describe, std::string_view indent) {
    std::string list = "[";
    for (const Item& item : items) list.append(list.size() > 1 ? ",\n" : "\n").append(indent).append(describe(item));
    return list + "]";
}

}  // namespace anyverbs::cli
