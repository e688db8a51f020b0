// The options of the software NIC. The command writes them to the environment and the library reads them back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace anyverbs::settings {

inline constexpr std::size_t max_fabric_length = 48;
inline constexpr std::size_t max_nics = 8;

enum class NicKind : std::uint8_t { generic };
enum class LinkLayer : std::uint8_t { infiniband, ethernet };

// Whether processes may copy straight to and from each other's ordinary memory.
enum class DirectCopy : std::uint8_t {
    on,          // Where Yama would forbid it, allow it with PR_SET_PTRACER.
    no_ptracer,  // Only where the system allows it already.
    off,         // Never call process_vm_readv or process_vm_writev.
};

struct Settings {
    std::string fabric = "default";               // --fabric, ANYVERBS_FABRIC
    std::vector<NicKind> nics{NicKind::generic};  // --nic, ANYVERBS_NIC
    LinkLayer link = LinkLayer::infiniband;       // --link, ANYVERBS_LINK
    DirectCopy direct_copy = DirectCopy::on;      // --direct-copy, ANYVERBS_DIRECT_COPY
    bool explain = false;                         // --explain, ANYVERBS_EXPLAIN
};

// Throws std::invalid_argument, whose text names the variable, its value and what is accepted.
Settings from_environment();

// The verbs name of each entry of `nics`: any_0, any_1...
std::vector<std::string> device_names(const Settings& settings);

}  // namespace anyverbs::settings
