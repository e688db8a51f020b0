#include "abi/paths/tree/pci.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/pci_regs.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <vector>

#include "nic/base/descriptor.hpp"

namespace anyverbs::abi::paths {
namespace {

constexpr PciFunction root_port{"pcieport", own_pci_vendor, 0x100, 0x060400};
constexpr unsigned link_width = 16;
constexpr unsigned link_generation = 4;
constexpr const char* link_speed = "16.0 GT/s PCIe";

// Empty if it cannot be read.
std::string first_line_of(const std::string& path) {
    std::array<char, 4096> bytes{};
    const nic::Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!file || read(file.get(), bytes.data(), bytes.size() - 1) < 0) return {};
    const std::string text = bytes.data();
    return text.substr(0, text.find('\n'));
}

// From a list such as "0-3,8".
std::vector<unsigned> numbers_in(const std::string& list) {
    constexpr unsigned long most = 1 << 16;
    std::vector<unsigned> numbers;
    for (const char* at = list.c_str(); *at >= '0' && *at <= '9';) {
        char* end = nullptr;
        const unsigned long first = std::strtoul(at, &end, 10);
        const unsigned long last = *end == '-' ? std::strtoul(end + 1, &end, 10) : first;
        for (unsigned long number = first; number <= last && number < most; ++number) numbers.push_back(number);
        at = *end == ',' ? end + 1 : end;
    }
    return numbers;
}

// In words of 32 bits, the highest first.
std::string mask_of(const std::vector<unsigned>& numbers) {
    std::vector<std::uint32_t> words(1);
    for (const unsigned number : numbers) {
        if (number / 32 >= words.size()) words.resize(number / 32 + 1);
        words[number / 32] |= 1U << number % 32;
    }
    std::string text = fmt::format("{:x}", words.back());
    for (std::size_t i = words.size() - 1; i-- > 0;) text += fmt::format(",{:08x}", words[i]);
    return text;
}

struct Locality {
    int node = -1;  // As Linux says on a machine without NUMA.
    std::string cpu_list;
    std::string cpu_mask;
};

// The cards are spread evenly, and in order, over the nodes that have processors.
Locality locality_of(unsigned position, unsigned count) {
    Locality near;
    const std::vector<unsigned> nodes = numbers_in(first_line_of("/sys/devices/system/node/has_cpu"));
    if (!nodes.empty()) {
        near.node = static_cast<int>(nodes[position * nodes.size() / count]);
        near.cpu_list = first_line_of(fmt::format("/sys/devices/system/node/node{}/cpulist", near.node));
    }
    if (near.cpu_list.empty()) near.cpu_list = fmt::format("0-{}", sysconf(_SC_NPROCESSORS_CONF) - 1);
    near.cpu_mask = mask_of(numbers_in(near.cpu_list));
    return near;
}

// The configuration space, whose one capability is PCI Express.
std::string configuration_of(const PciFunction& function, unsigned bus) {
    constexpr unsigned express = PCI_STD_HEADER_SIZEOF;
    const bool is_bridge = function.class_code == root_port.class_code;
    std::string bytes(PCI_CFG_SPACE_SIZE, '\0');
    const auto put = [&](unsigned offset, std::uint32_t value) {
        for (; value != 0; value >>= 8) bytes[offset++] = static_cast<char>(value);
    };
    put(PCI_VENDOR_ID, function.vendor);
    put(PCI_DEVICE_ID, function.device);
    put(PCI_COMMAND, PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER);
    put(PCI_STATUS, PCI_STATUS_CAP_LIST);
    put(PCI_CLASS_PROG, function.class_code);
    put(PCI_CAPABILITY_LIST, express);
    if (is_bridge) {
        put(PCI_HEADER_TYPE, PCI_HEADER_TYPE_BRIDGE);
        put(PCI_PRIMARY_BUS, bus);
        put(PCI_SECONDARY_BUS, bus + 1);
        put(PCI_SUBORDINATE_BUS, bus + 1);
        // A window whose base is above its limit is closed.
        put(PCI_IO_BASE, 0xf0);
        put(PCI_MEMORY_BASE, 0xfff0);
        put(PCI_PREF_MEMORY_BASE, 0xfff0);
    } else {
        put(PCI_SUBSYSTEM_VENDOR_ID, function.vendor);
        put(PCI_SUBSYSTEM_ID, function.device);
    }
    put(express + PCI_CAP_LIST_ID, PCI_CAP_ID_EXP);
    put(express + PCI_EXP_FLAGS, (is_bridge ? PCI_EXP_TYPE_ROOT_PORT : PCI_EXP_TYPE_ENDPOINT) << 4 | 2);
    put(express + PCI_EXP_LNKCAP, link_width << 4 | link_generation);
    put(express + PCI_EXP_LNKSTA, link_width << 4 | link_generation);
    return bytes;
}

// Makes the bus too. `above` is the folder of the bridge that leads to it. Returns the function's folder.
std::string add_function(Tree& tree, const std::string& above, unsigned bus, const PciFunction& function,
                         const Locality& near) {
    const std::string bus_name = fmt::format(ANYVERBS_PCI_DOMAIN ":{:02x}", bus);
    const std::string bus_folder = above + "/pci_bus/" + bus_name;
    tree.add_to_class("pci_bus", bus_folder, above);
    tree.add_file(bus_folder + "/cpuaffinity", near.cpu_mask);
    tree.add_file(bus_folder + "/cpulistaffinity", near.cpu_list);

    const std::string address = bus_name + ":00.0";
    std::string folder = above + "/" + address;
    const auto file = [&](const char* name, const std::string& line) { tree.add_file(folder + "/" + name, line); };
    // Not under /sys/bus/pci, where it would hide a real driver of that name.
    const std::string driver = std::string("/sys/bus/anyverbs/drivers/") + function.driver;
    tree.add_link(driver + "/" + address, folder);
    tree.add_link(folder + "/driver", driver);
    tree.add_link("/sys/bus/pci/devices/" + address, folder);
    tree.add_link(folder + "/subsystem", "/sys/bus/pci");
    tree.add(folder + "/config", Node::Type::file, configuration_of(function, bus));
    for (const char* name : {"vendor", "subsystem_vendor"}) file(name, fmt::format("{:#06x}", function.vendor));
    for (const char* name : {"device", "subsystem_device"}) file(name, fmt::format("{:#06x}", function.device));
    for (const char* name : {"current_link_speed", "max_link_speed"}) file(name, link_speed);
    for (const char* name : {"current_link_width", "max_link_width"}) file(name, std::to_string(link_width));
    file("class", fmt::format("{:#08x}", function.class_code));
    file("revision", "0x00");
    file("irq", "0");
    file("numa_node", std::to_string(near.node));
    file("local_cpus", near.cpu_mask);
    file("local_cpulist", near.cpu_list);
    file("uevent", fmt::format("DRIVER={0}\nPCI_CLASS={1:X}\nPCI_ID={2:04X}:{3:04X}\nPCI_SUBSYS_ID={2:04X}:{3:04X}\n"
                               "PCI_SLOT_NAME={4}",
                               function.driver, function.class_code, function.vendor, function.device, address));
    std::string resources;  // Six base addresses and a ROM, none of them in use.
    for (int i = 0; i <= PCI_STD_NUM_BARS; ++i) resources += fmt::format("{0:#018x} {0:#018x} {0:#018x}\n", 0);
    tree.add(folder + "/resource", Node::Type::file, resources);
    return folder;
}

}  // namespace

std::string add_pci_card(Tree& tree, const PciFunction& card, unsigned position, unsigned count) {
    const Locality near = locality_of(position, count);
    const unsigned bus = 0x10 * (position + 1);
    const std::string root = fmt::format("/sys/devices/pci" ANYVERBS_PCI_DOMAIN ":{:02x}", bus);
    return add_function(tree, add_function(tree, root, bus, root_port, near), bus + 1, card, near);
}

}  // namespace anyverbs::abi::paths
