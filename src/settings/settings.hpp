// The options of the software NIC. The command writes them to the environment and the library reads them back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "settings/network.hpp"

namespace anyverbs::settings {

inline constexpr std::size_t max_fabric_length = 48;
inline constexpr std::size_t max_nics = 8;

enum class NicKind : std::uint8_t { generic, mlx5, efa };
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
    std::optional<Interface> net;                 // --net, ANYVERBS_NET
    std::vector<Subnet> allowed;                  // --allow, ANYVERBS_ALLOW. Empty allows all.
    bool reorder = false;                         // --reorder, ANYVERBS_REORDER
    std::uint64_t seed = 1;                       // --seed, ANYVERBS_SEED
    bool explain = false;                         // --explain, ANYVERBS_EXPLAIN
    std::string counters;                         // --counters, ANYVERBS_COUNTERS
};

// One row of the table that defines both the command's options and the environment variables.
struct Option {
    enum class Arity : std::uint8_t { flag, one, many };

    const char* name;      // With its dashes.
    const char* variable;  // Holds the same text as the option; the values of a repeated option are joined by commas.
    Arity arity;
    const char* placeholder;
    const char* help;
    void (*parse)(std::string_view text, Settings& settings);
};

std::span<const Option> options();
// By its name, which must exist.
const Option& option(std::string_view name);

// Sets one option from its text. Throws std::invalid_argument, whose text starts with `source`, the option or variable
// that the text came from.
void apply(const Option& option, std::string_view source, std::string_view text, Settings& settings);

// An empty variable counts as unset.
// Throws std::invalid_argument, whose text names the variable, its value and what is accepted.
Settings from_environment(Settings defaults = {});

// The verbs name of each entry of `nics`: any_0, mlx5_0, efa_0, any_1...
std::vector<std::string> device_names(const Settings& settings);

}  // namespace anyverbs::settings
