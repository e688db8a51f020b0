// Where the cards sit: each behind a root port of its own, near one of the machine's NUMA nodes.
#pragma once

#include <cstdint>
#include <string>

#include "abi/paths/tree/tree.hpp"

namespace anyverbs::abi::paths {

// What no maker has: PCI's list of vendors leaves it free.
inline constexpr std::uint16_t own_pci_vendor = 0x6179;

struct PciFunction {
    const char* driver;
    std::uint16_t vendor;
    std::uint16_t device;
    std::uint32_t class_code;
};

// Adds the card at that position, of so many. Returns its folder.
std::string add_pci_card(Tree& tree, const PciFunction& card, unsigned position, unsigned count);

}  // namespace anyverbs::abi::paths
