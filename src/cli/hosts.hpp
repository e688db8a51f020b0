// Runs a program on simulated hosts, and stays to hold their fabric and to carry out the death of a host.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cli/fabric.hpp"
#include "settings/settings.hpp"

namespace anyverbs::cli {

struct Job {
    std::uint8_t first_host;
    unsigned host_count;
    bool is_labelled;                        // Each line of output begins with its host's name.
    std::vector<settings::FaultRule> rules;  // They hold for the whole fabric while the job runs.
};

// A host keeps the devices that it has, unless the variables choose others. Changes both them and the settings.
void take_equipment(settings::Settings& settings, const Fabric& fabric);
// For so many hosts, or with none for that of the settings. Takes the job's rules out of the settings and variables.
Job plan_job(settings::Settings& settings, unsigned host_count, const Fabric& fabric);

// `become_program` returns only if the program cannot be started. The result is the status to exit with.
int run_job(const Job& job, Fabric& fabric, const std::function<int()>& become_program);

}  // namespace anyverbs::cli
