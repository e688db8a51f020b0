#include "kit/report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <sstream>

namespace anyverbs::kit {
namespace {

constexpr std::size_t longest_line = 200;

// Programs may print anything.
std::string indented(const std::string& text) {
    std::string result;
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) {
        std::ranges::replace_if(
            line, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
        result += fmt::format("      {}\n", line.substr(0, longest_line));
    }
    return result;
}

const char* verb_for(Verdict verdict) {
    return std::array{"passes", "fails", "is skipped", "was not run"}.at(static_cast<std::size_t>(verdict));
}

Verdict verdict_of(const Subject& subject, const Suite& like, const Test& same) {
    const auto suite = std::ranges::find(subject.suites, like.name, &Suite::name);
    const auto test = std::ranges::find(suite->tests, same.name, &Test::name);
    return test != suite->tests.end() ? test->verdict : Verdict::not_run;
}

struct Section {
    std::string title;
    std::string text{};
    std::size_t count = 0;

    void add(const std::string& line, const std::string& details = "") {
        text += fmt::format("  {}\n{}", line, indented(details));
        ++count;
    }
};

struct Findings {
    Section differences{"Differences"};
    Section failures{"Other failures"};
    Section skips{"Skipped on only one of a device and its profile"};
    Section figures{"Benchmarks"};
    std::size_t not_run = 0;

    void note(const Subject& subject, const Suite& suite, const Test& test) {
        const std::string line =
            fmt::format("{} {} {} on {}", suite.name, test.name, verb_for(test.verdict), subject.name);
        const Verdict other = subject.imitation ? verdict_of(*subject.imitation, suite, test) : test.verdict;
        const std::string both = fmt::format("{}, and {} on its profile", line, verb_for(other));
        if (test.verdict == Verdict::not_run) {
            ++not_run;
        } else if (other == test.verdict || other == Verdict::not_run) {
            if (test.verdict == Verdict::failed) failures.add(line, test.reason);
        } else if (test.verdict == Verdict::failed || other == Verdict::failed) {
            differences.add(both, test.reason);
        } else {
            skips.add(both);
        }
    }

    void note(const Subject& subject, const Benchmark& benchmark) {
        if (benchmark.verdict == Verdict::not_run) ++not_run;
        if (benchmark.verdict == Verdict::failed)
            failures.add(fmt::format("{} fails on {}", benchmark.name, subject.name), benchmark.output);
        if (benchmark.verdict == Verdict::passed)
            figures.add(fmt::format("{} on {}", benchmark.name, subject.name), benchmark.output);
    }
};

std::string describe_devices(const std::vector<Card>& cards, const Plan& plan) {
    std::string text = cards.empty() ? "RDMA devices: none\n" : "RDMA devices:\n";
    for (const Card& card : cards) {
        const auto subject = std::ranges::find(plan, card.name, &Subject::name);
        text += fmt::format("  {}: {}. {}\n", card.name, card.description,
                            subject != plan.end() ? "Compared with " + subject->imitation->name + "."
                                                  : "Not tested, since its first port is not active.");
    }
    return text;
}

std::string table_of(const Plan& plan) {
    constexpr std::string_view row = "{:<32}{:<15}{:>7}{:>8}{:>9}{:>9}\n";
    std::string text = fmt::format(row, "Device", "Suite", "Passed", "Failed", "Skipped", "Not run");
    for (const Subject& subject : plan) {
        for (const Suite& suite : subject.suites) {
            const auto count = [&](Verdict verdict) {
                return std::ranges::count(suite.tests, verdict, &Test::verdict);
            };
            text += fmt::format(row, subject.name, suite.name, count(Verdict::passed), count(Verdict::failed),
                                count(Verdict::skipped), count(Verdict::not_run));
        }
    }
    return text;
}

}  // namespace

Report make_report(const std::vector<Card>& cards, const std::string& gpu, const Plan& plan) {
    Findings found;
    for (const Subject& subject : plan) {
        for (const Suite& suite : subject.suites) {
            for (const Test& test : suite.tests) found.note(subject, suite, test);
        }
        for (const Benchmark& benchmark : subject.benchmarks) found.note(subject, benchmark);
    }
    std::string summary = table_of(plan) + "\n";
    summary += std::ranges::any_of(plan, &Subject::imitation)
                   ? fmt::format("Differences between devices and their profiles: {}. Other failures: {}.\n",
                                 found.differences.count, found.failures.count)
                   : fmt::format("There was no RDMA device to compare with. Failures: {}.\n", found.failures.count);
    if (found.not_run != 0) summary += "The run was interrupted or ran out of time. --minutes gives it more.\n";

    std::string text = fmt::format("The report of the kit of anyverbs {}\n\nMachine: {}\nGPU: {}\n{}\n{}",
                                   ANYVERBS_VERSION, describe_machine(), gpu, describe_devices(cards, plan), summary);
    for (const Section* section : {&found.differences, &found.failures, &found.skips, &found.figures}) {
        if (section->count != 0) text += fmt::format("\n{}\n{}", section->title, section->text);
    }
    return {summary, text, found.differences.count + found.failures.count + found.not_run == 0};
}

}  // namespace anyverbs::kit
