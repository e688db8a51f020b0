// Runs a program on simulated hosts, and stays to hold their fabric and to carry out the death of a host.
#pragma once

#include <functional>

#include "cli/fabric.hpp"
#include "cli/hosts.hpp"

namespace anyverbs::cli {

// `become_program` returns only if the program cannot be started. The result is the status to exit with.
int run_job(const Job& job, Fabric& fabric, const std::function<int()>& become_program);

}  // namespace anyverbs::cli
