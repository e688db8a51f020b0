#include "cli/idle_options.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "settings/lists.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::cli {
namespace {

using settings::FaultAction;
using settings::FaultRule;
using settings::Liberty;
using settings::NicKind;
using settings::Settings;

std::string_view value_of(const char* variable) {
    const char* value = std::getenv(variable);
    return value != nullptr ? value : "";
}

bool has_only_efa(const Settings& settings) { return !settings.has(NicKind::generic) && !settings.has(NicKind::mlx5); }

// A plain --chaos takes whichever apply.
bool is_named(const Settings& settings, Liberty liberty) {
    bool found = false;
    settings::for_each_item(value_of("ANYVERBS_CHAOS"), ',', [&](std::string_view item) {
        found |= settings::folded(settings::trimmed(item)) == settings::name_of(liberty);
    });
    return found && settings.allows(liberty);
}

std::string devices_off_the_wire(const Settings& settings) {
    const std::vector<std::string> names = device_names(settings);
    std::string listed;
    for (std::size_t i = 0; i < names.size(); ++i) {
        if (settings.interface_of(i) == nullptr) listed.append(listed.empty() ? "" : ", ").append(names[i]);
    }
    return listed;
}

// Null if it can fire.
const char* why_idle(const FaultRule& rule, const Settings& settings) {
    namespace op = settings::fault_op;
    const bool names_efa = settings::folded(rule.device).starts_with("efa");
    const bool only_efa = rule.device.empty() ? has_only_efa(settings) : names_efa;
    const bool any_efa = rule.device.empty() ? settings.has(NicKind::efa) : names_efa;
    const bool on_sends = (rule.operations & op::send) != 0;
    if (only_efa && (rule.action == FaultAction::reject || rule.action == FaultAction::timeout))
        return "EFA has no connection manager";
    if (only_efa && rule.operations != 0 && (rule.operations & ~(op::atomic | op::local)) == 0)
        return "EFA has no atomics and no local operations";
    if (rule.action == FaultAction::duplicate && !on_sends)
        return "only UD can show a duplicate, and it has only sends";
    if (rule.action == FaultAction::reorder && !on_sends && !any_efa)
        return "only SRD can reorder more than sends, and that needs --nic efa";
    return nullptr;
}

}  // namespace

void warn_of_idle_options(const Settings& settings, const std::function<bool(const char*)>& is_given) {
    // An outer run has already spoken of the variables that it passes on.
    const bool is_nested = value_of("LD_PRELOAD").find("/" ANYVERBS_LIBRARY_SUBDIR "/") != std::string_view::npos;
    const auto warn_if = [&](bool is_idle, const char* name, const std::string& rest) {
        const char* variable = settings::option(name).variable;
        if (is_idle && (is_given(name) || (!is_nested && !value_of(variable).empty())))
            std::fprintf(stderr, "anyverbs: %s%s.\n", is_given(name) ? name : variable, rest.c_str());
    };
    const bool has_efa = settings.has(NicKind::efa);
    const bool only_efa = has_only_efa(settings);
    const std::string off_the_wire = devices_off_the_wire(settings);

    warn_if(only_efa, "--link", " has no effect on EFA, which has a link layer of its own");
    warn_if(!off_the_wire.empty(), "--net", " has no effect on " + off_the_wire + ": give --net once for each device");
    warn_if(settings.net.empty(), "--allow", " has no effect without --net");
    warn_if(settings.reorder && !has_efa, "--reorder", " has no effect without --nic efa, since only SRD is reordered");
    warn_if(!settings.uses_seed(), "--seed",
            " has no effect without --chaos, --reorder on EFA, or a fault rule with share=");
    for (const char* name : {"--ignore", "--suppress"})
        warn_if(!settings.check, name, " has no effect without --check");

    Settings asked{.check = true};
    if (!value_of("ANYVERBS_CHECK").empty()) settings::option("--check").parse(value_of("ANYVERBS_CHECK"), asked);
    warn_if(!asked.check && settings.check, "--check", " cannot turn the checks off, since --report turns them on");

    warn_if(!has_efa && is_named(settings, Liberty::srd_order), "--chaos",
            "=srd-order has no effect without --nic efa");
    for (const Liberty liberty : {Liberty::early_data, Liberty::private_data, Liberty::no_grace}) {
        warn_if(only_efa && is_named(settings, liberty), "--chaos",
                "=" + std::string(name_of(liberty)) + " has no effect on EFA, which has no connection manager");
    }
    for (const Liberty liberty : {Liberty::read_order, Liberty::error_fields}) {
        warn_if(only_efa && is_named(settings, liberty), "--chaos",
                "=" + std::string(name_of(liberty)) + " has no effect on EFA, which does not take that liberty");
    }
    for (const FaultRule& rule : settings.faults) {
        if (const char* cause = why_idle(rule, settings))
            warn_if(true, "--fault", " '" + rule.text + "' has no effect: " + cause);
    }
}

}  // namespace anyverbs::cli
