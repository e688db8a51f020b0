// Reads the command line of `anyverbs`, and calls the subcommand.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "cli/command_line.hpp"
#include "cli/commands.hpp"
#include "cli/completion.hpp"
#include "cli/hosts.hpp"
#include "cli/idle_options.hpp"
#include "cli/manual.hpp"
#include "settings/lists.hpp"
#include "settings/quantities.hpp"
#include "settings/settings.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::cli {
namespace {

using settings::Option;

bool takes_value(std::string_view word) {
    return settings::folded(word) == "--hosts" ||
           std::ranges::any_of(settings::options(), [name = settings::folded(word)](const Option& option) {
               return name == option.name && !option.is_flag();
           });
}

// A flag takes a value only after '='. After a space, the value would be taken for the program.
bool is_value_of(const std::string& flag, std::string_view word) {
    const std::string first = settings::folded(word.substr(0, word.find(',')));
    if (flag == "--explain") return first == "all" || first == "failures" || first == "off";
    if (flag == "--require-traffic") return settings::is_size(word);
    return flag == "--chaos" &&
           (first == "all" ||
            std::ranges::count(settings::liberty_names, first.substr(first.starts_with('-') ? 1 : 0)) != 0);
}

// How many leading words are ours. The rest belong to the program, and no parser may reinterpret them.
std::size_t count_own_words(std::span<char*> words) {
    const std::string subcommand = words.size() < 2 ? "" : settings::folded(words[1]);
    if (subcommand != "run") return subcommand == "bench" || subcommand == "ssh" ? 2 : words.size();
    bool value_due = false;
    for (std::size_t i = 2; i < words.size(); ++i) {
        const std::string_view word = words[i];
        if (word == "--" && value_due)
            throw std::invalid_argument(std::string(words[i - 1]) + " needs a value before '--'.");
        if (const std::string flag = settings::folded(words[i - 1]); is_value_of(flag, word))
            throw std::invalid_argument("write " + flag + "=" + std::string(word) + ", with the equals sign.");
        if (settings::folded(word) == "--chaos=")
            throw std::invalid_argument("--chaos= needs a list of liberties. For all of them, leave out the '='.");
        if (word == "--" || (!value_due && !word.starts_with('-'))) return i;
        value_due = !value_due && takes_value(word);
    }
    return words.size();
}

// The program and its children may change folder, and /dev/stdin means another file to each.
std::string canonical_paths(std::string_view list) {
    std::string paths;
    settings::for_each_item(list, ':', [&](std::string_view path) {
        if (path.empty()) return;
        const std::string whole = std::filesystem::canonical(path);
        if (whole.find(':') != std::string::npos)
            throw std::invalid_argument("--suppress cannot use " + whole +
                                        ", since a ':' separates two files. Copy it to a path without one.");
        paths.append(paths.empty() ? "" : ":").append(whole);
    });
    return paths;
}

// Checks the options that were given and passes them on in their variables.
void export_options(const CLI::App& subcommand) {
    for (const Option& option : settings::options()) {
        const CLI::Option* given = subcommand.get_option_no_throw(option.name);
        if (given == nullptr || given->empty()) continue;
        const std::vector<std::string>& values = given->results();
        const std::string separator(option.separator());
        const std::string text = separator.empty() ? values.back() : CLI::detail::join(values, separator);
        for (const std::string& value : values) {
            if (value.starts_with("--"))
                throw std::invalid_argument(std::string(option.name) + " needs a value before '" + value + "'.");
            if (value.empty() && option.arity == Option::Arity::files)
                throw std::invalid_argument(std::string(option.name) + " cannot be '': name a file.");
        }
        settings::Settings checked;
        if (option.arity == Option::Arity::rules) {
            for (const std::string& rule : values) settings::apply(option, option.name, rule, checked);
        }
        settings::apply(option, option.name, text, checked);
        setenv(option.variable,
               option.arity == Option::Arity::file ? std::filesystem::absolute(text).c_str() : text.c_str(), 1);
        if (std::string_view(option.name) == "--explain") unsetenv("ANYVERBS_QUIET");  // Of an outer run.
    }
}

// A variable may be overruled, since it may come from an outer run.
void refuse_contradictions(const CLI::App& subcommand) {
    const auto given = [&](const char* name, settings::Settings& parsed) {
        const CLI::Option* option = subcommand.get_option_no_throw(name);
        if (option == nullptr || option->empty()) return false;
        settings::apply(settings::option(name), name, option->results().back(), parsed);
        return true;
    };
    settings::Settings parsed;
    if (given("--net", parsed) && given("--link", parsed) && parsed.link != settings::LinkLayer::ethernet)
        throw std::invalid_argument("--net needs the link layer ethernet. Leave out --link.");
    if (given("--explain", parsed) && given("--quiet", parsed) && parsed.quiet &&
        parsed.explain != settings::Explain::off)
        throw std::invalid_argument("give --explain or --quiet, not both.");
}

// Zero without --hosts. The settings are then those of the first host.
unsigned count_of_hosts(const CLI::App& run_command, const std::string& text) {
    if (run_command.count("--hosts") == 0) return 0;
    if (run_command.count("--host") != 0) throw std::invalid_argument("give --hosts or --host, not both.");
    const std::string_view digits = settings::trimmed(text);
    unsigned count = 0;
    if (std::from_chars(digits.begin(), digits.end(), count).ptr != digits.end() || count - 1 >= settings::max_hosts)
        throw std::invalid_argument("--hosts cannot be '" + text + "': use a number of hosts from 1 to " +
                                    std::to_string(settings::max_hosts) + ".");
    setenv("ANYVERBS_HOST", "0", 1);
    return count;
}

int once_written(int status) {
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return status;
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
}

std::vector<std::string> subcommand_names() {
    std::vector<std::string> names;
    for (const Command& subcommand : describe().subcommands) names.push_back(subcommand.name);
    return names;
}

// `chosen` is the subcommand that the word follows, if any.
[[noreturn]] void refuse_word(const std::string& word, const CLI::App* chosen) {
    if (word == "--" && chosen == nullptr) throw std::invalid_argument("to run a program: anyverbs run -- COMMAND");
    if (word == "help" || word == "version") throw std::invalid_argument("use anyverbs --" + word);
    if (word.starts_with('-')) {
        const std::string name = word.substr(0, word.find('='));
        std::vector<std::string> names{"--help", "--version", "--json", "--once", "--hosts"};
        for (const Option& option : settings::options()) names.emplace_back(option.name);
        if (std::ranges::count(names, name) == 0)
            throw std::invalid_argument("unknown option '" + name + "'." + settings::suggestion(name, names));
        if (chosen == nullptr) throw std::invalid_argument(name + " goes after the subcommand.");
        if (name == "--version") throw std::invalid_argument(name + " goes before the subcommand.");
        throw std::invalid_argument(name + " is not an option of " + chosen->get_name() + ".");
    }
    if (chosen != nullptr) throw std::invalid_argument("unexpected argument '" + word + "'.");
    const std::string hint = settings::suggestion(word, subcommand_names());
    throw std::invalid_argument("unknown subcommand '" + word + "'." +
                                (hint.empty() ? " To run a program: anyverbs run -- " + word : hint));
}

// Empty if none has been named.
std::string named_fabric() {
    const Option& option = settings::option("--fabric");
    const char* text = std::getenv(option.variable);
    if (text == nullptr || *text == '\0') return "";
    settings::Settings checked;
    settings::apply(option, option.variable, text, checked);
    return checked.fabric;
}

int dispatch(std::span<char*> words) {
    CommandLine line;
    CLI::App& app = line.app;
    const std::size_t own_words = count_own_words(words);
    try {
        app.parse(static_cast<int>(own_words), words.data());
    } catch (const CLI::Success& request) {
        if (app.get_subcommands().empty() && !app.remaining().empty()) refuse_word(app.remaining().front(), nullptr);
        return app.exit(request);
    } catch (const CLI::ParseError& error) {
        throw std::invalid_argument(error.what());
    }
    if (!app.remaining().empty()) refuse_word(app.remaining().front(), nullptr);
    if (app.get_subcommands().empty())
        throw std::invalid_argument("give a subcommand: " + CLI::detail::join(subcommand_names(), ", ") + ".");
    const CLI::App* chosen = app.get_subcommands().front();
    if (!chosen->remaining().empty()) refuse_word(chosen->remaining().front(), chosen);

    if (chosen == line.completion) {
        std::fputs(completion_script(describe(), line.shell).c_str(), stdout);
        return once_written(0);
    }
    if (chosen == line.write_manual) {
        write_manual(describe(), line.folder);
        return 0;
    }
    if (chosen == line.bench) return bench(words.subspan(own_words));
    if (chosen == line.ssh) {
        const std::string_view first = own_words == words.size() ? "" : words[own_words];
        if (first != "--help" && first != "-h") return ssh(words.subspan(own_words));
        return once_written(std::fputs(chosen->help("anyverbs").c_str(), stdout) < 0 ? EXIT_FAILURE : 0);
    }
    const RunOptions run_options{.hosts = chosen == line.run ? count_of_hosts(*chosen, line.hosts) : 0};
    export_options(*chosen);
    refuse_contradictions(*chosen);
    if (chosen == line.fault) return once_written(fault(named_fabric(), line.fault_words, line.json));
    if (chosen == line.top) return top(named_fabric(), line.json, line.once);
    settings::Settings settings = settings::from_environment();
    if (chosen != line.run && settings.host) {
        if (const auto fabric = Fabric::hold(settings.fabric, false)) take_equipment(settings, *fabric);
    }
    if (chosen == line.devices) return once_written(list_devices(settings, line.json));
    if (chosen == line.doctor) return once_written(diagnose(settings, line.json));

    std::span<char*> command = words.subspan(own_words);
    if (!command.empty() && std::string_view(command.front()) == "--") command = command.subspan(1);
    if (command.empty()) throw std::invalid_argument("give a command to run, as in: anyverbs run -- ibv_devinfo");
    if (const char* files = std::getenv("ANYVERBS_SUPPRESS"))
        setenv("ANYVERBS_SUPPRESS", canonical_paths(files).c_str(), 1);
    warn_of_idle_options(settings, [chosen](const char* name) { return chosen->count(name) != 0; });
    return run(settings, run_options, command.data());
}

// `anyverbs help [SUBCOMMAND]` is `anyverbs [SUBCOMMAND] --help`.
int help(std::span<char*> words) {
    if (words.size() > 3) throw std::invalid_argument("unexpected argument '" + std::string(words[3]) + "'.");
    std::string flag = "--help";
    std::vector<char*> reworded{words[0], flag.data()};
    if (words.size() == 3) reworded.insert(reworded.begin() + 1, words[2]);
    return dispatch(reworded);
}

}  // namespace
}  // namespace anyverbs::cli

int main(int argc, char** argv) {
    const std::span words(argv, static_cast<std::size_t>(argc));
    const std::string subcommand = argc > 1 ? anyverbs::settings::folded(argv[1]) : "";
    try {
        return subcommand == "help" ? anyverbs::cli::help(words) : anyverbs::cli::dispatch(words);
    } catch (const std::invalid_argument& mistake) {
        const bool has_own_help = subcommand == "run" || subcommand == "ssh" || subcommand == "fault";
        std::fprintf(stderr, "anyverbs: %s\nSee 'anyverbs %s--help'.\n", mistake.what(),
                     has_own_help ? (subcommand + " ").c_str() : "");
        return anyverbs::settings::status_usage;
    } catch (const std::exception& failure) {
        std::fprintf(stderr, "anyverbs: %s\n", failure.what());
        return EXIT_FAILURE;
    }
}
