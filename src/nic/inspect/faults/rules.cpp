#include "nic/inspect/faults/rules.hpp"

#include <algorithm>

#include "nic/base/dice.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/supervised.hpp"
#include "nic/objects/queue_pair.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::nic {

Occasion Occasion::of(const QpContext& owner, Operation operation) noexcept {
    namespace op = settings::fault_op;
    const std::uint8_t bit = is_local(operation)            ? op::local
                             : is_atomic(operation)         ? op::atomic
                             : operation == Operation::read ? op::read
                             : operation == Operation::send ? op::send
                                                            : op::write;
    return {{}, bit, &owner.device(), &owner};
}

// Device names are short enough for a string to hold them without allocating.
bool ArmedRule::covers(const Device& candidate) const noexcept {
    return device.empty() || settings::folded(device) == settings::folded(&candidate.name[0]);
}

FaultRules::FaultRules(const std::vector<settings::FaultRule>& standing, std::uint64_t seed)
    : seed_(seed),
      supervised_(!standing.empty() && run_record() != nullptr && run_record()->rules_digest == digest_of(standing)) {
    for (const settings::FaultRule& rule : standing) find(add(rule))->is_standing = true;
}

std::uint32_t FaultRules::add(settings::FaultRule rule) {
    if (rules_.size() == settings::max_fault_rules)
        refuse(ENOMEM, "this process has {} fault rules, which is the limit. Remove some first", rules_.size());
    rules_.push_back({std::move(rule), next_id_, now_ns()});
    return next_id_++;
}

void FaultRules::remove(std::uint32_t id) noexcept {
    rules_.remove_if([id](const ArmedRule& rule) { return rule.id == id; });
}

ArmedRule* FaultRules::find(std::uint32_t id) noexcept {
    const auto found = std::ranges::find(rules_, id, &ArmedRule::id);
    return found != rules_.end() ? &*found : nullptr;
}

bool FaultRules::selects(const ArmedRule& rule, const Occasion& occasion) noexcept {
    if (occasion.call.empty() ? (rule.operations & occasion.operation) == 0
                              : std::ranges::count(rule.calls, occasion.call) == 0)
        return false;
    if (!rule.device.empty() && (occasion.device == nullptr || !rule.covers(*occasion.device))) return false;
    const QpContext* queue_pair = occasion.queue_pair;
    if (rule.qp_number != 0 && (queue_pair == nullptr || queue_pair->number() != rule.qp_number)) return false;
    if (rule.qp_ordinal != 0 && (queue_pair == nullptr || queue_pair->ordinal() != rule.qp_ordinal)) return false;
    if (rule.from_ns == 0 && rule.until_ns == 0) return true;
    const std::uint64_t age = now_ns() - rule.armed_ns;
    return age >= rule.from_ns && (rule.until_ns == 0 || age < rule.until_ns);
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
