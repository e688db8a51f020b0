#include "settings/settings.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <iterator>
#include <optional>
#include <stdexcept>

#include "settings/collection.hpp"
#include "settings/lists.hpp"
#include "settings/quantities.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::settings {
namespace {

template <class Value>
struct Spelling {
    std::string_view word;
    Value value;
};

template <class Value>
Value choose(std::string_view text, std::initializer_list<Spelling<Value>> spellings, std::string_view accepted) {
    const std::string typed = folded(text);
    std::vector<std::string> words;
    for (const auto& [word, value] : spellings) {
        if (typed == word) return value;
        words.emplace_back(word);
    }
    throw std::invalid_argument("use " + std::string(accepted) + "." + suggestion(typed, words));
}

template <class Action>
void for_each_word(std::string_view list, Action action) {
    if (trimmed(list).ends_with(','))
        throw std::invalid_argument("the list ends with a comma. Leave out the space after it, or use quotes.");
    for_each_item(list, ',', [&](std::string_view item) { action(trimmed(item)); });
}

std::optional<bool> yes_or_no(std::string_view text) {
    constexpr std::array<std::string_view, 8> words{"on", "yes", "true", "1", "off", "no", "false", "0"};
    const auto* found = std::ranges::find(words, folded(text));
    if (found == words.end()) return std::nullopt;
    return found - words.begin() < 4;
}

template <bool Settings::*field>
void parse_flag(std::string_view text, Settings& settings) {
    const auto answer = yes_or_no(text);
    settings.*field =
        answer ? *answer
               : choose<bool>(text, {{"on", true}, {"yes", true}, {"true", true}, {"off", false}, {"false", false}},
                              "1 (or on, yes, true) or 0 (or off, no, false)");
}

void parse_fabric(std::string_view text, Settings& settings) {
    const bool well_formed =
        folded(text).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-") == std::string::npos;
    if (text.empty() || text.size() > max_fabric_length || !well_formed) {
        throw std::invalid_argument("use 1 to " + std::to_string(max_fabric_length) +
                                    " letters, digits, '_', '.' or '-'.");
    }
    settings.fabric = text;
}

void parse_host(std::string_view text, Settings& settings) {
    settings.host = host_named(trimmed(text));
    if (!settings.host)
        throw std::invalid_argument("use a number from 0 to " + std::to_string(max_hosts - 1) +
                                    ", or a name such as host1.");
}

void parse_nics(std::string_view text, Settings& settings) {
    using enum NicKind;
    const auto count = static_cast<std::size_t>(std::ranges::count(text, ',')) + 1;
    if (count > max_nics) {
        throw std::invalid_argument("that is " + std::to_string(count) + " devices; use at most " +
                                    std::to_string(max_nics) + ".");
    }
    settings.nics.clear();
    for_each_word(text, [&](std::string_view kind) {
        settings.nics.push_back(choose<NicKind>(kind, {{"generic", generic}, {"mlx5", mlx5}, {"efa", efa}},
                                                "generic, mlx5 or efa for each device"));
    });
}

void parse_link(std::string_view text, Settings& settings) {
    using enum LinkLayer;
    settings.link = choose<LinkLayer>(
        text,
        {{"infiniband", infiniband}, {"ib", infiniband}, {"ethernet", ethernet}, {"eth", ethernet}, {"roce", ethernet}},
        "infiniband (or ib) or ethernet (or eth, roce)");
}

void parse_direct_copy(std::string_view text, Settings& settings) {
    using enum DirectCopy;
    const auto answer = yes_or_no(text);
    settings.direct_copy = answer ? (*answer ? on : off)
                                  : choose<DirectCopy>(text, {{"on", on}, {"off", off}, {"no-ptracer", no_ptracer}},
                                                       "on, no-ptracer or off");
}

void parse_net(std::string_view text, Settings& settings) {
    settings.net.clear();
    for_each_word(text, [&](std::string_view name) {
        if (std::ranges::count(settings.net, name, &Interface::name) != 0)
            throw std::invalid_argument("give each device an interface of its own.");
        settings.net.push_back(find_interface(name));
    });
    settings.link = LinkLayer::ethernet;
}

void parse_allowed(std::string_view text, Settings& settings) {
    settings.allowed.clear();
    for_each_word(text, [&](std::string_view item) { settings.allowed.push_back(parse_subnet(item)); });
}

void parse_seed(std::string_view text, Settings& settings) { settings.seed = parse_whole_number(text); }

void parse_explain(std::string_view text, Settings& settings) {
    using enum Explain;
    const auto answer = yes_or_no(text);
    settings.explain = answer ? (*answer ? all : off)
                              : choose<Explain>(text, {{"all", all}, {"failures", failures}, {"off", off}},
                                                "all (or 1, on), failures or off (or 0)");
}

void parse_ignored(std::string_view text, Settings& settings) {
    settings.ignored = 0;
    for_each_word(text, [&](std::string_view item) { settings.ignored |= choose_bit(item, finding_names); });
}

void parse_suppressed(std::string_view text, Settings& settings) {
    settings.suppressions.clear();
    for_each_item(text, ':', [&](std::string_view path) {
        if (path == "-") throw std::invalid_argument("name a file. Here '-' does not stand for standard input.");
        if (!path.empty())
            std::ranges::move(read_suppressions(std::string(path)), std::back_inserter(settings.suppressions));
    });
}

// A list that begins by leaving a liberty out starts from all of them.
void parse_chaos(std::string_view text, Settings& settings) {
    std::optional<std::uint32_t> chosen;
    for_each_word(text, [&](std::string_view item) {
        const std::string word = folded(item);
        if (const auto answer = word == "all" ? true : yes_or_no(item)) {
            chosen = *answer ? all_liberties : 0;
        } else if (word.starts_with('-')) {
            chosen = chosen.value_or(all_liberties) & ~choose_bit(word.substr(1), liberty_names);
        } else {
            chosen = chosen.value_or(0) | choose_bit(item, liberty_names);
        }
    });
    settings.chaos = chosen.value_or(0);
}

void parse_memlock(std::string_view text, Settings& settings) {
    settings.memlock = folded(text) == "unlimited" ? std::nullopt : std::optional(parse_size(text));
}

void parse_faults(std::string_view text, Settings& settings) { settings.faults = parse_fault_rules(text); }

template <std::string Settings::*field>
void parse_file(std::string_view text, Settings& settings) {
    if (text.empty()) throw std::invalid_argument("name a file.");
    if (text == "-") throw std::invalid_argument("name a file. Here '-' does not stand for standard output.");
    // Absolute, because the program and its children may change folder.
    settings.*field = std::filesystem::absolute(text);
}

void parse_report(std::string_view text, Settings& settings) {
    parse_file<&Settings::report>(text, settings);
    settings.check = true;
}

constexpr std::array option_table{
    Option{"--fabric", "ANYVERBS_FABRIC", Option::Arity::one, "NAME",
           "Reach only the processes that use the same name (default: default)", parse_fabric},
    Option{"--host", "ANYVERBS_HOST", Option::Arity::one, "N",
           "Run on that simulated host of the fabric, such as 0 or host1", parse_host},
    Option{"--nic", "ANYVERBS_NIC", Option::Arity::many, "KIND",
           "The kind of device: generic (default), mlx5 or efa. Repeat it for up to 8 devices", parse_nics},
    Option{"--link", "ANYVERBS_LINK", Option::Arity::one, "LAYER",
           "The link layer of every port: infiniband (default) or ethernet", parse_link},
    Option{"--net", "ANYVERBS_NET", Option::Arity::many, "INTERFACE",
           "Reach real hosts by RoCEv2, on UDP port 4791 of this interface. Repeat it for each device", parse_net},
    Option{"--allow", "ANYVERBS_ALLOW", Option::Arity::many, "CIDR",
           "With --net, take packets only from these addresses (default: from all). May be repeated", parse_allowed},
    Option{"--direct-copy", "ANYVERBS_DIRECT_COPY", Option::Arity::one, "MODE",
           "Copy straight between processes: no-ptracer (default), on or off", parse_direct_copy},
    Option{"--reorder", "ANYVERBS_REORDER", Option::Arity::flag, "",
           "Deliver and complete SRD requests out of order, as EFA may", parse_flag<&Settings::reorder>},
    Option{"--seed", "ANYVERBS_SEED", Option::Arity::one, "NUMBER",
           "The same number gives the same random choices (default: 1, or a new one for --chaos and --fault)",
           parse_seed},
    Option{"--explain", "ANYVERBS_EXPLAIN", Option::Arity::flag, "",
           "Also explain what programs often recover from, and give advice on code that is not yours", parse_explain},
    Option{"--quiet", "ANYVERBS_QUIET", Option::Arity::flag, "",
           "Do not explain refused calls, failed requests and fatal events", parse_flag<&Settings::quiet>},
    Option{"--check", "ANYVERBS_CHECK", Option::Arity::flag, "",
           "Find misuse that hardware punishes only sometimes. An error makes the run fail",
           parse_flag<&Settings::check>},
    Option{"--ignore", "ANYVERBS_IGNORE", Option::Arity::many, "KIND",
           "Leave out that kind of finding, such as leak. May be repeated", parse_ignored},
    Option{"--suppress", "ANYVERBS_SUPPRESS", Option::Arity::files, "FILE",
           "Leave out the findings that match a line of this file, such as leak:my_function. May be repeated",
           parse_suppressed},
    Option{"--report", "ANYVERBS_REPORT", Option::Arity::file, "FILE",
           "Write each finding as a line of JSON. Turns --check on", parse_report},
    Option{"--memlock", "ANYVERBS_MEMLOCK", Option::Arity::one, "SIZE",
           "Limit each process's locked memory, as `ulimit -l` does on hardware", parse_memlock},
    Option{"--chaos", "ANYVERBS_CHAOS", Option::Arity::flag_or_many, "",
           "Take the liberties that real cards take. --chaos=LIST takes only those, and --chaos=-NAME all but that",
           parse_chaos},
    Option{"--fault", "ANYVERBS_FAULT", Option::Arity::rules, "RULE",
           "Inject a fault, such as 'drop share=1%' or 'fail=ENOMEM call=ibv_reg_mr nth=2'. May be repeated",
           parse_faults},
    Option{"--pcap", "ANYVERBS_PCAP", Option::Arity::file, "FILE",
           "Record the traffic of all processes as RoCEv2, for Wireshark", parse_file<&Settings::pcap>},
    Option{"--counters", "ANYVERBS_COUNTERS", Option::Arity::file, "FILE",
           "Have each process append a line of JSON with its traffic to this file", parse_file<&Settings::counters>},
    // Only the command acts on it.
    Option{"--require-traffic", "ANYVERBS_REQUIRE_TRAFFIC", Option::Arity::flag, "",
           "Fail a run that moved nothing over the NIC. --require-traffic=SIZE asks for at least that much",
           [](std::string_view text, Settings&) { parse_required_traffic(text); }},
};

}  // namespace

bool Settings::has(NicKind kind) const noexcept { return std::ranges::count(nics, kind) != 0; }

bool Settings::uses_seed() const noexcept {
    const auto is_random = [this](const FaultRule& rule) {
        return rule.share != 0 || (rule.action == FaultAction::reorder && has(NicKind::efa));
    };
    return chaos != 0 || (reorder && has(NicKind::efa)) || std::ranges::any_of(faults, is_random);
}

// Devices on one interface would have the same GIDs, so a single one goes to the first device of each fabric.
const Interface* Settings::interface_of(std::size_t position) const noexcept {
    if (net.size() != 1) return position < net.size() ? &net[position] : nullptr;
    const auto is_alike = [&](NicKind kind) { return (kind == NicKind::efa) == (nics[position] == NicKind::efa); };
    return std::ranges::none_of(std::span(nics).first(position), is_alike) ? net.data() : nullptr;
}

std::string Settings::site_of(std::optional<std::uint8_t> other_host) const {
    return other_host ? fabric + "@" + std::to_string(*other_host) : fabric;
}

std::string_view Option::separator() const noexcept {
    switch (arity) {
        case Arity::flag_or_many:
        case Arity::many: return ",";
        case Arity::files: return ":";
        case Arity::rules: return ";";
        default: return "";
    }
}

std::span<const Option> options() { return option_table; }

const Option& option(std::string_view name) {
    return *std::ranges::find_if(option_table, [name](const Option& row) { return row.name == name; });
}

void apply(const Option& option, std::string_view source, std::string_view text, Settings& settings) {
    try {
        option.parse(text, settings);
    } catch (const std::invalid_argument& remedy) {
        throw std::invalid_argument(std::string(source) + " cannot be '" + std::string(text) + "': " + remedy.what());
    }
}

Settings from_environment(Settings defaults) {
    Settings settings = std::move(defaults);
    for (const Option& option : option_table) {
        const char* text = std::getenv(option.variable);
        if (text != nullptr && *text != '\0') apply(option, option.variable, text, settings);
    }
    return settings;
}

void check_together(const Settings& settings) {
    if (settings.host && !settings.net.empty())
        throw std::invalid_argument("a simulated host cannot be on a real network. Leave out --net, or the host.");
    if (settings.net.size() > settings.nics.size()) {
        throw std::invalid_argument("--net names " + std::to_string(settings.net.size()) +
                                    " interfaces, which is more than there are devices. Give --nic once for each.");
    }
    for (const FaultRule& rule : settings.faults) {
        if (rule.needs_hosts() && !settings.host)
            throw std::invalid_argument("the fault rule '" + rule.text +
                                        "' needs simulated hosts. Add --hosts or --host.");
        check_device(rule, device_names(settings));
    }
}

void check_device(const FaultRule& rule, const std::vector<std::string>& names) {
    if (rule.device.empty() || std::ranges::count(names, folded(rule.device), folded) != 0) return;
    std::string listed;
    for (auto name = names.begin(); name != names.end(); ++name) {
        if (std::find(names.begin(), name, *name) == name) listed.append(" ").append(*name);
    }
    throw std::invalid_argument("the fault rule '" + rule.text + "' names the device '" + rule.device +
                                "', and there is only" + listed + ". Add devices with --nic.");
}

std::vector<std::string> device_names(std::span<const NicKind> nics) {
    constexpr std::array prefixes{"any_", "mlx5_", "efa_"};
    std::array<unsigned, prefixes.size()> counts{};
    std::vector<std::string> names;
    for (const NicKind kind : nics) {
        const auto row = static_cast<std::size_t>(kind);
        names.push_back(prefixes[row] + std::to_string(counts[row]++));
    }
    return names;
}

const char* name_of(NicKind kind) noexcept {
    return std::array{"generic", "mlx5", "efa"}[static_cast<std::size_t>(kind)];
}

std::string host_name(unsigned host) { return std::string(host_prefix) + std::to_string(host); }

}  // namespace anyverbs::settings
