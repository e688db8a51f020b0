#include "cli/command_line.hpp"

#include <initializer_list>
#include <map>
#include <memory>
#include <string_view>

#include "bench/command_line.hpp"
#include "cli/commands.hpp"
#include "cli/completion.hpp"
#include "settings/settings.hpp"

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

If COMMAND succeeds, the exit status is still 66 when --check found an error, and 67 when
--require-traffic was not met. It is 2 for a bad option, 126 if COMMAND cannot be executed,
and 127 if it was not found.

Example:
  anyverbs run --link ethernet -- ibv_rc_pingpong -g 0)";

constexpr const char* ssh_footer =
    R"(It also takes ssh's own options, and ignores all of them but -n.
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

constexpr const char* devices_footer =
    R"(It prints the name, GUID, port and GIDs of each device that the same options give a program.

Example:
  anyverbs devices --nic mlx5 --link ethernet)";

constexpr const char* doctor_footer =
    R"(A route is a way in which the software NIC moves data between processes. This tries each one,
and prints the cause and a remedy for those that fail. The exit status is 0 if the NIC works
with the given options, even by slower routes.)";

constexpr const char* completion_footer = R"help(In zsh, load the script after compinit.

Examples:
  eval "$(anyverbs completion bash)"    In ~/.bashrc
  eval "$(anyverbs completion zsh)"     In ~/.zshrc)help";

constexpr std::string_view variable_label = "\nVariable: ";

// Shows the program after the options of `run`, which CLI11 never sees.
class HelpFormatter : public CLI::Formatter {
public:
    std::string make_usage(const CLI::App* app, std::string name) const override {
        if (app->get_name() == "ssh") return "Usage: anyverbs ssh [OPTIONS] HOST [COMMAND...]\n";
        if (app->get_name() == "run") return "Usage: anyverbs run [OPTIONS] [--] COMMAND [ARGUMENT...]\n";
        return Formatter::make_usage(app, name);
    }
};

void add_option(CLI::App& subcommand, const Option& option, const std::string& purpose) {
    const std::string help = purpose + std::string(variable_label) + option.variable;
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

template <class Words>
Values among(Values::Kind kind, const Words& words) {
    return {kind, {words.begin(), words.end()}};
}

// By the name of an option or an operand. A value's other spellings are accepted, and not offered.
Values values_of(const std::string& name) {
    using enum Values::Kind;
    using enum settings::NicKind;
    const std::map<std::string, Values> known{
        {"--nic", {list, {name_of(generic), name_of(mlx5), name_of(efa)}}},
        {"--link", {word, {"infiniband", "ethernet"}}},
        {"--net", {interface, {}}},
        {"--direct-copy", {word, {"no-ptracer", "on", "off"}}},
        {"--explain", {word, {"all", "failures", "off"}}},
        {"--ignore", among(list, settings::finding_names)},
        {"--chaos", among(list, settings::liberty_names)},
        {"ACTION", among(word, fault_actions)},
        {"OPERATION", among(list, bench::operation_names)},
        {"SHELL", among(word, shells)},
    };
    if (const auto found = known.find(name); found != known.end()) return found->second;
    for (const Option& option : settings::options()) {
        if (name == option.name && (option.arity == Option::Arity::file || option.arity == Option::Arity::files))
            return {file, {}};
    }
    return {};
}

Parameter describe(const CLI::Option& option) {
    Parameter parameter;
    parameter.name = option.get_name();
    if (!option.get_snames().empty()) parameter.short_name = "-" + option.get_snames().front();
    if (option.nonpositional() && option.get_expected_min() != 0) parameter.placeholder = option.get_type_name();
    const std::string& help = option.get_description();
    const std::size_t label = help.find(variable_label);
    parameter.help = help.substr(0, label);
    if (label != std::string::npos) parameter.variable = help.substr(label + variable_label.size());
    parameter.values = values_of(parameter.name);
    return parameter;
}

Command describe(const CLI::App& app) {
    Command command;
    command.name = app.get_name();
    command.summary = app.get_description();
    command.details = app.get_footer();
    const std::string usage = HelpFormatter().make_usage(&app, command.name);
    command.arguments = CLI::detail::trim_copy(usage.substr(usage.find('[')));
    for (const CLI::Option* option : app.get_options())
        (option->nonpositional() ? command.options : command.operands).push_back(describe(*option));
    return command;
}

}  // namespace

CommandLine::CommandLine()
    : app("Runs RDMA programs on a software NIC: no hardware, root, kernel module or daemon.", "anyverbs") {
    app.formatter(std::make_shared<HelpFormatter>());
    app.ignore_case()->allow_extras()->require_subcommand(0, 1)->footer("");
    app.set_version_flag("--version", "anyverbs " ANYVERBS_VERSION, "Print the version and exit");
    const auto add = [this](const char* name, const char* summary, const char* footer) {
        return app.add_subcommand(name, summary)->footer(footer);
    };
    run = add("run", "Run a program on the software NIC", run_footer);
    ssh = add("ssh", "Run a command on a simulated host, as a launcher's remote shell", ssh_footer);
    fault = add("fault", "Set, list and lift the fault rules of a running job", fault_footer);
    top = add("top", "Watch the running programs and their queue pairs", top_footer);
    devices = add("devices", "List the devices that a program would see", devices_footer);
    doctor = add("doctor", "Show which routes this machine allows, with remedies", doctor_footer);
    bench = add("bench", "Measure latency and bandwidth", "");
    completion = add("completion", "Print the script that completes this command in a shell", completion_footer);
    write_manual = add("write-manual", "Write the manual pages into a folder, for the build", "")->group("");
    app.footer(examples);

    for (const Option& option : settings::options()) add_option(*run, option, option.help);
    run->add_option("--hosts", hosts, "Run the program once on each of so many simulated hosts")
        ->type_name("COUNT")
        ->ignore_case()
        ->take_last();
    for (const char* name : ssh_options) add_options(*ssh, {name});
    fault->add_option("ACTION", fault_words, "set RULE, list, lift ID... (or all), or hold");
    add_option(*fault, settings::option("--fabric"), "The fabric of the job (default: default)");
    add_options(*devices, {"--fabric", "--host", "--nic", "--link", "--net"});
    add_options(*doctor, {"--fabric", "--host", "--nic", "--link", "--net", "--direct-copy"});
    add_option(*top, settings::option("--fabric"), "Show only this fabric (default: all)");
    top->add_flag("--json", json, "Print one snapshot as JSON, and exit")->ignore_case();
    for (CLI::App* command : {devices, doctor, fault}) command->add_flag("--json", json, "Print JSON")->ignore_case();
    top->add_flag("--once", once, "Print the tables once, and exit")->ignore_case();
    completion->add_option("SHELL", shell, "bash or zsh")->type_name("")->required();
    write_manual->add_option("FOLDER", folder)->required();
}

Program describe() {
    CommandLine line;
    const std::string bench_summary = line.bench->get_description();
    const bench::CommandLine bench_options(*line.bench);
    line.bench->footer(line.bench->get_description() + "\n\n" + line.bench->get_footer())->description(bench_summary);

    Program program{describe(line.app), {}};
    for (const CLI::App* subcommand :
         line.app.get_subcommands([](CLI::App* app) { return !app->get_group().empty(); })) {
        program.subcommands.push_back(describe(*subcommand));
        program.subcommands.back().takes_command = subcommand == line.run || subcommand == line.ssh;
        program.subcommands.back().takes_host = subcommand == line.ssh;
    }
    return program;
}

}  // namespace anyverbs::cli
