// The hooks that only --check has a use for.
#include <cstdint>
#include <string_view>

#include "nic/inspect/call.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/check/peers.hpp"
#include "nic/inspect/inspector.hpp"

namespace anyverbs::nic {

void Inspector::on_remote_use(const Request& request) noexcept {
    if (!checker_) return;
    if (request.operation != Operation::read) checker_->landings.on_peer_write();
    checker_->regions.catch_up();
    checker_->regions.check_sge({request.remote_address, request.total, request.key}, "a peer's request", nullptr);
}

void Inspector::on_flushed(const ReceiveQueue& queue) noexcept {
    if (checker_) checker_->receives.forget(queue);
}

void Inspector::on_disagreement(std::uint32_t qpn, std::string_view cause) noexcept {
    if (checker_) check::report_disagreement(*checker_, qpn, cause);
}

void Inspector::on_polled(const Completion& completion) noexcept {
    if (!checker_) return;
    checker_->sends.on_polled(completion);
    checker_->receives.on_polled(completion);
}

void Inspector::check_handle(const void* handle, const char* name) {
    if (!checker_) return;
    const Guard guard(core_.control);
    if (!checker_->handles.accepts(handle, Call::outermost_name(), name))
        refuse(EINVAL, "{} has been destroyed, or is not a handle of this process", name);
}

void Inspector::on_other_context(const Object& object, std::string_view cause) noexcept {
    if (checker_)
        checker_->blame(check::Severity::error, check::FindingKind::bad_handle, object.handle_address(), "{}", cause);
}

void Inspector::on_created(const void* handle, const Context& context, const char* noun) {
    if (checker_) checker_->handles.on_created(handle, context, noun);
}

void Inspector::on_not_created(const void* handle) noexcept {
    if (checker_) checker_->handles.forget(handle);
}

bool Inspector::keeps_storage() const noexcept { return checker_ != nullptr; }

void Inspector::on_unacknowledged(const Object& object, std::int32_t count) noexcept {
    checker_->blame(check::Severity::error, check::FindingKind::unacknowledged_events, object.handle_address(),
                    "a {} is destroyed with {} {}, and on hardware the call would never return. Acknowledge each event "
                    "once, with ibv_ack_cq_events or ibv_ack_async_event",
                    object.noun(), std::abs(count),
                    count < 0 ? "more acknowledgements than events" : "of its events not acknowledged");
}

void Inspector::bury(const void* handle, void* storage) noexcept { checker_->handles.bury(handle, storage); }

void Inspector::on_registered(const KeyRecord& record, bool is_dma_buf) noexcept {
    if (checker_) check::despite_memory([&] { checker_->regions.on_registered(record, is_dma_buf); });
}

void Inspector::on_imitation() noexcept {
    if (!checker_) return;
    check::despite_memory([&] {
        checker_->findings.add(
            check::Severity::advice, check::FindingKind::misuse, {{"registered", checker_->stacks.here()}},
            "the descriptor is a file, and no dma-buf. That serves for a test here, but a card refuses it with EINVAL");
    });
}

void Inspector::on_deregistering(const KeyRecord& record) noexcept {
    if (checker_) check::despite_memory([&] { checker_->regions.on_deregistering(record); });
}

void Inspector::on_overrun(std::uint32_t cqn, std::string_view cause) noexcept {
    if (!checker_) return;
    checker_->findings.add(check::Severity::error, check::FindingKind::cq_overrun,
                           {{"created", checker_->handles.creation_of(registry_.find(cqn)->handle_address())}}, "{}",
                           cause);
}

}  // namespace anyverbs::nic
