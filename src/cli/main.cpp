// The command line of `anyverbs`.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "cli/commands.hpp"
#include "cli/hosts.hpp"
#include "cli/idle_options.hpp"
#include "settings/lists.hpp"
#include "settings/quantities.hpp"
#include "settings/settings.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::cli {
namespace {

using settings::Option;

constexpr const char* examples = R"(Examples:
  anyverbs run -- ib_send_lat              Start a server in one terminal...
  anyverbs run -- ib_send_lat 127.0.0.1    ...and its client in another
  anyverbs run --link ethernet -- ibv_devinfo -v
  anyverbs run --fabric job-17 --check -- ./my_tests
  anyverbs run --fault 'status=RETRY_EXC_ERR op=write nth=100' -- ./my_tests
  anyverbs run -- gdb --args ./my_program
  anyverbs run --nic efa --reorder --seed 7 -- ./my_tests
  anyverbs run --pcap traffic.pcap -- ./my_tests
  anyverbs run --hosts 4 --nic mlx5 -- ./my_job    Once on each of four simulated hosts
  anyverbs fault set partition host=1
  anyverbs top
  anyverbs devices --nic mlx5 --nic efa

`anyverbs run --help` lists the options.)";

constexpr const char* run_footer = R"(COMMAND and its children see the software NIC in place of any RDMA hardware.
Its exit status and signals pass through. An option overrides its variable.

Example:
  anyverbs run --link ethernet -- ibv_rc_pingpong -g 0)";

constexpr const char* ssh_footer =
    R"(It takes ssh's own options, and ignores all but -n, and also takes --fabric, --nic and --link.
The command keeps the environment and the folder. Where a launcher wants one word, use anyverbs-ssh.

Example:
  anyverbs run --host 0 -- mpiexec -launcher-exec anyverbs-ssh -hosts host0,host1 ./program)";

constexpr const char* fault_footer =
    R"(A rule is written as for `anyverbs run --fault`, and holds for every process of the fabric.

Examples:
  anyverbs fault set partition host=1          Prints the rule's id
  anyverbs fault set 'latency=2ms host=0 peer=2|3'
  anyverbs fault list
  anyverbs fault lift 1)";

constexpr const char* top_footer = R"(It needs no option on the programs, and shows only those of this user.
q or Ctrl-C ends it. To a file or a pipe it prints everything, once a second.)";

// Shows the program after the options of `run`, which CLI11 never sees.
class HelpFormatter : public CLI::Formatter {
public:
    std::string make_usage(const CLI::App* app, std::string name) const override {
        if (app->get_name() == "ssh") return "Usage: anyverbs ssh [OPTIONS] HOST [COMMAND...]\n";
        if (app->get_name() == "run") return "Usage: anyverbs run [OPTIONS] [--] COMMAND [ARGUMENT...]\n";
        return Formatter::make_usage(app, name);
    }
};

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

void add_option(CLI::App& subcommand, const Option& option, const std::string& purpose) {
    const std::string help = purpose + "\nVariable: " + option.variable;
    CLI::Option* added = option.is_flag()
                             ? subcommand.add_flag(option.name)->description(help)
                             : subcommand.add_option(option.name)->description(help)->type_name(option.placeholder);
    added->ignore_case()->take_all();
}

void add_options(CLI::App& subcommand, std::initializer_list<const char*> names) {
    for (const char* name : names) {
        const Option& option = settings::option(name);
        add_option(subcommand, option, option.help);
    }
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
    const std::string hint = settings::suggestion(word, {"run", "ssh", "fault", "top", "devices", "doctor", "bench"});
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
    CLI::App app("Runs RDMA programs on a software NIC: no hardware, root, kernel module or daemon.", "anyverbs");
    app.formatter(std::make_shared<HelpFormatter>());
    app.ignore_case()->allow_extras()->require_subcommand(0, 1)->footer("");
    app.set_version_flag("--version", "anyverbs " ANYVERBS_VERSION, "Print the version and exit");
    CLI::App* run_command = app.add_subcommand("run", "Run a program on the software NIC")->footer(run_footer);
    CLI::App* ssh_command =
        app.add_subcommand("ssh", "Run a command on a simulated host, as a launcher's remote shell");
    CLI::App* fault_command = app.add_subcommand("fault", "Set, list and lift the fault rules of a running job");
    CLI::App* top_command = app.add_subcommand("top", "Watch the running programs and their queue pairs");
    CLI::App* devices_command = app.add_subcommand("devices", "List the devices that a program would see");
    CLI::App* doctor_command = app.add_subcommand("doctor", "Show which routes this machine allows, with remedies");
    CLI::App* bench_command = app.add_subcommand("bench", "Measure latency and bandwidth");
    for (const Option& option : settings::options()) add_option(*run_command, option, option.help);
    std::string hosts;
    run_command->add_option("--hosts", hosts, "Run the program once on each of so many simulated hosts")
        ->type_name("COUNT")
        ->ignore_case()
        ->take_last();
    ssh_command->footer(ssh_footer);
    std::vector<std::string> fault_words;
    fault_command->footer(fault_footer)
        ->add_option("ACTION", fault_words, "set RULE, list, lift ID... (or all), or hold");
    add_option(*fault_command, settings::option("--fabric"), "The fabric of the job (default: default)");
    add_options(*devices_command, {"--fabric", "--host", "--nic", "--link", "--net"});
    add_options(*doctor_command, {"--fabric", "--host", "--nic", "--link", "--net", "--direct-copy"});
    add_option(*top_command->footer(top_footer), settings::option("--fabric"), "Show only this fabric (default: all)");
    bool json = false;
    top_command->add_flag("--json", json, "Print one snapshot as JSON, and exit")->ignore_case();
    for (CLI::App* command : {devices_command, doctor_command, fault_command})
        command->add_flag("--json", json, "Print JSON")->ignore_case();
    bool once = false;
    top_command->add_flag("--once", once, "Print the tables once, and exit")->ignore_case();
    app.footer(examples);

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
        throw std::invalid_argument("give a subcommand: run, ssh, fault, top, devices, doctor or bench.");
    const CLI::App* chosen = app.get_subcommands().front();
    if (!chosen->remaining().empty()) refuse_word(chosen->remaining().front(), chosen);

    if (chosen == bench_command) return bench(words.subspan(own_words));
    if (chosen == ssh_command) {
        const std::string_view first = own_words == words.size() ? "" : words[own_words];
        if (first != "--help" && first != "-h") return ssh(words.subspan(own_words));
        return once_written(std::fputs(chosen->help("anyverbs").c_str(), stdout) < 0 ? EXIT_FAILURE : 0);
    }
    const RunOptions run_options{.hosts = chosen == run_command ? count_of_hosts(*chosen, hosts) : 0};
    export_options(*chosen);
    refuse_contradictions(*chosen);
    if (chosen == fault_command) return once_written(fault(named_fabric(), fault_words, json));
    if (chosen == top_command) return top(named_fabric(), json, once);
    settings::Settings settings = settings::from_environment();
    if (chosen != run_command && settings.host) {
        if (const auto fabric = Fabric::hold(settings.fabric, false)) take_equipment(settings, *fabric);
    }
    if (chosen == devices_command) return once_written(list_devices(settings, json));
    if (chosen == doctor_command) return once_written(diagnose(settings, json));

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
