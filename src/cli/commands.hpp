// The subcommands. By the time one is called, the options are in the environment and have been checked.
// Each returns the exit status, or throws an exception whose text is for the user.
#pragma once

#include "settings/settings.hpp"

namespace anyverbs::cli {

// Replaces this process with `command`, a null-terminated argument list. Returns only if that fails.
int run(char* const* command);

int list_devices();

int diagnose(const settings::Settings& settings);

}  // namespace anyverbs::cli
