// What /sys and /dev/infiniband would hold if this process's devices were real.
#pragma once

#include <cstdint>
#include <span>

// The domain and bus of our PCI devices. Firmware numbers domains from 0, and Hyper-V, which does not, uses only bus 0.
#define ANYVERBS_PCI_BUS "6179:10"

namespace anyverbs::abi::paths {

struct Node {
    enum class Type : std::uint8_t { folder, file, link, device };

    const char* path;  // Absolute, with no links in it.
    Type type;
    const char* text;  // A file's content, or a link's target.
    // For a file whose content changes. It gives what takes the place of `text`.
    const char* (*read)(int device, std::uint32_t index);
    int device;
    std::uint32_t index;  // In a table.

    [[nodiscard]] const char* content() const { return read != nullptr ? read(device, index) : text; }
};

// Sorted by path. It lasts as long as the process, and never changes.
using View = std::span<const Node>;

}  // namespace anyverbs::abi::paths

// Defined in the core, which has the devices. Null if the settings are bad.
extern "C" [[gnu::visibility("default")]] const anyverbs::abi::paths::View* anyverbs_locate_view() noexcept;
