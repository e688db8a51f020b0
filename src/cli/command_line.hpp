// The definitions of the subcommands of `anyverbs`, and of their options.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "cli/description.hpp"

namespace anyverbs::cli {

// `app` writes what it parses here, except for the options that have a variable.
struct CommandLine {
    CommandLine();
    CommandLine(const CommandLine&) = delete;
    CommandLine& operator=(const CommandLine&) = delete;

    CLI::App app;
    CLI::App* run = nullptr;
    CLI::App* ssh = nullptr;
    CLI::App* fault = nullptr;
    CLI::App* top = nullptr;
    CLI::App* devices = nullptr;
    CLI::App* doctor = nullptr;
    CLI::App* bench = nullptr;
    CLI::App* completion = nullptr;
    CLI::App* write_manual = nullptr;

    std::string hosts;
    std::vector<std::string> fault_words;
    std::string shell;
    std::string folder;
    bool json = false;
    bool once = false;
};

// The public subcommands, with the options that the benchmark reads for itself.
Program describe();

}  // namespace anyverbs::cli
