// The options of the software NIC. The command writes them to the environment and the library reads them back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "settings/fault_rule.hpp"
#include "settings/findings.hpp"
#include "settings/hosts.hpp"
#include "settings/liberties.hpp"
#include "settings/network.hpp"
#include "settings/suppressions.hpp"

namespace anyverbs::settings {

inline constexpr std::size_t max_fabric_length = 48;
// The exit status for a mistake in an option or a variable.
inline constexpr int status_usage = 2;
// How the file of --pcap begins. This one says that its times are in nanoseconds.
inline constexpr std::uint32_t pcap_magic = 0xa1b23c4d;

enum class NicKind : std::uint8_t { generic, mlx5, efa };
enum class LinkLayer : std::uint8_t { infiniband, ethernet };

// Whether processes may copy straight to and from each other's ordinary memory.
enum class DirectCopy : std::uint8_t {
    on,          // Where Yama would forbid it, allow it with PR_SET_PTRACER.
    no_ptracer,  // Only where the system allows it already.
    off,         // Never call process_vm_readv or process_vm_writev.
};

enum class Explain : std::uint8_t {
    off,
    failures,  // Holds back what programs often recover from.
    all,
};

struct Settings {
    std::string fabric = "default";                   // --fabric, ANYVERBS_FABRIC
    std::optional<std::uint8_t> host;                 // --host, ANYVERBS_HOST
    std::vector<NicKind> nics{NicKind::generic};      // --nic, ANYVERBS_NIC
    LinkLayer link = LinkLayer::infiniband;           // --link, ANYVERBS_LINK
    DirectCopy direct_copy = DirectCopy::no_ptracer;  // --direct-copy, ANYVERBS_DIRECT_COPY
    std::vector<Interface> net;                       // --net, ANYVERBS_NET
    std::vector<Subnet> allowed;                      // --allow, ANYVERBS_ALLOW. Empty allows all.
    bool reorder = false;                             // --reorder, ANYVERBS_REORDER
    std::uint64_t seed = 1;                           // --seed, ANYVERBS_SEED
    Explain explain = Explain::off;                   // --explain, ANYVERBS_EXPLAIN
    bool quiet = false;                               // --quiet, ANYVERBS_QUIET
    bool check = false;                               // --check, ANYVERBS_CHECK
    std::uint32_t ignored = 0;                        // --ignore, ANYVERBS_IGNORE. A bit for each FindingKind.
    std::vector<Suppression> suppressions;            // --suppress, ANYVERBS_SUPPRESS
    std::string report;                               // --report, ANYVERBS_REPORT
    std::optional<std::uint64_t> memlock;             // --memlock, ANYVERBS_MEMLOCK
    std::uint32_t chaos = 0;                          // --chaos, ANYVERBS_CHAOS. A bit for each Liberty.
    std::vector<FaultRule> faults;                    // --fault, ANYVERBS_FAULT
    std::string pcap;                                 // --pcap, ANYVERBS_PCAP
    std::string counters;                             // --counters, ANYVERBS_COUNTERS

    [[nodiscard]] Explain explanations() const noexcept { return quiet ? Explain::off : explain; }
    [[nodiscard]] bool allows(Liberty liberty) const noexcept { return (chaos & bit_of(liberty)) != 0; }
    [[nodiscard]] bool has(NicKind kind) const noexcept;
    [[nodiscard]] bool uses_seed() const noexcept;
    [[nodiscard]] bool has_wire() const noexcept { return host || !net.empty(); }
    // Null for a device that --net leaves off the network.
    [[nodiscard]] const Interface* interface_of(std::size_t position) const noexcept;
    // The name under which the processes of one host meet: the fabric's, with @N for a simulated host.
    [[nodiscard]] std::string site() const { return site_of(host); }
    [[nodiscard]] std::string site_of(std::optional<std::uint8_t> other_host) const;
};

// One row of the table that defines both the command's options and the environment variables.
struct Option {
    enum class Arity : std::uint8_t { flag, flag_or_many, one, file, files, many, rules };

    const char* name;      // With its dashes.
    const char* variable;  // Holds the same text as the option. Repeats are joined by separator().
    Arity arity;
    const char* placeholder;
    const char* help;
    void (*parse)(std::string_view text, Settings& settings);

    [[nodiscard]] bool is_flag() const noexcept { return arity == Arity::flag || arity == Arity::flag_or_many; }
    // Empty if only the last of its repeats counts.
    [[nodiscard]] std::string_view separator() const noexcept;
};

std::span<const Option> options();
// By its name, which must exist.
const Option& option(std::string_view name);

// Sets one option from its text. Throws std::invalid_argument, whose text starts with `source`, the option or variable
// that the text came from.
void apply(const Option& option, std::string_view source, std::string_view text, Settings& settings);

// Throws std::invalid_argument if two options do not fit, as when a fault rule names a device that is not among `nics`.
void check_together(const Settings& settings);

// The part of that for one rule.
void check_device(const FaultRule& rule, const std::vector<std::string>& names);

// An empty variable counts as unset.
// Throws std::invalid_argument, whose text names the variable, its value and what is accepted.
Settings from_environment(Settings defaults = {});

// The verbs name of each entry of `nics`: any_0, mlx5_0, efa_0, any_1...
std::vector<std::string> device_names(std::span<const NicKind> nics);
inline std::vector<std::string> device_names(const Settings& settings) { return device_names(settings.nics); }

const char* name_of(NicKind kind) noexcept;
std::string host_name(unsigned host);

}  // namespace anyverbs::settings
