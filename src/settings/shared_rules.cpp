#include "settings/shared_rules.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "settings/spelling.hpp"

namespace anyverbs::settings {
namespace {

using enum FaultAction;

constexpr std::uint64_t never = UINT64_MAX;

void find_device(SharedRule& rule) {
    for (const NicKind kind : {NicKind::generic, NicKind::mlx5, NicKind::efa}) {
        const std::vector<std::string> names = device_names(std::vector(max_nics, kind));
        const auto found = std::ranges::find(names, folded(rule.device), folded);
        if (found == names.end()) continue;
        rule.device_kind = kind;
        rule.device_ordinal = static_cast<std::uint8_t>(found - names.begin());
    }
}

}  // namespace

Topology::Equipment Topology::Equipment::of(const Settings& settings) noexcept {
    Equipment equipment{0, settings.link, 0};
    for (const NicKind kind : settings.nics) equipment.kinds |= static_cast<unsigned>(kind) << 2 * equipment.count++;
    return equipment;
}

std::vector<NicKind> Topology::Equipment::nics() const {
    std::vector<NicKind> result;
    while (result.size() < count) result.push_back(kind_at(result.size()));
    return result;
}

Topology::Giver Topology::Giver::self() noexcept {
    struct stat status {};
    return stat("/proc/self/ns/pid", &status) == 0 ? Giver{getpid(), status.st_ino} : Giver{};
}

std::uint64_t SharedRule::times_fired(std::uint64_t now_ns) const noexcept {
    return !is_timed() ? record->fired.load() : now_ns - armed_ns >= from_ns ? 1 : 0;
}

void SharedRules::attach(Topology* topology) noexcept {
    topology_ = topology;
    rules_.clear();
    if (topology != nullptr) read();
}

// A place is filled before it gets its id, so a text is whole if the id is the same before and after it is read.
void SharedRules::read() noexcept {
    const std::uint32_t generation = topology_->generation;
    try {
        std::vector<SharedRule> found;
        for (std::size_t place = 0; place < max_fault_rules; ++place) {
            const std::uint32_t id = topology_->ids[place];
            if (id == 0 || id == Topology::being_written) continue;
            if (const SharedRule* known = find(id)) {
                found.push_back(*known);
                continue;
            }
            Topology::Rule& record = topology_->rules[place];
            const std::string text(record.text.data(), strnlen(record.text.data(), longest_shared_rule));
            const std::uint64_t armed_ns = record.armed_ns;
            const Topology::Giver giver = record.giver;
            if (topology_->ids[place] == id)
                find_device(
                    found.emplace_back(SharedRule{parse_fault_rules(text).front(), id, armed_ns, giver, &record}));
        }
        std::ranges::sort(found, {}, &SharedRule::id);
        rules_ = std::move(found);
        generation_ = generation;
    } catch (const std::exception&) {  // With no memory, the next refresh tries again.
    }
}

std::uint32_t SharedRules::add(const FaultRule& rule, Lifetime lifetime, std::uint64_t now_ns) {
    if (rule.text.size() > longest_shared_rule) {
        throw std::invalid_argument("a fault rule has " + std::to_string(rule.text.size()) +
                                    " characters, and one for a whole fabric may have " +
                                    std::to_string(longest_shared_rule) + ". Split it in two.");
    }
    for (std::size_t place = 0; place < max_fault_rules; ++place) {
        if (std::uint32_t vacant = 0; !topology_->ids[place].compare_exchange_strong(vacant, Topology::being_written))
            continue;
        Topology::Rule& record = topology_->rules[place];
        record.text = {};
        rule.text.copy(record.text.data(), longest_shared_rule);
        record.armed_ns = now_ns;
        record.giver = lifetime == Lifetime::of_giver ? Topology::Giver::self() : Topology::Giver{};
        record.fired = 0;
        for (auto& row : record.times) std::fill(row.begin(), row.end(), 0);
        const std::uint32_t id = topology_->ids[place] = ++topology_->last_id;
        ++topology_->generation;
        read();
        return id;
    }
    throw std::invalid_argument("the fabric has " + std::to_string(max_fault_rules) +
                                " fault rules, which is the limit. Lift some first.");
}

void SharedRules::lift(std::uint32_t id) noexcept {
    for (auto& place : topology_->ids) {
        std::uint32_t expected = id;
        place.compare_exchange_strong(expected, 0);
    }
    ++topology_->generation;
    read();
}

void SharedRules::set_off(const SharedRule& rule, std::optional<std::uint8_t> host, std::uint8_t rail,
                          std::uint64_t now_ns) noexcept {
    rule.record->times[Topology::row_of(host)][rule.action == host_down ? 0 : rail] = now_ns;
    ++topology_->generation;
}

const SharedRule* SharedRules::find(std::uint32_t id) const noexcept {
    const auto found = std::ranges::find(rules_, id, &SharedRule::id);
    return found != rules_.end() ? &*found : nullptr;
}

bool SharedRules::covers(const SharedRule& rule, std::optional<std::uint8_t> host, std::uint8_t rail) const noexcept {
    if (!rule.covers(host) || rule.device.empty()) return rule.covers(host);
    const Topology::Equipment equipment = topology_->equipment[Topology::row_of(host)];
    unsigned ordinal = 0;
    for (std::size_t earlier = 0; earlier < rail; ++earlier)
        ordinal += equipment.kind_at(earlier) == rule.device_kind ? 1 : 0;
    return equipment.kind_at(rail) == rule.device_kind && ordinal == rule.device_ordinal;
}

// The time from which a rule on devices holds for that port.
std::uint64_t SharedRules::start_of(const SharedRule& rule, std::optional<std::uint8_t> host,
                                    std::uint8_t rail) const noexcept {
    if (!rule.concerns_device()) return never;
    if (rule.is_timed()) return covers(rule, host, rail) ? rule.armed_ns + std::min(rule.from_ns, never / 2) : never;
    const std::uint64_t set_off_ns = rule.record->times[Topology::row_of(host)][rule.action == host_down ? 0 : rail];
    return set_off_ns != 0 ? set_off_ns : never;
}

// A port-up ends the outages that began before it. Of several, one that kills the device counts.
const SharedRule* SharedRules::outage_of(std::optional<std::uint8_t> host, std::uint8_t rail,
                                         std::uint64_t now_ns) const noexcept {
    const SharedRule* found = nullptr;
    for (const SharedRule& rule : rules_) {
        const std::uint64_t start = start_of(rule, host, rail);
        if (start > now_ns || rule.action == port_up || (rule.value != 0 && now_ns - start >= rule.value)) continue;
        if (rule.action == kill) return &rule;
        const auto ends_it = [&](const SharedRule& other) {
            const std::uint64_t end = other.action == port_up ? start_of(other, host, rail) : never;
            return end <= now_ns && std::pair(end, other.id) > std::pair(start, rule.id);
        };
        if (rule.action == host_down || std::ranges::none_of(rules_, ends_it)) found = &rule;
    }
    return found;
}

Condition SharedRules::condition(std::optional<std::uint8_t> host, std::uint8_t rail,
                                 std::uint64_t now_ns) const noexcept {
    const SharedRule* rule = outage_of(host, rail, now_ns);
    return rule == nullptr ? Condition::active : rule->action == kill ? Condition::dead : Condition::down;
}

const SharedRule* SharedRules::killer_of(std::uint8_t host, std::uint64_t now_ns) const noexcept {
    const auto found = std::ranges::find_if(
        rules_, [&](const SharedRule& rule) { return rule.action == host_down && start_of(rule, host, 0) <= now_ns; });
    return found != rules_.end() ? &*found : nullptr;
}

std::uint64_t SharedRules::next_change(std::optional<std::uint8_t> host, std::uint64_t now_ns) const noexcept {
    std::uint64_t next = never;
    for (const SharedRule& rule : rules_) {
        for (std::uint8_t rail = 0; rail < max_nics; ++rail) {
            const std::uint64_t start = start_of(rule, host, rail);
            if (start == never) continue;
            const std::uint64_t change = start > now_ns ? start : start + rule.value;
            if (change > now_ns) next = std::min(next, change);
        }
    }
    return next;
}

// With only one of host= and peer=, a partition parts those hosts from the rest.
bool SharedRules::lies_between(const SharedRule& rule, Place near, Place far) const noexcept {
    if (!covers(rule, near.host, near.rail) || (rule.peers.any() && !rule.peers[far.host])) return false;
    if (rule.action != partition || (rule.hosts.any() && rule.peers.any())) return true;
    return !rule.hosts[far.host] && !rule.peers[near.host];
}

Crossing SharedRules::cross(Place from, Place to, std::uint64_t now_ns) const noexcept {
    Crossing crossing;
    for (const Place end : {from, to}) {
        if (const SharedRule* outage = outage_of(end.host, end.rail, now_ns)) return {outage};
    }
    for (const SharedRule& rule : rules_) {
        if (!rule.concerns_network() || !rule.is_due(now_ns - std::min(now_ns, rule.armed_ns)) ||
            !(lies_between(rule, from, to) || lies_between(rule, to, from)))
            continue;
        ++rule.record->fired;
        if (rule.action == partition) return {&rule};
        crossing.latency_ns += rule.value;
    }
    return crossing;
}

}  // namespace anyverbs::settings
