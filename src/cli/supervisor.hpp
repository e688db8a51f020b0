// Stays beside a program that runs under --check, --chaos or --fault, to give the verdict on all its processes.
#pragma once

#include <functional>

#include "settings/settings.hpp"

namespace anyverbs::cli {

// Calls `become_program` in a child, which exits with its result if it returns. Gives the status for the run, or dies
// of the signal that ended the program.
int supervise(const settings::Settings& settings, bool uses_seed, const std::function<int()>& become_program);

}  // namespace anyverbs::cli
