#include "nic/inspect/call.hpp"

#include <cstdlib>
#include <cstring>

#include "nic/base/explain.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/inspect/probes.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic {
namespace {

thread_local Call* current_call = nullptr;

bool has(std::string_view name, std::string_view part) noexcept { return name.find(part) != std::string_view::npos; }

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

void Call::concern(ibv_device* device, const char* noun, std::uint32_t number, const ibv_qp* qp) {
    Call* call = current_call;
    if (call == nullptr || call->device_ != nullptr) return;
    call->device_ = device;
    call->noun_ = noun;
    call->number_ = number;
    if (Inspector* inspector = Inspector::if_any()) {
        const Guard guard(inspector->core().control);
        inspector->on_call(call->name_, &Device::from(device), qp != nullptr ? &QueuePair::from(qp) : nullptr);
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
    const char* error = strerrorname_np(code);
    line.add("{} refused ({}): {}", name_, error != nullptr ? error : "?", cause);

    const bool creates = has(name_, "_create_") || has(name_, "_alloc_") || has(name_, "_reg_mr");
    const bool lacks = code == EOPNOTSUPP || code == ENOSYS;
    if (level == settings::Explain::failures && (lacks || (over_limit && creates))) {
        const Probe trial = lacks ? Probe::survey : Probe::attempt;
        hold_explanation(creates || has(name_, "_modify_") ? trial : Probe::question, line.view());
    } else {
        remark("{}", line.view());
    }
    return code;
}

std::string_view Call::outermost_name() noexcept {
    const Call* call = current_call;
    while (call != nullptr && call->outer_ != nullptr) call = call->outer_;
    return call != nullptr ? call->name_ : "";
}

}  // namespace anyverbs::nic
