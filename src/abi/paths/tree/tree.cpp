#include "abi/paths/tree/tree.hpp"

#include <algorithm>

namespace anyverbs::abi::paths {

void Tree::add(const std::string& path, Node::Type type, const std::string& text) {
    const bool is_new = entries_.try_emplace(path, Entry{type, text}).second;
    if (const std::size_t slash = path.rfind('/'); is_new && slash != 0) add(path.substr(0, slash), Node::Type::folder);
}

void Tree::add_changing_file(const std::string& path, decltype(Node::read) read, int device, std::uint32_t index) {
    add(path, Node::Type::file);
    entries_.at(path) = {Node::Type::file, "", read, device, index};
}

// Programs read PCI addresses out of the text of a link, so it is what Linux gives: the shortest relative path that
// ends with the target's own name.
void Tree::add_link(const std::string& path, const std::string& target) {
    const auto same = static_cast<std::size_t>(std::ranges::mismatch(path, target).in1 - path.begin());
    const std::size_t common = path.rfind('/', same - 1) + 1;
    std::string text = target.substr(common);
    for (const char letter : path.substr(common)) {
        if (letter == '/') text.insert(0, "../");
    }
    add(path, Node::Type::link, text);
}

void Tree::add_to_class(const std::string& kind, const std::string& folder, const std::string& parent) {
    add_link("/sys/class/" + kind + folder.substr(folder.rfind('/')), folder);
    add_link(folder + "/subsystem", "/sys/class/" + kind);
    if (!parent.empty()) add_link(folder + "/device", parent);
}

std::vector<Node> Tree::nodes() const {
    std::vector<Node> all;
    all.reserve(entries_.size());
    for (const auto& [path, entry] : entries_)
        all.push_back({path.c_str(), entry.type, entry.text, entry.read, entry.device, entry.index});
    return all;
}

}  // namespace anyverbs::abi::paths
