#include "cli/fabric.hpp"

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <stdexcept>

#include "cli/verbs.hpp"

namespace anyverbs::cli {

using settings::Topology;

std::uint64_t now_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

std::optional<Fabric> Fabric::hold(const std::string& name, bool create) {
    const Verbs verbs;
    Fabric fabric;
    const int error = verbs.hold_topology(name.c_str(), create, &fabric.held_);
    if (error == ENOENT) return std::nullopt;
    if (error != 0) throw std::runtime_error(std::string(verbs.last_cause()) + ".");
    fabric.hand_over_ = verbs.hand_over_topology;
    fabric.rules_.attach(fabric.held_.topology);
    return fabric;
}

std::optional<Topology::Equipment> Fabric::equipment(std::optional<std::uint8_t> host) const {
    const Topology::Equipment found = held_.topology->equipment[Topology::row_of(host)];
    return found.count != 0 ? std::optional(found) : std::nullopt;
}

Topology::Equipment Fabric::equip(std::uint8_t host, Topology::Equipment wanted) const {
    Topology::Equipment present{};
    return held_.topology->equipment[host].compare_exchange_strong(present, wanted) ? wanted : present;
}

const settings::SharedRules& Fabric::rules() {
    rules_.refresh();
    return rules_;
}

std::uint32_t Fabric::set(const settings::FaultRule& rule, settings::Lifetime lifetime) {
    const std::uint32_t id = rules_.add(rule, lifetime, now_ns());
    ring();
    return id;
}

void Fabric::lift(std::uint32_t id) {
    rules_.lift(id);
    ring();
}

bool Fabric::lift_orphans() {
    bool has_others = false;
    for (const settings::SharedRule& rule : rules().all()) {
        if (rule.giver.process == 0 || rule.giver.pid_namespace != self_.pid_namespace ||
            rule.giver.process == getpid())
            continue;
        has_others = true;
        if (kill(rule.giver.process, 0) == 0 || errno != ESRCH) continue;
        lift(rule.id);
        return lift_orphans();  // The list has changed.
    }
    return has_others;
}

void Fabric::ring() const { eventfd_write(held_.bell, 1); }

}  // namespace anyverbs::cli
