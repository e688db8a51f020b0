// `anyverbs doctor`: turns the probes' outcomes into a verdict and a remedy for each route.
#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "cli/commands.hpp"
#include "cli/installation.hpp"
#include "cli/probes.hpp"
#include "cli/text.hpp"

namespace anyverbs::cli {
namespace {

using settings::DirectCopy;

struct Finding {
    Outcome outcome;
    std::string remedy;  // Shown on failure.
    std::string note;    // Shown on success.
};

// What follows `key` on the first line that starts with it. Empty if there is no such file or line.
std::string read_field(const char* path, const std::string& key = "") {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
        if (line.starts_with(key)) return line.substr(key.size());
    }
    return "";
}

struct Restrictions {
    std::string yama_scope = read_field("/proc/sys/kernel/yama/ptrace_scope");
    bool seccomp = read_field("/proc/self/status", "Seccomp:\t") == "2";
};

std::string direct_copy_remedy(const Outcome& outcome, const Restrictions& restrictions) {
    if (outcome.killed) return "Pass --direct-copy off, or allow process_vm_readv, process_vm_writev and prctl.";
    if (restrictions.yama_scope == "3") return "Yama scope 3 lasts until a reboot; boot with scope 1.";
    if (restrictions.yama_scope == "2") return "As root: sysctl kernel.yama.ptrace_scope=1";
    if (restrictions.seccomp) {
        return "Allow process_vm_readv and process_vm_writev in the seccomp profile (Docker: --cap-add SYS_PTRACE).";
    }
    return "Allow ptrace access between your own processes in the security module or sandbox.";
}

Finding examine_direct_copy(DirectCopy mode, const Restrictions& restrictions) {
    if (mode == DirectCopy::off) return {{"turned off by --direct-copy"}, "Leave out --direct-copy off."};
    const Outcome plain = probe_direct_copy(false);
    if (plain.ok()) return {plain, "", "Works without PR_SET_PTRACER."};
    const Outcome invited = probe_direct_copy(true);
    if (!invited.ok()) return {invited, direct_copy_remedy(invited, restrictions)};
    if (mode == DirectCopy::no_ptracer)
        return {plain, "Pass --direct-copy on, which lets your other processes trace the program."};
    return {invited, "",
            "Needs PR_SET_PTRACER, which lets your other processes trace the program. "
            "To decline, leave out --direct-copy on."};
}

struct Check {
    const char* name;  // For programs.
    const char* title;
    Finding finding;
};

void print(const Check& check) {
    const Finding& finding = check.finding;
    std::printf("%-4s %s\n", finding.outcome.ok() ? "yes" : "NO", check.title);
    if (!finding.outcome.ok()) {
        std::printf("       Cause: %s\n       Remedy: %s\n", finding.outcome.failure.c_str(), finding.remedy.c_str());
    } else if (!finding.note.empty()) {
        std::printf("       %s\n", finding.note.c_str());
    }
}

std::string json_check(const Check& check) {
    const Finding& finding = check.finding;
    const bool works = finding.outcome.ok();
    return fmt::format(R"({{"name": {}, "title": {}, "works": {}, "cause": {}, "remedy": {}, "note": {}}})",
                       json_text(check.name), json_text(check.title), works, json_text_or_null(finding.outcome.failure),
                       json_text_or_null(works ? "" : finding.remedy), json_text_or_null(works ? finding.note : ""));
}

}  // namespace

int diagnose(const settings::Settings& settings, bool json) {
    preloadable_path("libibverbs.so.1");  // No route matters if `run` cannot start.
    const Restrictions restrictions;
    const Finding ring{
        probe_shared_ring(),
        "Allow memfd_create and Unix sockets with descriptor passing, and raise `ulimit -n` if it is low."};
    const Finding mapped = ring.outcome.ok() ? Finding{probe_reopening(), "Mount /proc."} : ring;
    const Finding direct = examine_direct_copy(settings.direct_copy, restrictions);
    const Finding relayed =
        ring.outcome.ok() ? Finding{probe_thread(), "Raise the limit on threads (ulimit -u, or the cgroup's pids.max)."}
                          : ring;

    std::vector<Check> checks{{"ring", "Sends through a shared ring", ring},
                              {"mapped", "One-sided access to shareable memory, through a mapping", mapped},
                              {"cross_memory", "One-sided access to ordinary memory, by direct copy", direct},
                              {"nic_thread", "One-sided access through the target's NIC thread", relayed}};

    const bool fatal_copy = direct.outcome.killed;
    bool works = relayed.outcome.ok();
    if (works && !fatal_copy) {
        const Finding trial{probe_queue_pair(), "See the explanation above, and the limits that `ulimit -a` shows."};
        works = trial.outcome.ok();
        if (!works) checks.push_back({"queue_pair", "Connecting a queue pair", trial});
    }
    const char* verdict = "The software NIC works here, on every route.";
    if (!works) {
        verdict = "The software NIC cannot work here.";
    } else if (fatal_copy) {
        verdict = "The software NIC needs --direct-copy off here.";
    } else if (!mapped.outcome.ok() || !direct.outcome.ok()) {
        verdict = "The software NIC works here. Some one-sided access takes a slower route.";
    }

    const std::string& scope = restrictions.yama_scope;
    if (json) {
        std::puts(fmt::format(
                      R"({{"works": {}, "verdict": {}, "yama_ptrace_scope": {}, "seccomp_filter": {}, "checks": {}}})",
                      works && !fatal_copy, json_text(verdict),
                      scope.empty() ? "null" : std::to_string(std::stoi(scope)), restrictions.seccomp,
                      json_list(checks, json_check, "  "))
                      .c_str());
    } else {
        std::printf("Yama ptrace scope: %s\nSeccomp filter: %s\n\n", scope.empty() ? "none" : scope.c_str(),
                    restrictions.seccomp ? "active" : "none");
        for (const Check& check : checks) print(check);
        std::printf("\n%s\n", verdict);
    }
    return works && !fatal_copy ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace anyverbs::cli
