#include "nic/inspect/faults/rules.hpp"

#include <algorithm>

#include "nic/base/dice.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/supervised.hpp"
#include "nic/objects/queue_pair.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::nic {

Occasion Occasion::of(const QpContext& owner, const Work& work) noexcept {
    const Operation operation = work.operation;
    namespace op = settings::fault_op;
    const std::uint8_t bit = is_local(operation)            ? op::local
                             : is_atomic(operation)         ? op::atomic
                             : operation == Operation::read ? op::read
                             : operation == Operation::send ? op::send
                                                            : op::write;
    const Path& path = is_addressed(owner.transport()) && !is_local(operation) ? work.path : owner.path();
    const auto far = path.destination == wire_port ? place_of(path.destination_gid) : std::nullopt;
    return {{}, bit, &owner.device(), &owner, far ? far->host : owner.device().host()};
}

// Device names are short enough for a string to hold them without allocating.
bool ArmedRule::covers(const Device& candidate) const noexcept {
    return device.empty() || settings::folded(device) == settings::folded(&candidate.name[0]);
}

FaultRules::FaultRules(const settings::Settings& settings, SharedTopology& topology)
    : topology_(topology),
      host_(settings.host),
      seed_(settings.seed),
      supervised_(!settings.faults.empty() && run_record() != nullptr &&
                  run_record()->rules_digest == digest_of(settings.faults)) {
    for (const settings::FaultRule& rule : settings.faults) {
        const std::uint32_t id = add(rule);
        find(id)->is_standing = true;
        if (host_ && shared_form(rule, *host_)) remove(id);  // It comes back from the fabric.
    }
}

std::uint32_t FaultRules::add(settings::FaultRule rule) {
    if (rules_.size() - std::ranges::count_if(rules_, &ArmedRule::is_shared) == settings::max_fault_rules)
        refuse(ENOMEM, "this process has {} fault rules, which is the limit. Remove some first",
               settings::max_fault_rules);
    rules_.push_back({std::move(rule), next_id_, now_ns()});
    return next_id_++;
}

std::vector<std::uint32_t> FaultRules::copy_shared() {
    for (const settings::SharedRule& rule : topology_.rules().all()) {
        const std::uint32_t id = ArmedRule::shared_bit | rule.id;
        if (!rule.concerns_network() && rule.covers(host_) && find(id) == nullptr)
            rules_.push_back({rule, id, rule.armed_ns});
    }
    std::vector<std::uint32_t> lifted;
    for (const ArmedRule& rule : rules_) {
        if (rule.is_shared() && original_of(rule) == nullptr) lifted.push_back(rule.id);
    }
    return lifted;
}

const settings::SharedRule* FaultRules::original_of(const ArmedRule& rule) const noexcept {
    return rule.is_shared() ? topology_.rules().find(rule.id & ~ArmedRule::shared_bit) : nullptr;
}

// The processes of a host share the rate of a rule of the fabric's.
std::uint64_t FaultRules::spend_bandwidth(ArmedRule& rule, std::uint64_t bytes) const noexcept {
    const std::uint64_t now = now_ns();
    const auto after = [&](std::uint64_t busy_until) {
        return std::max(busy_until, now) + bytes * 1'000'000'000 / rule.value;
    };
    const settings::SharedRule* original = original_of(rule);
    if (original == nullptr) return rule.busy_until_ns = after(rule.busy_until_ns);
    std::atomic<std::uint64_t>& busy_until = original->record->times[settings::Topology::row_of(host_)][0];
    std::uint64_t before = busy_until;
    while (!busy_until.compare_exchange_weak(before, after(before))) {
    }
    return after(before);
}

void FaultRules::remove(std::uint32_t id) noexcept {
    rules_.remove_if([id](const ArmedRule& rule) { return rule.id == id; });
}

ArmedRule* FaultRules::find(std::uint32_t id) noexcept {
    const auto found = std::ranges::find(rules_, id, &ArmedRule::id);
    return found != rules_.end() ? &*found : nullptr;
}

bool FaultRules::selects(const ArmedRule& rule, const Occasion& occasion) const noexcept {
    if (occasion.call.empty() ? (rule.operations & occasion.operation) == 0
                              : std::ranges::count(rule.calls, occasion.call) == 0)
        return false;
    if (!rule.device.empty() && (occasion.device == nullptr || !rule.covers(*occasion.device))) return false;
    const QpContext* queue_pair = occasion.queue_pair;
    if (rule.qp_number != 0 && (queue_pair == nullptr || queue_pair->number() != rule.qp_number)) return false;
    if (rule.qp_ordinal != 0 && (queue_pair == nullptr || queue_pair->ordinal() != rule.qp_ordinal)) return false;
    if (rule.peers.any() && (!occasion.peer || !rule.peers[*occasion.peer])) return false;
    if (rule.is_shared() && original_of(rule) == nullptr) return false;
    return (rule.from_ns == 0 && rule.until_ns == 0) || rule.is_due(now_ns() - rule.armed_ns);
}

bool FaultRules::takes_turn(ArmedRule& rule) noexcept {
    if (++rule.seen <= rule.after) return false;
    const std::uint64_t turn = rule.seen - rule.after;
    if ((rule.nth != 0 && turn != rule.nth) || (rule.every != 0 && turn % rule.every != 0) ||
        (rule.times != 0 && rule.fired == rule.times))
        return false;
    // The text tells the rules apart, so that a rule makes the same choices whatever others there are.
    const std::uint64_t bits = rule.share != 0 ? roll(seed_, shape_of(rule.text), turn) : 0;
    if (rule.share != 0 && static_cast<double>(bits >> 11) * 0x1p-53 >= rule.share) return false;
    count_fired(rule);
    return true;
}

void FaultRules::count_fired(ArmedRule& rule) noexcept {
    if (const settings::SharedRule* original = original_of(rule)) ++original->record->fired;
    if (rule.fired++ != 0) return;
    if (rule.is_standing && supervised_) run_record()->fired[rule.id] = true;
    if (explanation_level() != settings::Explain::off) warn("the fault rule '{}' has fired", rule.text.c_str());
}

ArmedRule* FaultRules::fire(const Occasion& occasion, FaultAction action) noexcept {
    ArmedRule* first = nullptr;
    offer(
        occasion, [action](const ArmedRule& rule) { return rule.action == action; },
        [&](ArmedRule& rule) { first = first != nullptr ? first : &rule; });
    return first;
}

void FaultRules::after_fork_child() noexcept {
    is_child_ = true;
    for (ArmedRule& rule : rules_) {
        if (!rule.is_timed()) rule.seen = rule.fired = 0;
    }
}

void FaultRules::report_unfired() const {
    for (const ArmedRule& rule : rules_) {
        if (rule.is_standing && rule.fired == 0 && !supervised_ && !is_child_) warn("{}", never_fired(rule));
    }
}

}  // namespace anyverbs::nic
