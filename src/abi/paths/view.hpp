// What /sys, /dev/infiniband and RDMA netlink would tell if this process's devices were real.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

// The domain of our PCI devices. Firmware numbers domains from 0, and Hyper-V, which does not, uses only bus 0.
#define ANYVERBS_PCI_DOMAIN "6179"

namespace anyverbs::abi::paths {

constexpr std::uint64_t digest_of(std::string_view text, std::uint64_t digest = 0xcbf29ce484222325) noexcept {
    for (const char letter : text) digest = (digest ^ static_cast<std::uint8_t>(letter)) * 0x100000001b3;  // FNV-1a.
    return digest;
}

// Nothing for a file that can be opened, and fails with EINVAL when it is read.
using Content = std::optional<std::string_view>;

struct Node {
    enum class Type : std::uint8_t { folder, file, link, device };

    const char* path;  // Absolute, with no links in it.
    Type type = Type::file;
    std::string_view text{};  // A file's content, or a link's target.
    // For a file whose content changes. What it gives takes the place of `text`, until this thread's next call.
    Content (*read)(int device, std::uint32_t index) = nullptr;
    int device = 0;
    std::uint32_t index = 0;             // In a table.
    std::uint64_t id = digest_of(path);  // The same in every process.

    [[nodiscard]] Content content() const { return read != nullptr ? read(device, index) : text; }
};

// A device and its port, as they are now. Numbers are in host order.
struct DeviceFacts {
    const char* name;
    const char* firmware;
    const char* protocol;   // "ib" or "roce", or null.
    const char* interface;  // Null unless it is RoCE.
    std::uint32_t interface_index;
    std::uint64_t capabilities;
    std::uint64_t guid;
    std::uint64_t subnet_prefix;
    std::uint64_t port_capabilities;
    std::uint32_t lid;
    std::uint32_t manager_lid;
    std::uint8_t lid_mask_count;
    std::uint8_t node_type;
    std::uint8_t state;
    std::uint8_t physical_state;
};

// It lasts as long as the process, and never changes.
struct View {
    std::span<const Node> nodes;  // Sorted by path.
    int devices = 0;
    DeviceFacts (*facts_of)(int device) = nullptr;  // The texts last until this thread's next call.
};

}  // namespace anyverbs::abi::paths

// Defined in the core, which has the devices. Null if the settings are bad.
extern "C" [[gnu::visibility("default")]] const anyverbs::abi::paths::View* anyverbs_locate_view() noexcept;
