#include "kit/trial.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <sstream>

namespace anyverbs::kit {
namespace {

constexpr std::chrono::seconds longest_run{45};
constexpr std::size_t most_lines = 8;

bool is_over(Clock::time_point deadline) { return Clock::now() >= deadline || is_interrupted(); }

// Nothing if the kit's own time ran out first.
std::optional<Exit> run_in_time(Command command, const Words& arguments, Clock::time_point deadline) {
    if (is_over(deadline)) return std::nullopt;
    command.words.insert(command.words.end(), arguments.begin(), arguments.end());
    command.variables.emplace_back("TEST_PATIENCE_SECONDS=5");
    Exit exit = run(command, std::min(deadline, Clock::now() + longest_run));
    if (!exit.status && is_over(deadline)) return std::nullopt;
    return exit;
}

std::string reason_of(const Exit& exit) {
    std::string reason;
    if (!exit.status) {
        reason = fmt::format("It was still running after {} s.\n", longest_run.count());
    } else if (WIFSIGNALED(*exit.status)) {
        reason = fmt::format("It was ended by SIG{}.\n", sigabbrev_np(WTERMSIG(*exit.status)));
    }
    const std::size_t start = exit.output.find("[ RUN ");
    std::istringstream lines(exit.output.substr(start != std::string::npos ? start : 0));
    std::size_t count = 0;
    for (std::string line; count < most_lines && std::getline(lines, line) && !line.starts_with("[  FAILED");) {
        if (line.empty() || line == "Failed" || line.starts_with("[ RUN ")) continue;
        reason += line + "\n";
        ++count;
    }
    return reason;
}

void list_tests(Suite& suite, Clock::time_point deadline) {
    const auto exit = run_in_time(suite.command, {"--gtest_list_tests", "--gtest_filter=" + suite.filter}, deadline);
    if (!exit) return suite.tests.push_back({"*"});
    if (!exit->succeeded()) return suite.tests.push_back({"*", Verdict::failed, reason_of(*exit)});
    std::istringstream lines(exit->output);
    std::string group;
    for (std::string line; std::getline(lines, line);) {
        std::string name;
        std::istringstream(line) >> name;
        if (line.starts_with("  ")) {
            suite.tests.push_back({group + name});
        } else {
            group = name;
        }
    }
}

// Each test has a process of its own, so that one that crashes or hangs costs no other.
void run_tests(const Subject& subject, Suite& suite, Clock::time_point deadline) {
    for (Test& test : suite.tests) {
        if (test.verdict != Verdict::not_run) continue;
        const auto exit = run_in_time(suite.command, {"--gtest_filter=" + test.name}, deadline);
        if (!exit) return;
        if (exit->succeeded()) {
            test.verdict = exit->output.find("[  SKIPPED ]") == std::string::npos ? Verdict::passed : Verdict::skipped;
        } else {
            test = {test.name, Verdict::failed, reason_of(*exit)};
        }
    }
    fmt::print(stderr, "Ran {} tests of {} on {}.\n", suite.tests.size(), suite.name, subject.name);
}

// Subjects run side by side. The tests of one do not, since some use up a device's objects.
void run_suites(Plan& plan, Clock::time_point deadline) {
    std::atomic<std::size_t> next{0};
    const auto work = [&] {
        for (std::size_t index = next++; index < plan.size(); index = next++) {
            for (Suite& suite : plan[index].suites) list_tests(suite, deadline);
            for (Suite& suite : plan[index].suites) run_tests(plan[index], suite, deadline);
        }
    };
    std::vector<std::future<void>> lanes(std::max(2U, std::thread::hardware_concurrency() / 3));
    for (auto& lane : lanes) lane = std::async(std::launch::async, work);
    for (auto& lane : lanes) lane.get();
}

}  // namespace

// The benchmarks come last and have the machine to themselves, so time is kept back for them.
void carry_out(Plan& plan, Clock::time_point deadline) {
    const bool measures = std::ranges::any_of(plan, [](const Subject& one) { return !one.benchmarks.empty(); });
    run_suites(plan, measures ? deadline - (deadline - Clock::now()) / 5 : deadline);
    for (Subject& subject : plan) {
        for (Benchmark& benchmark : subject.benchmarks) {
            const auto exit = run_in_time(benchmark.command, {}, deadline);
            if (!exit) return;
            benchmark.verdict = exit->succeeded() ? Verdict::passed : Verdict::failed;
            benchmark.output = exit->succeeded() ? exit->output : reason_of(*exit);
        }
    }
}

}  // namespace anyverbs::kit
