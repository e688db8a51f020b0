// `anyverbs run`: puts our libraries in LD_PRELOAD and becomes the program.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cli/commands.hpp"
#include "cli/hosts.hpp"
#include "cli/installation.hpp"
#include "cli/keeper.hpp"
#include "cli/outputs.hpp"
#include "cli/run_counts.hpp"
#include "cli/stand_in.hpp"
#include "cli/supervisor.hpp"
#include "settings/run_record.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::cli {
namespace {

constexpr int status_cannot_execute = 126;
constexpr int status_not_found = 127;

// Preloading by absolute path is the only way to win over a program's RPATH.
constexpr std::array<std::string_view, 9> preloaded{
    "libibverbs.so.1",    "librdmacm.so.1",   "libmlx5.so.1",    "libefa.so.1",          "libibverbs-alias.so",
    "librdmacm-alias.so", "libmlx5-alias.so", "libefa-alias.so", "libanyverbs-paths.so",
};

std::string_view variable(const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "";
}

// True for what an outer `anyverbs run` added, from this installation or another.
bool is_ours(std::string_view entry) {
    const auto is = [entry](std::string_view name) {
        return entry.ends_with("/" ANYVERBS_LIBRARY_SUBDIR "/" + std::string(name));
    };
    return std::ranges::any_of(preloaded, is);
}

// The user's entries stay first, so that a sanitizer runtime or a tracer of verbs calls keeps working.
std::string preload_list() {
    std::string list;
    for (std::string_view rest = variable("LD_PRELOAD"); !rest.empty();) {
        const std::string_view entry = rest.substr(0, rest.find_first_of(preload_separators));
        rest.remove_prefix(std::min(rest.size(), entry.size() + 1));
        if (!entry.empty() && !is_ours(entry)) list.append(entry).push_back(':');
    }
    for (const std::string_view name : preloaded) list.append(preloadable_path(name)).push_back(':');
    list.pop_back();
    return list;
}

// Unless the user has given that option a value.
void set_sanitizer_option(const char* name, std::string_view option) {
    const std::string_view options = variable(name);
    if (options.find(option.substr(0, option.find('='))) != std::string_view::npos) return;
    std::string extended(option);
    if (!options.empty()) extended.append(":").append(options);
    setenv(name, extended.c_str(), 1);
}

void admit_sanitizers() {
    // It refuses to start behind a preloaded library, in case that replaces malloc. Ours do not.
    set_sanitizer_option("ASAN_OPTIONS", "verify_asan_link_order=0");
    // It ends a forked child that starts a thread if the parent had several, and the NIC's thread is one.
    set_sanitizer_option("TSAN_OPTIONS", "die_after_fork=0");
}

// Our libfabric provider is beside the libraries, if it was built. The user's folders stay first.
void offer_provider() {
    const std::string library = preloadable_path(preloaded.front());
    const std::string folder = library.substr(0, library.rfind('/'));
    const std::string path(variable("FI_PROVIDER_PATH"));
    if (access((folder + "/libanyverbs-fi.so").c_str(), R_OK) != 0) return;
    if ((":" + path + ":").find(":" + folder + ":") != std::string::npos) return;
    setenv("FI_PROVIDER_PATH", (path.empty() ? folder : path + ":" + folder).c_str(), 1);
}

bool is_in_path(const char* program) {
    const char* path = std::getenv("PATH");
    for (std::string_view rest = path != nullptr ? path : "/bin:/usr/bin"; !rest.empty();) {
        const std::string_view folder = rest.substr(0, rest.find(':'));
        if (access((std::string(folder.empty() ? "." : folder) + "/" + program).c_str(), F_OK) == 0) return true;
        rest.remove_prefix(std::min(rest.size(), folder.size() + 1));
    }
    return false;
}

bool exists(const char* program) {
    return std::strchr(program, '/') != nullptr ? access(program, F_OK) == 0 : is_in_path(program);
}

const char* why_not_found(const char* program) {
    if (std::strchr(program, '/') != nullptr && access(program, F_OK) == 0) return "its interpreter does not exist.";
    if (std::strchr(program, ' ') != nullptr) {
        return "command not found. Give the program and its arguments as separate words, or use sh -c.";
    }
    if (std::strchr(program, '=') != nullptr) {
        return variable("ANYVERBS_FAULT").empty() ? "command not found. To set a variable, put env before it."
                                                  : "command not found. Put the whole of a --fault rule in quotes.";
    }
    if (std::strchr(program, '/') != nullptr) return "no such file.";
    return "command not found. Install it, or give its path.";
}

// The supervisor names it if the run fails.
void choose_seed(settings::Settings& settings) {
    if (settings.chaos == 0 && settings.faults.empty()) return;
    if (variable("ANYVERBS_SEED").empty()) settings.seed = std::random_device()();
    setenv("ANYVERBS_SEED", std::to_string(settings.seed).c_str(), 1);
}

// A mistyped ANYVERBS_CHECK would let a CI job pass unchecked.
void warn_of_mistyped_variables() {
    constexpr std::string_view prefix = "ANYVERBS_";
    std::vector<std::string> known;
    for (const settings::Option& option : settings::options()) known.emplace_back(option.variable + prefix.size());
    for (char** entry = environ; *entry != nullptr; ++entry) {
        const std::string_view text = *entry;
        if (!text.starts_with(prefix)) continue;
        const std::string name(text.substr(prefix.size(), text.find('=') - prefix.size()));
        if (std::ranges::count(known, name) != 0 || name == "HOSTS") continue;
        if (const std::string hint = settings::suggestion(name, known); !hint.empty())
            std::fprintf(stderr, "anyverbs: ANYVERBS_%s has no effect.%s\n", name.c_str(), hint.c_str());
    }
}

// So that nothing of ours gets the number of a standard stream. These fail as a closed one does, and close at exec.
void fill_closed_streams() {
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
        if (fcntl(stream, F_GETFD) < 0) open("/dev/null", (stream == STDIN_FILENO ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
    }
}

int become(char* const* command) {
    execvp(command[0], command);

    // execvp gives EACCES for a folder in PATH that it cannot search, even if the program is nowhere.
    const int error = errno;
    const bool missing =
        error == ENOENT || (error == EACCES && std::strchr(command[0], '/') == nullptr && !is_in_path(command[0]));
    const char* reason = missing ? why_not_found(command[0]) : std::strerror(error);
    std::fprintf(stderr, "anyverbs: cannot run '%s': %s\n", command[0], reason);
    return missing ? status_not_found : status_cannot_execute;
}

}  // namespace

int run(settings::Settings settings, const RunOptions& options, char* const* command) {
    fill_closed_streams();
    warn_of_mistyped_variables();
    const bool is_inspected = settings.check || settings.chaos != 0 || !settings.faults.empty();
    if (is_inspected || settings.host || required_traffic() != 0) StandIn::leave_children_behind();
    std::optional<Fabric> fabric = settings.host ? Fabric::hold(settings.fabric, true) : std::nullopt;
    if (!options.is_remote_shell) forget_departures();
    if (fabric) take_equipment(settings, *fabric);
    check_together(settings);
    protect_other_files(settings);
    if (exists(command[0])) prepare_outputs(settings);  // A mistyped command must not cost the last run's results.
    setenv("LD_PRELOAD", preload_list().c_str(), 1);
    admit_sanitizers();
    offer_provider();
    if (variable("ANYVERBS_EXPLAIN").empty()) setenv("ANYVERBS_EXPLAIN", "failures", 1);
    choose_seed(settings);
    const RunCounts counts(settings);
    const bool needs_verdict = is_inspected || counts.needs_verdict();
    const bool uses_seed = settings.uses_seed();
    const Job job = fabric ? plan_job(settings, options.hosts, *fabric) : Job{};
    const auto start = [&] {
        return fabric ? run_job(job, *fabric, [&] { return become(command); }) : become(command);
    };
    if (!needs_verdict || (options.is_remote_shell && settings::map_run_record() != nullptr)) return start();
    return counts.verdict(supervise(settings, uses_seed, start));
}

}  // namespace anyverbs::cli
