// `anyverbs fault`: the rules of a fabric, from outside its job.
#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <stdexcept>
#include <thread>

#include "cli/commands.hpp"
#include "cli/fabric.hpp"
#include "cli/top_survey.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::cli {
namespace {

using settings::FaultRule;
using Words = std::span<const std::string>;

constexpr const char* usage = "use `fault set RULE`, `fault list` or `fault lift ID`.";

[[noreturn]] void refuse_idle(const std::string& name) {
    throw std::runtime_error("nothing runs on fabric " + name + ". Start the job first, or give its --fabric.");
}

// Nothing for a job that has no topology.
std::optional<Fabric> find_fabric(const std::string& name) {
    std::optional<Fabric> fabric = Fabric::hold(name, false);
    if (fabric) return fabric;
    Survey survey(name);
    survey.refresh();
    if (survey.processes().empty()) refuse_idle(name);
    return std::nullopt;
}

// A process answers before it acts on what it has heard, so the second answer shows that it has.
void await_processes(Survey& survey, const Fabric& fabric) {
    const std::jthread doorman([&](const std::stop_token& stop) {
        for (pollfd door{fabric.door(), POLLIN, 0}; !stop.stop_requested();) {
            if (poll(&door, 1, 2) > 0) fabric.answer();
        }
    });
    survey.refresh();
    survey.refresh();
}

// A rule that could select nothing would let a test pass untried.
void check_fits(const FaultRule& rule, const Fabric& fabric) {
    bool has_hosts = false;
    std::vector<std::string> devices;
    for (std::size_t row = 0; row < settings::Topology::rows; ++row) {
        const auto host = row < settings::max_hosts ? std::optional<std::uint8_t>(row) : std::nullopt;
        const auto equipment = fabric.equipment(host);
        if (!equipment && host && (rule.hosts[row] || rule.peers[row]))
            throw std::invalid_argument(
                "the rule names " + settings::host_name(row) +
                ", on which nothing has run. Hosts count from 0, and `anyverbs top` shows those in use.");
        has_hosts |= equipment && host;
        if (equipment && rule.covers(host))
            std::ranges::move(device_names(equipment->nics()), std::back_inserter(devices));
    }
    if (rule.needs_hosts() && !has_hosts)
        throw std::invalid_argument("the rule needs simulated hosts. Start the job with --hosts or --host.");
    settings::check_device(rule, devices);
}

void set(const std::string& name, Words words) {
    std::string text;
    for (const std::string& word : words) text.append(text.empty() ? "" : " ").append(word);
    settings::Settings parsed;
    settings::apply(settings::option("--fault"), "a fault rule", text, parsed);

    // The processes of a job with no hosts learn only from us that there is a topology.
    std::optional<Fabric> fabric = Fabric::hold(name, true);
    const auto is_used = [&] {
        for (std::uint8_t host = 0; host < settings::max_hosts; ++host) {
            if (fabric->equipment(host)) return true;
        }
        return fabric->equipment(std::nullopt).has_value();
    };
    Survey survey(name);
    await_processes(survey, *fabric);
    if (survey.processes().empty() && !is_used()) refuse_idle(name);
    if (!is_used()) throw std::runtime_error("no process of fabric " + name + " answers. Let a stopped one go on.");
    for (const FaultRule& rule : parsed.faults) check_fits(rule, *fabric);
    for (const FaultRule& rule : parsed.faults)
        std::printf("%" PRIu32 "\n", fabric->set(rule, settings::Lifetime::until_lifted));
    await_processes(survey, *fabric);
}

void list(const std::string& name, bool json) {
    std::optional<Fabric> fabric = find_fabric(name);
    std::string text = json ? "" : "ID  FIRED  RULE\n";
    for (const settings::SharedRule& rule : fabric ? fabric->rules().all() : std::span<settings::SharedRule>()) {
        std::string shown = rule.text;  // Its parser has let only words, and white space between them, pass.
        std::ranges::replace_if(
            shown, [](char letter) { return letter < ' ' || letter == '"' || letter == '\\'; }, ' ');
        const std::uint64_t fired = rule.times_fired(now_ns());
        text += json ? fmt::format(R"({}{{"id":{},"fired":{},"rule":"{}"}})", text.empty() ? "" : ",", rule.id, fired,
                                   shown)
                     : fmt::format("{:<2}  {:<5}  {}\n", rule.id, fired, shown);
    }
    std::fputs((json ? R"({"rules":[)" + text + "]}\n" : text).c_str(), stdout);
}

void lift(const std::string& name, Words words) {
    if (words.empty()) throw std::invalid_argument("say which rule to lift: an id from `anyverbs fault list`, or all.");
    std::optional<Fabric> fabric = find_fabric(name);
    std::vector<std::uint32_t> ids;
    for (const std::string& word : words) {
        const std::size_t before = ids.size();
        const bool is_all = settings::folded(word) == "all";
        for (const settings::SharedRule& rule : fabric ? fabric->rules().all() : std::span<settings::SharedRule>()) {
            if (is_all || word == std::to_string(rule.id)) ids.push_back(rule.id);
        }
        if (!is_all && ids.size() == before)
            throw std::invalid_argument(
                fmt::format("fabric {} has no rule '{}'. `anyverbs fault list` shows their ids.", name, word));
    }
    for (const std::uint32_t id : ids) fabric->lift(id);
    if (Survey survey(name); fabric) await_processes(survey, *fabric);
}

void hold(const std::string& name) {
    const std::optional<Fabric> fabric = Fabric::hold(name, true);
    std::puts("held");
    std::fflush(stdout);
    // Asking for no event on the input still tells of its end.
    std::array awaited{pollfd{fabric->door(), POLLIN, 0}, pollfd{STDIN_FILENO, 0, 0}};
    for (; awaited[1].revents == 0; fabric->answer()) poll(awaited.data(), awaited.size(), -1);
}

}  // namespace

int fault(const std::string& fabric, const std::vector<std::string>& words, bool json) {
    const std::string name = fabric.empty() ? settings::Settings().fabric : fabric;
    const std::string action = words.empty() ? "list" : settings::folded(words.front());
    const Words rest = Words(words).subspan(words.empty() ? 0 : 1);
    if (action == "set") {
        set(name, rest);
    } else if (action == "lift") {
        lift(name, rest);
    } else if (action == "hold" && rest.empty()) {
        hold(name);
    } else if (action == "list" && rest.empty()) {
        list(name, json);
    } else {
        throw std::invalid_argument(usage + settings::suggestion(action, {"set", "lift"}));
    }
    return 0;
}

}  // namespace anyverbs::cli
