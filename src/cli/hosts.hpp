// Decides which simulated hosts a run has, and their devices and fault rules.
#pragma once

#include <cstdint>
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

// For a remote shell, whose programs may be given the launcher's environment, and for a run, whose programs are not.
void note_departure(std::uint8_t to);
void forget_departures();

// A host keeps the devices that it has, unless the variables choose others. Changes both them and the settings.
void take_equipment(settings::Settings& settings, const Fabric& fabric);
// For so many hosts, or with none for that of the settings. Takes the job's rules out of the settings and variables.
Job plan_job(settings::Settings& settings, unsigned host_count, const Fabric& fabric);

}  // namespace anyverbs::cli
