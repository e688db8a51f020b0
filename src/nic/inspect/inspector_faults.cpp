// Fault rules that come and go while the program runs: its own, and the fabric's.
#include "nic/inspect/inspector_faults.hpp"

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <utility>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {
namespace {

bool holds_work(const ArmedRule& rule) noexcept {
    return rule.action == FaultAction::delay || rule.action == FaultAction::bandwidth;
}

}  // namespace

std::uint32_t Inspector::add_fault(settings::FaultRule rule) {
    if (const auto shared = core_.settings.host ? shared_form(rule, *core_.settings.host) : std::nullopt) {
        core_.host.start();
        faults_->given.reserve(faults_->given.size() + 1);
        return ArmedRule::shared_bit | faults_->given.emplace_back(share(*shared, settings::Lifetime::of_giver));
    }
    if (rule.concerns_device() && !registry_.contexts.empty()) core_.host.start();
    const std::uint32_t id = faults_->rules.add(std::move(rule));
    settle_outages();
    return id;
}

std::uint32_t Inspector::share(const settings::FaultRule& rule, settings::Lifetime lifetime) {
    if (core_.topology.get() == nullptr)
        refuse(ETIMEDOUT, "the other processes of fabric {} do not answer. Let a stopped one go on",
               core_.settings.fabric);
    try {
        const std::uint32_t id = core_.topology.rules().add(rule, lifetime, now_ns());
        core_.topology.ring();
        follow_shared_rules();
        return id;
    } catch (const std::invalid_argument& mistake) {
        throw Refusal(ENOMEM, mistake.what());
    }
}

// The command does this itself, and then does not pass them on. Without it, the first process of the host does.
void Inspector::share_standing_rules() {
    for (const settings::FaultRule& rule : core_.settings.faults) {
        const auto shared = core_.settings.host ? shared_form(rule, *core_.settings.host) : std::nullopt;
        if (shared && std::ranges::count(core_.topology.rules().all(), shared->text, &settings::FaultRule::text) == 0)
            share(*shared, settings::Lifetime::until_lifted);
    }
}

void Inspector::lift_given_rules() noexcept {
    if (core_.topology.get() == nullptr || faults_->given.empty()) return;
    for (const std::uint32_t id : std::exchange(faults_->given, {})) core_.topology.rules().lift(id);
    core_.topology.ring();
}

void Inspector::follow_shared_rules() {
    for (const std::uint32_t id : faults_->rules.copy_shared()) forget_rule(id);
    settle_outages();
}

void Inspector::remove_fault(std::uint32_t id) {
    if (std::erase(faults_->given, id ^ ArmedRule::shared_bit) != 0 && core_.topology.get() != nullptr) {
        core_.topology.rules().lift(id ^ ArmedRule::shared_bit);
        core_.topology.ring();
        return follow_shared_rules();
    }
    times_fired(id);
    if ((id & ArmedRule::shared_bit) == 0) forget_rule(id);  // Or it is of the parent process.
    settle_outages();
}

void Inspector::forget_rule(std::uint32_t id) noexcept {
    const bool held_work = holds_work(*faults_->rules.find(id));
    faults_->rules.remove(id);
    if (!held_work || std::ranges::any_of(faults_->rules.all(), holds_work)) return;
    notes_.end_delays();
    wake_at(delayed_until_ns_ = 0);
}

std::uint64_t Inspector::times_fired(std::uint32_t id) {
    settle_outages();
    if (const auto* shared = core_.topology.rules().find(id ^ ArmedRule::shared_bit))
        return shared->times_fired(now_ns());
    const ArmedRule* rule = faults_->rules.find(id);
    if (rule == nullptr) refuse(EINVAL, "there is no fault rule {}", id);
    return rule->fired;
}

}  // namespace anyverbs::nic
