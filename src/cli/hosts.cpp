#include "cli/hosts.hpp"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <utility>

namespace anyverbs::cli {
namespace {

using settings::host_name;
using Equipment = settings::Topology::Equipment;

std::string kinds_of(const Equipment& equipment) {
    std::string kinds;
    for (const settings::NicKind kind : equipment.nics()) kinds.append(kinds.empty() ? "" : ",").append(name_of(kind));
    return kinds;
}

std::string options_for(const Equipment& equipment) {
    return "--nic " + kinds_of(equipment) + (equipment.link == settings::LinkLayer::ethernet ? " --link ethernet" : "");
}

// Its peers and the fault rules rely on what a host has.
void equip(std::uint8_t host, const settings::Settings& settings, const Fabric& fabric) {
    const Equipment wanted = Equipment::of(settings);
    const Equipment present = fabric.equip(host, wanted);
    if (present == wanted) return;
    throw std::invalid_argument(host_name(host) + " cannot have " + options_for(wanted) + ": it has " +
                                options_for(present) + " for as long as anything runs on fabric " + settings.fabric +
                                ". Give the same, or another --fabric.");
}

}  // namespace

void note_departure(std::uint8_t to) {
    const char* present = std::getenv("ANYVERBS_HOST");
    const auto from = settings::host_named(present != nullptr ? present : "");
    for (unsigned host = 0; host < settings::max_hosts; ++host) {
        const std::string name = std::string(settings::came_from_prefix) + std::to_string(host);
        if (host == from || std::getenv(name.c_str()) != nullptr) setenv(name.c_str(), std::to_string(to).c_str(), 1);
    }
}

void forget_departures() {
    for (unsigned host = 0; host < settings::max_hosts; ++host)
        unsetenv((std::string(settings::came_from_prefix) + std::to_string(host)).c_str());
}

void take_equipment(settings::Settings& settings, const Fabric& fabric) {
    const auto equipment = fabric.equipment(settings.host);
    const auto offer = [&](const char* name, const std::string& text) {
        const settings::Option& option = settings::option(name);
        if (const char* chosen = std::getenv(option.variable); chosen != nullptr && *chosen != '\0') return;
        setenv(option.variable, text.c_str(), 1);
        option.parse(text, settings);
    };
    if (!equipment) return;
    offer("--nic", kinds_of(*equipment));
    if (equipment->link == settings::LinkLayer::ethernet) offer("--link", "ethernet");
}

Job plan_job(settings::Settings& settings, unsigned host_count, const Fabric& fabric) {
    Job job{settings.host.value_or(0), std::max(host_count, 1U), host_count != 0};
    for (unsigned i = 0; i < job.host_count; ++i) equip(job.first_host + i, settings, fabric);
    if (job.is_labelled) setenv("ANYVERBS_HOSTS", std::to_string(host_count).c_str(), 1);
    std::string passed_on;
    for (const settings::FaultRule& rule : std::exchange(settings.faults, {})) {
        for (unsigned host = host_count; job.is_labelled && host < settings::max_hosts; ++host) {
            if ((rule.hosts[host] || rule.peers[host]) && !fabric.equipment(host))
                throw std::invalid_argument("the fault rule '" + rule.text + "' names " + host_name(host) +
                                            ", and the last of this run is " + host_name(host_count - 1) + ".");
        }
        if (const auto shared = job.is_labelled ? rule : shared_form(rule, job.first_host)) {
            job.rules.push_back(*shared);
        } else {
            passed_on.append(settings.faults.emplace_back(rule).text).append(";");
        }
    }
    passed_on.empty() ? unsetenv("ANYVERBS_FAULT") : setenv("ANYVERBS_FAULT", passed_on.c_str(), 1);
    return job;
}

}  // namespace anyverbs::cli
