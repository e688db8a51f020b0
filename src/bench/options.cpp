#include "bench/options.hpp"

#include <fmt/core.h>
#include <sched.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <stdexcept>
#include <string_view>

#include "bench/command_line.hpp"
#include "settings/quantities.hpp"
#include "settings/settings.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::bench {
namespace {

template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> text, Arguments&&... arguments) {
    throw std::invalid_argument(fmt::format(text, std::forward<Arguments>(arguments)...));
}

// Nothing unless `parse` takes the text and it lies within the bounds. The caller's message can name those.
std::optional<std::uint64_t> within(std::uint64_t (*parse)(std::string_view), std::string_view text,
                                    std::uint64_t least, std::uint64_t most) {
    try {
        const std::uint64_t value = parse(text);
        return value >= least && value <= most ? std::optional(value) : std::nullopt;
    } catch (const std::invalid_argument&) {
        return std::nullopt;
    }
}

std::uint32_t parse_size(std::string_view text) {
    if (const auto bytes = within(settings::parse_size, text, 1, max_size)) return static_cast<std::uint32_t>(*bytes);
    refuse("--size cannot be '{}'. Give from 1 byte to {} MiB, as in 8, 4K or 1MiB.", text, max_size >> 20U);
}

std::vector<std::uint32_t> parse_sizes(const std::vector<std::string>& words) {
    std::vector<std::uint32_t> sizes;
    for (const std::string& word : words) {
        const std::size_t dash = word.ends_with('-') ? std::string::npos : word.find('-', 1);
        const std::uint32_t first = parse_size(word.substr(0, dash));
        const std::uint32_t last = dash == std::string::npos ? first : parse_size(word.substr(dash + 1));
        if (first > last) refuse("--size cannot be '{}'. Put the smaller end of a range first.", word);
        for (std::uint32_t size = first; size < last; size *= 2) sizes.push_back(size);
        sizes.push_back(last);
    }
    return sizes;
}

std::chrono::duration<double> parse_time(std::string_view text) {
    if (const auto time = within(settings::parse_duration, text, 1'000'000, 10'000'000'000)) {
        return std::chrono::nanoseconds(*time);
    }
    refuse("--time cannot be '{}'. Give from 1ms to 10s, with the unit.", text);
}

Operation parse_operation(const std::string& word) {
    const auto* found = std::ranges::find(operation_names, settings::folded(word));
    if (found == operation_names.end()) {
        refuse("'{}' is not an operation. Use send, write or read.{}", word,
               settings::suggestion(word, {operation_names.begin(), operation_names.end()}));
    }
    return static_cast<Operation>(found - operation_names.begin());
}

std::vector<int> choose_cpus(const std::vector<std::string>& words) {
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set) != 0) CPU_ZERO(&set);
    std::vector<int> allowed;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (CPU_ISSET(cpu, &set)) allowed.push_back(cpu);
    }
    if (words.empty()) return allowed.empty() ? allowed : std::vector{allowed[0], allowed[1 % allowed.size()]};

    std::vector<int> chosen;
    for (const std::string& word : words) {
        const auto cpu = within(settings::parse_whole_number, word, 0, CPU_SETSIZE - 1);
        if (words.size() != 2 || !cpu || !CPU_ISSET(*cpu, &set)) {
            refuse("--cpus cannot be '{}'. Give two CPUs with a comma between. This process may use {}.",
                   CLI::detail::join(words), CLI::detail::join(allowed, ", "));
        }
        chosen.push_back(static_cast<int>(*cpu));
    }
    return chosen;
}

void parse_address(const std::string& text, Options& options) {
    const bool listens = options.form == Options::Form::listen;
    const std::size_t colon = text.rfind(':');
    const std::string digits = colon == std::string::npos ? text : text.substr(colon + 1);
    const auto port = within(settings::parse_whole_number, digits, listens ? 0 : 1, UINT16_MAX);
    if (!port) {
        refuse(
            "{} cannot be '{}'. End it with a port from {} to 65535, as in 7471, 192.0.2.1:7471 or [2001:db8::1]:7471.",
            listens ? "--listen" : "--connect", text, listens ? 0 : 1);
    }
    options.port = static_cast<std::uint16_t>(*port);
    if (colon != std::string::npos) options.host = CLI::detail::trim_copy(text.substr(0, colon), "[]");
}

[[noreturn]] void refuse_option(const CLI::App& app, const std::string& word) {
    std::vector<std::string> names;
    for (const CLI::Option* option : app.get_options()) names.push_back(option->get_name());
    const std::string name = word.substr(0, word.find('='));
    if (std::ranges::any_of(settings::options(), [&](const settings::Option& option) { return name == option.name; }))
        refuse("{} is an option of run: anyverbs run {} ... -- anyverbs bench", name, name);
    refuse("unknown option '{}'.{}", name, settings::suggestion(name, names));
}

}  // namespace

std::optional<Options> parse_options(int argc, char** argv) {
    CLI::App app("", "anyverbs bench");
    CommandLine given(app);
    try {
        app.parse(argc, argv);
    } catch (const CLI::Success& request) {
        app.exit(request);
        return std::nullopt;
    } catch (const CLI::ParseError& error) {
        throw std::invalid_argument(error.what());
    }
    for (const std::string& word : app.remaining()) {
        if (word != "--") refuse_option(app, word);
    }

    Options options = given.options;
    if (*given.listen && *given.connect) refuse("give --listen on one host and --connect on the other, not both.");
    for (const CLI::Option* option : given.measuring) {
        if (*option && *given.listen) refuse("{} belongs to the side that has --connect.", option->get_name());
    }
    if (*given.listen || *given.connect) {
        for (const CLI::Option* option : given.one_host) {
            if (*option) refuse("{} is for one host. Between two, the address picks the device.", option->get_name());
        }
        options.form = *given.listen ? Options::Form::listen : Options::Form::connect;
        parse_address(given.address, options);
    } else {
        options.cpus = choose_cpus(given.cpus);
    }
    std::ranges::transform(given.operations, std::back_inserter(options.operations), parse_operation);
    options.sizes = parse_sizes(given.sizes);
    options.time = parse_time(given.time);
    settings::from_environment();  // Or the NIC of each process would report a bad variable too.
    return options;
}

}  // namespace anyverbs::bench
