#include "nic/inspect/check/checker.hpp"

#include <unistd.h>

#include <mutex>
#include <string_view>

#include "nic/base/misuse.hpp"
#include "nic/inspect/call.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic::check {

Checker::Checker(Registry& of) : registry(of), core(of.core), findings(core.settings) {
    instance = this;
    on_misuse = [](std::string_view cause) noexcept {
        Checker& checker = *instance;
        std::unique_lock guard(checker.core.control, std::defer_lock);
        if (!checker.core.control.is_held_by_caller()) guard.lock();
        checker.blame(Severity::error, FindingKind::misuse, nullptr, "{}", cause);
        if (!guard.owns_lock()) return;  // A control call prints its findings as it ends.
        guard.unlock();
        print_findings();
    };
}

void Checker::on_created(QueuePair& queue_pair, const ibv_qp_cap& wanted) {
    overruns.on_created(queue_pair, wanted);
    if (queue_pair.transport() != TransportType::raw) return;
    findings.add(
        Severity::advice, FindingKind::privilege, {{"created", handles.creation_of(queue_pair.verbs())}},
        "qp {:#x} is for raw packets. That needs no privilege here, but a card refuses it with EPERM unless the "
        "process has CAP_NET_RAW. Run `setcap cap_net_raw+ep` on the program there",
        queue_pair.number());
}

void Checker::on_emptied(QueuePair& queue_pair) noexcept {
    sends.forget(queue_pair);
    receives.forget_peer_of(queue_pair.number());
    if (queue_pair.shared_queue() == nullptr) receives.forget(queue_pair.receives());
}

void Checker::on_destroyed(Object& object) noexcept {
    if (object.kind() == ObjectKind::shared_receive_queue)
        receives.forget(static_cast<SharedReceiveQueue&>(object).receives());
    overruns.on_destroyed(object);
    // Closing the device only drops the child's share of it.
    if (handles.is_inherited(object.handle_address()) && getppid() == parent_ &&
        Call::outermost_name() != "ibv_close_device") {
        blame(Severity::advice, FindingKind::misuse, object.handle_address(),
              "a forked child destroys a {} that it has inherited. On hardware that destroys its parent's. Leave it "
              "alone",
              object.noun());
    }
}

void Checker::report_unacknowledged(const Context& context) noexcept {
    if (is_failing) return;
    for (Object* object = context.objects.first(); object != nullptr; object = context.objects.after(*object)) {
        if (object->unacknowledged_events() <= 0 || !handles.is_programs(object->handle_address())) continue;
        findings.add(
            Severity::advice, FindingKind::unacknowledged_events,
            {{"created", handles.creation_of(object->handle_address())}},
            "{} events of a {} were never acknowledged, so destroying it would wait for ever. Call ibv_ack_cq_events "
            "or ibv_ack_async_event for each",
            object->unacknowledged_events(), object->noun());
    }
}

void Checker::on_closing(const Context& context) {
    report_unacknowledged(context);
    handles.report_leaks(&context);
}

void Checker::on_exit() {
    const auto& contexts = registry.contexts;
    for (Context* context = contexts.first(); context != nullptr; context = contexts.after(*context))
        report_unacknowledged(*context);
    handles.report_leaks(nullptr);
    findings.sum_up();
}

void Checker::after_fork_child() noexcept {
    parent_ = getppid();
    findings.after_fork_child();
    handles.after_fork_child();
    registry.for_each_queue_pair([this](QueuePair& queue_pair) { sends.forget(queue_pair); });
    receives.forget_all();
}

}  // namespace anyverbs::nic::check
