// Collects the nodes of the view. This folder is part of the core, and may use the C++ runtime.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "abi/paths/view.hpp"

namespace anyverbs::abi::paths {

class Tree {
public:
    // The folders above it come too, up to the root.
    void add(const std::string& path, Node::Type type, const std::string& text = {});
    void add_file(const std::string& path, const std::string& line) { add(path, Node::Type::file, line + "\n"); }
    void add_changing_file(const std::string& path, decltype(Node::read) read, int device, std::uint32_t index = 0);
    // Both are absolute, and under /sys.
    void add_link(const std::string& path, const std::string& target);
    // Lists a folder under /sys/class, and links it to that class and to its parent device.
    void add_to_class(const std::string& kind, const std::string& folder, const std::string& parent);

    // They point into the tree.
    [[nodiscard]] std::vector<Node> nodes() const;

private:
    struct Entry {
        Node::Type type;
        std::string text;
        decltype(Node::read) read = nullptr;
        int device = 0;
        std::uint32_t index = 0;
    };

    std::map<std::string, Entry> entries_;
};

}  // namespace anyverbs::abi::paths
