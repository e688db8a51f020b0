#include "settings/settings.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <stdexcept>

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

void parse_fabric(std::string_view text, Settings& settings) {
    const bool well_formed =
        folded(text).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-") == std::string::npos;
    if (text.empty() || text.size() > max_fabric_length || !well_formed) {
        throw std::invalid_argument("use 1 to " + std::to_string(max_fabric_length) +
                                    " letters, digits, '_', '.' or '-'.");
    }
    settings.fabric = text;
}

void parse_nics(std::string_view text, Settings& settings) {
    const auto count = static_cast<std::size_t>(std::ranges::count(text, ',')) + 1;
    if (count > max_nics) {
        throw std::invalid_argument("that is " + std::to_string(count) + " devices; use at most " +
                                    std::to_string(max_nics) + ".");
    }
    settings.nics.clear();
    while (settings.nics.size() < count) {
        const std::string_view kind = text.substr(0, text.find(','));
        settings.nics.push_back(choose<NicKind>(kind, {{"generic", NicKind::generic}}, "generic for each device"));
        text.remove_prefix(std::min(text.size(), kind.size() + 1));
    }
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
    settings.direct_copy = choose<DirectCopy>(text,
                                              {{"on", on},
                                               {"yes", on},
                                               {"true", on},
                                               {"1", on},  //
                                               {"off", off},
                                               {"no", off},
                                               {"false", off},
                                               {"0", off},
                                               {"no-ptracer", no_ptracer}},
                                              "on, no-ptracer or off");
}

void parse_explain(std::string_view text, Settings& settings) {
    settings.explain = choose<bool>(text,
                                    {{"on", true},
                                     {"yes", true},
                                     {"true", true},
                                     {"1", true},  //
                                     {"off", false},
                                     {"no", false},
                                     {"false", false},
                                     {"0", false}},
                                    "1 (or on, yes, true) or 0 (or off, no, false)");
}

void parse_counters(std::string_view text, Settings& settings) {
    if (text.empty()) throw std::invalid_argument("name a file.");
    // Absolute, because the program and its children may change folder.
    settings.counters = std::filesystem::absolute(text);
}

constexpr std::array option_table{
    Option{"--fabric", "ANYVERBS_FABRIC", Option::Arity::one, "NAME",
           "Reach only the processes that use the same name (default: default)", parse_fabric},
    Option{"--nic", "ANYVERBS_NIC", Option::Arity::many, "KIND",
           "The kind of device: generic. Repeat it for up to 8 devices (default: one)", parse_nics},
    Option{"--link", "ANYVERBS_LINK", Option::Arity::one, "LAYER",
           "The link layer of every port: infiniband (default) or ethernet", parse_link},
    Option{"--direct-copy", "ANYVERBS_DIRECT_COPY", Option::Arity::one, "MODE",
           "Copy straight between processes: on (default), no-ptracer or off", parse_direct_copy},
    Option{"--explain", "ANYVERBS_EXPLAIN", Option::Arity::flag, "",
           "Print the cause of each refused call and failed request on stderr", parse_explain},
    Option{"--counters", "ANYVERBS_COUNTERS", Option::Arity::one, "FILE",
           "Have each process append a line of JSON with its traffic to this file", parse_counters},
};

}  // namespace

std::span<const Option> options() { return option_table; }

void apply(const Option& option, std::string_view source, std::string_view text, Settings& settings) {
    try {
        option.parse(text, settings);
    } catch (const std::invalid_argument& remedy) {
        throw std::invalid_argument(std::string(source) + " cannot be '" + std::string(text) + "': " + remedy.what());
    }
}

Settings from_environment() {
    Settings settings;
    for (const Option& option : option_table) {
        const char* text = std::getenv(option.variable);
        if (text != nullptr && *text != '\0') apply(option, option.variable, text, settings);
    }
    return settings;
}

std::vector<std::string> device_names(const Settings& settings) {
    std::vector<std::string> names(settings.nics.size());
    for (std::size_t i = 0; i < names.size(); ++i) names[i] = "any_" + std::to_string(i);
    return names;
}

}  // namespace anyverbs::settings
