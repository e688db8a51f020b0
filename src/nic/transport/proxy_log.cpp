#include "nic/transport/proxy_log.hpp"

#include <algorithm>
#include <atomic>
#include <optional>
#include <span>

#include "nic/base/threads.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/qp_context.hpp"
#include "nic/transport/responder.hpp"

namespace anyverbs::nic {

namespace {

void forget_claims(const QueueTable& queues, const Request& request) noexcept {
    if (QpContext* target = queues.find_qp(qpn_of(request.destination))) {
        target->receives().list().claims = {};
        queues.receive_record(target->number()).held_by_proxy = 0;
    }
    SrqContext* shared = request.transport == TransportType::xrc ? queues.find_srq(request.srq_number) : nullptr;
    if (shared != nullptr) shared->receives().list().claims = {};
}

// A proxy that has been killed or cancelled may have claimed a receive, and not have logged that.
void forget_all_claims(const Worker& worker) noexcept {
    const QueueTable& queues = worker.core.queues;
    queues.for_each(
        [&](QpContext& target) {
            if (&target.worker() != &worker) return;
            target.receives().list().claims = {};
            queues.receive_record(target.number()).held_by_proxy = 0;
        },
        [&](SrqContext& shared) {
            if (&shared.worker() == &worker) shared.receives().list().claims = {};
        });
}

}  // namespace

bool has_active_proxy(const Worker& worker) noexcept {
    const std::uint32_t token = worker.record->proxy;
    if (token <= WorkerRecord::replaying) return false;
    ProxyRecord& proxy = worker.core.fabric->directory().proxies[token % node_count];
    const pid_t thread = proxy.thread;
    if (proxy.token != token) return false;
    const RunState state = state_of_thread(thread);
    if (state != RunState::stopped || !proxy.can_be_cancelled) return state != RunState::gone;
    proxy.cancelled = token;  // Pairs with the fence in Proxy::copy(): either it sees this, or we see its range.
    std::atomic_ref(proxy.remote.iov_len).store(0);
    return state_of_thread(thread) == RunState::running;
}

bool replay_proxy_log(Worker& worker, bool insist) noexcept {
    WorkerRecord& record = *worker.record;
    std::uint32_t proxy = record.proxy;
    if (proxy == WorkerRecord::no_proxy || proxy == WorkerRecord::replaying) return true;
    if (has_active_proxy(worker) || !record.proxy.compare_exchange_strong(proxy, WorkerRecord::replaying)) return false;

    const std::span log(reinterpret_cast<const ProxyEntry*>(to_pointer(record.log_address)), record.logged);
    std::optional<Exclusive> all;
    if (std::ranges::any_of(log, [](const ProxyEntry& entry) { return entry.request.has(Request::with_invalidate); }) &&
        !all.emplace(worker.core, std::try_to_lock) && !insist) {
        record.proxy = proxy;
        return false;
    }
    if (proxy != WorkerRecord::log_waits) forget_all_claims(worker);
    for (const ProxyEntry& entry : log) {
        forget_claims(worker.core.queues, entry.request);
        Responder::replay(worker, entry);
    }
    record.logged = 0;
    record.is_back = false;
    worker.local->after_proxy();
    record.proxy = WorkerRecord::no_proxy;
    worker.for_each_in_group([](Worker& member) { member.announce_completions(); });
    return true;
}

DeliveryPause::DeliveryPause(Worker& worker) noexcept
    : record_(*worker.record), channel_(record_.delivering.load(std::memory_order_relaxed)) {
    if (channel_ != WorkerRecord::idle) record_.delivering = WorkerRecord::busy_elsewhere;
}

DeliveryPause::~DeliveryPause() {
    if (channel_ != WorkerRecord::idle) record_.delivering = channel_;
}

WithoutProxy::WithoutProxy(Worker& worker) noexcept {
    if (!worker.local || worker.record->delivering.load(std::memory_order_relaxed) != WorkerRecord::idle) return;
    record_ = worker.record;
    if (!begin_delivery(*record_, WorkerRecord::busy_elsewhere))
        wait_for([&] { return replay_proxy_log(worker, true); });
}

void replay_before_control_call(Worker& worker) noexcept {
    if (worker.record->proxy == WorkerRecord::no_proxy) return;
    const Exclusive all(worker.core);
    const WithoutProxy replayed(worker);
}

bool has_proxy_log(const Core& core) noexcept {
    bool any = false;
    core.workers.for_each([&](const Worker& worker) { any |= worker.record->proxy != WorkerRecord::no_proxy; });
    return any;
}

}  // namespace anyverbs::nic
