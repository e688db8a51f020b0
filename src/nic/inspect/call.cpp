#include "nic/inspect/call.hpp"

#include <cstdlib>
#include <cstring>
#include <exception>
#include <optional>

#include "nic/base/explain.hpp"
#include "nic/base/fault_guard.hpp"
#include "nic/base/held.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/inspect/probes.hpp"
#include "nic/objects/queue_pair.hpp"
#include "settings/errno_names.hpp"

namespace anyverbs::nic {
namespace {

thread_local Call* current_call = nullptr;

}  // namespace

void vet_handle(const void* handle, const char* name) {
    if (Inspector* inspector = Inspector::if_any()) inspector->check_handle(handle, name);
}

Call::Call(const char* name) noexcept : name_(name), outer_(std::exchange(current_call, this)) {
    if (outer_ == nullptr) take_last_cause();  // Whoever made the last call, such as another library, has not asked.
}

Call::~Call() {
    current_call = outer_;
    check::Checker::print_findings();
}

void Call::begin() const {
    if (Inspector* inspector = Inspector::if_any()) {
        const Guard guard(inspector->core().control);
        inspector->on_call(name_, nullptr, nullptr);
    }
}

void Call::concern(ibv_device* device) {
    if (current_call != nullptr && current_call->device_ == nullptr) current_call->offer_to_rules(device, nullptr);
}

void Call::concern(const ibv_context* context, const char* noun, std::uint32_t number, const ibv_qp* qp) {
    Call* call = current_call;
    if (call == nullptr || call->device_ != nullptr) return;
    call->context_ = context;
    call->noun_ = noun;
    call->number_ = number;
    call->offer_to_rules(context->device, qp);
}

void Call::offer_to_rules(ibv_device* device, const ibv_qp* qp) {
    device_ = device;
    if (Inspector* inspector = Inspector::if_any()) {
        const Guard guard(inspector->core().control);
        inspector->on_call(name_, &Device::from(device), qp != nullptr ? &QueuePair::from(qp) : nullptr);
    }
}

void Call::succeeded() const noexcept { note_success(name_); }

// The fault guard sees a crash, and the NIC thread a hang. A probe can come before anything has needed either.
void Call::keep_watch(bool for_a_hang) const noexcept {
    if (context_ == nullptr) return;
    Core& core = Context::from(context_).registry().core;
    const Guard guard(core.control);
    install_fault_guard();
    try {
        if (for_a_hang) core.host.start();
    } catch (const std::exception&) {  // The first queue pair will meet the same, and explain it.
    }
}

int Call::refused(int code, std::string_view cause, bool over_limit) const noexcept {
    keep_cause(cause);
    const settings::Explain level = explanation_level();
    if (level == settings::Explain::off) return code;
    Line line;
    if (noun_ != nullptr) {
        line.add("{} {:#x}: ", noun_, number_);
    } else if (device_ != nullptr) {
        line.add("{}: ", &device_->name[0]);
    }
    const char* error = settings::errno_name(code);  // It lacks only that one of the kernel's own.
    line.add("{} refused ({}): {}", name_, error != nullptr ? error : "ENOTSUPP", cause);

    std::optional<Routine> routine;
    if (const auto probe = as_probe(name_, code, over_limit); probe && level == settings::Explain::failures) {
        keep_watch(probe->recovery != Setback::Recovery::none);
        routine.emplace(*probe);
    }
    remark("{}", line.view());
    return code;
}

std::string_view Call::outermost_name() noexcept {
    const Call* call = current_call;
    while (call != nullptr && call->outer_ != nullptr) call = call->outer_;
    return call != nullptr ? call->name_ : "";
}

}  // namespace anyverbs::nic
