// The subcommands. By the time one is called, the options are in the environment and have been checked.
// Each returns the exit status, or throws an exception whose text is for the user.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "settings/settings.hpp"

namespace anyverbs::cli {

// What is asked of one run, and is not passed on to those inside it.
struct RunOptions {
    unsigned hosts = 0;
    bool is_remote_shell = false;  // A run that it is part of gives the verdict.
};

// `command` is a null-terminated argument list. It replaces this process, unless the run needs a supervisor.
int run(settings::Settings settings, const RunOptions& options, char* const* command);

inline constexpr std::array ssh_options{"--fabric", "--nic", "--link"};
inline constexpr std::array fault_actions{"set", "list", "lift", "hold"};

// These two read their own words.
int ssh(std::span<char*> words);
int fault(const std::string& fabric, const std::vector<std::string>& words, bool json);

// Of every fabric, if the name is empty.
int top(const std::string& fabric, bool json, bool once);

int list_devices(const settings::Settings& settings, bool json);

int diagnose(const settings::Settings& settings, bool json);

// Replaces this process with the benchmark, which reads its own options.
int bench(std::span<char*> arguments);

}  // namespace anyverbs::cli
