// What runs where.
#pragma once

#include <deque>

#include "kit/machine.hpp"
#include "kit/process.hpp"

namespace anyverbs::kit {

enum class Verdict { passed, failed, skipped, not_run };

struct Test {
    std::string name;
    Verdict verdict = Verdict::not_run;
    std::string reason{};  // Of a failure.
};

// A GoogleTest program.
struct Suite {
    std::string name;
    Command command;
    std::string filter;
    std::vector<Test> tests{};
};

struct Benchmark {
    std::string name;
    Command command;
    Verdict verdict = Verdict::not_run;
    std::string output{};
};

// A real device, or a profile of the software NIC.
struct Subject {
    std::string name;
    const Subject* imitation = nullptr;  // Of a real device.
    std::vector<Suite> suites{};
    std::vector<Benchmark> benchmarks{};
};

using Plan = std::deque<Subject>;

Plan make_plan(const std::vector<Card>& cards, bool has_gpu);

}  // namespace anyverbs::kit
